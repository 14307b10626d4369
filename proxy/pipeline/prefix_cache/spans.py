"""Finding items of a history in the bytes of its request. No I/O."""

import re
from functools import cache
from typing import Any

import msgspec

_ITEM_SEPARATOR = re.compile(rb"[\s,]*")


def find_span(body: bytes, history_key: str, first: int, end: int) -> tuple[int, int]:
    """Return the offsets of the history items `first:end` in `body`, or an empty span if they are ambiguous."""
    # msgspec rejects lone surrogates. Other escapes of the same length keep every offset.
    body = body.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")
    try:
        items = _create_history_decoder(history_key).decode(body).items[first:end]
    except msgspec.DecodeError:
        return 0, 0
    start = stop = body.find(items[0])
    for item in items:
        separator = _ITEM_SEPARATOR.match(body, stop)
        if separator is None or not body.startswith(item, separator.end()):
            return 0, 0
        stop = separator.end() + len(item)
    # A copy elsewhere in the body might differ from the history in just those escapes.
    return (start, stop) if body.find(memoryview(body)[start:stop], start + 1) < 0 else (0, 0)


@cache
def _create_history_decoder(key: str) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Body", [("items", list[msgspec.Raw])], rename={"items": key}))
