"""Lossless JSON: large integers, long decimals and lone surrogates are preserved by a round trip."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any, NoReturn, Self

import msgspec

Json = dict[str, Any]

# The parsers' own depth limit varies with the caller's stack, so a stored value must stay far below it.
_MAX_STORED_DEPTH = 500


class InvalidJson(ValueError):
    pass


class _ExactFloat(float):
    """A number whose digits a float would change, such as 1e999 or 0.10000000000000000001."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number


def _read_float(literal: str) -> float:
    number = float(literal)
    return number if repr(number) == literal else _ExactFloat(literal)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_decode = msgspec.json.Decoder(float_hook=_read_float).decode
_encode = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.literal)).encode


def loads(text: bytes | str, *, allow_nan: bool = False) -> Any:
    """`allow_nan` accepts NaN and Infinity too, as Python servers write them and SDKs read them."""
    try:
        try:
            return _decode(text)
        except ValueError:
            # msgspec rejects lone surrogates, which harnesses produce when they truncate text inside an emoji.
            unicode = text if isinstance(text, str) else text.decode()
            read_constant = _ExactFloat if allow_nan else _reject_constant
            return json.loads(unicode, parse_float=_read_float, parse_constant=read_constant)
    except RecursionError:
        raise InvalidJson("it is nested too deeply") from None
    except ValueError as error:
        raise InvalidJson(str(error)) from None


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _dumps_with_surrogates(value)


def _dumps_with_surrogates(root: Any) -> bytes:
    """Iterative, because the parsers accept values that are deeper than Python's recursion limit."""
    chunks: list[bytes] = []
    open_values = [(iter([(b"", root)]), b"")]
    while open_values:
        members, closing = open_values[-1]
        for prefix, value in members:
            if isinstance(value, dict | list | tuple):
                is_object = isinstance(value, dict)
                chunks += prefix, b"{" if is_object else b"["
                open_values.append((_iterate_members(value), b"}" if is_object else b"]"))
                break
            chunks += prefix, _dumps_scalar(value)
        else:
            chunks.append(closing)
            open_values.pop()
    return b"".join(chunks)


def _iterate_members(container: Any) -> Iterator[tuple[bytes, Any]]:
    """Yield each member with the text that precedes it."""
    commas = chain([b""], repeat(b","))
    if isinstance(container, dict):
        for comma, (key, value) in zip(commas, container.items(), strict=False):
            yield comma + _dumps_scalar(key) + b":", value
    else:
        yield from zip(commas, container, strict=False)


def _dumps_scalar(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def dumps_text(value: Any) -> str:
    return dumps(value).decode()


def to_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else dumps_text(value)


def create_decoder[T](shape: type[T]) -> Callable[[bytes], T]:
    """Return a function that decodes only the fields of `shape`, and raises ValueError if the JSON does not match."""
    return msgspec.json.Decoder(shape).decode


def loads_object(text: bytes | str, *, allow_nan: bool = False) -> Json | None:
    """Return the object in `text`, or None if `text` is invalid or holds another type."""
    try:
        value = loads(text, allow_nan=allow_nan)
    except InvalidJson:
        return None
    return value if isinstance(value, dict) else None


def is_equal(left: Any, right: Any) -> bool:
    """Compare as JSON values. Python's `==` treats `true` and `1` as equal."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(is_equal(value, right[key]) for key, value in left.items())
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_equal, left, right, strict=True))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def is_storable(value: Any) -> bool:
    """Whether `loads` can always read `value` back: it has no NaN or Infinity, and is not nested too deeply."""
    return not is_deeper_than(_MAX_STORED_DEPTH, value) and loads_object(dumps({"value": value})) is not None


def is_deeper_than(levels: int, value: Any) -> bool:
    level = [value]
    for _ in range(levels + 1):
        containers = [
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        ]
        if not containers:
            return False
        level = [member for container in containers for member in container]
    return True
