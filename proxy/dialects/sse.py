"""Server-sent events, framed on bytes so that no split of the stream can change them."""

from guards import exact_json
from guards.exact_json import Json

MAX_EVENT_BYTES = 128 * 1024 * 1024
END = b"\n\n"
BOM = b"\xef\xbb\xbf"


class EventTooLarge(Exception):
    pass


class Framer:
    """Splits a stream into events, with LF for every line ending and without the blank line."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._after_cr = False

    @property
    def is_between_events(self) -> bool:
        return not (self._buffer or self._after_cr)

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._after_cr or b"\r" in chunk:
            chunk = self._normalize_newlines(chunk)
        if self._buffer:
            search_start = len(self._buffer) - 1
            self._buffer += chunk
            if len(self._buffer) > MAX_EVENT_BYTES:
                raise EventTooLarge(f"a server-sent event exceeds the limit of {MAX_EVENT_BYTES} bytes")
            if self._buffer.find(END, search_start) < 0:
                return []
            chunk = bytes(self._buffer)
            self._buffer.clear()
        events = chunk.split(END)
        self._buffer += events.pop()
        return events

    def flush(self) -> bytes:
        """Return the last event, if the stream ended without a blank line after it."""
        remainder = bytes(self._buffer).rstrip(b"\n")
        self._buffer.clear()
        return remainder

    def _normalize_newlines(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        completes_crlf = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return chunk[completes_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def extract_data(event: bytes) -> bytes:
    if event.startswith(b"data:") and b"\n" not in event:
        return event[5:].strip()
    lines = event.removeprefix(BOM).split(b"\n")
    return b"\n".join([line[5:] for line in lines if line.startswith(b"data:")]).strip()


def encode_event(data: Json) -> bytes:
    return b"data: " + exact_json.dumps(data) + END


def encode_named_event(data: Json) -> bytes:
    """Encode an event named after its `type`, as Messages and Responses write them."""
    name = data.get("type")
    is_valid_name = isinstance(name, str) and name.isascii() and name.isprintable()
    return (f"event: {name}\n".encode() if is_valid_name else b"") + encode_event(data)
