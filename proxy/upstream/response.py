"""One HTTP response, parsed from the bytes of its connection. No I/O."""

import re

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict

from proxy.upstream.compression import ENCODINGS, DecompressionError, Inflater

_MAX_BYTES_WITHOUT_BODY = 1024 * 1024
_BUFFER_BYTES = 256 * 1024
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class InvalidResponse(Exception):
    pass


class Response:
    """Call `feed` with received bytes, `read` for the buffered body, and `close` after the last `feed`."""

    def __init__(self, method: str) -> None:
        self.status = 0
        """0 until the headers are complete."""
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.has_started = False
        self.is_complete = False
        self.keep_alive = False
        self._method = method
        self._inflater: Inflater | None = None
        self._chunks: list[bytes] = []
        self._bytes_since_read = 0
        """The size of the buffer if `_chunks` is not empty, otherwise the size of the headers or trailers."""
        # A parser callback. The bound list method avoids one Python call per chunk.
        self.on_body = None if method == "HEAD" else self._chunks.append
        self._parser = HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    @property
    def has_more(self) -> bool:
        return bool(self._chunks or (self._inflater and self._inflater.has_more))

    @property
    def is_exhausted(self) -> bool:
        return self.is_complete and not self.has_more

    @property
    def is_compression_truncated(self) -> bool:
        return self._inflater is not None and not self._inflater.is_member_complete

    @property
    def is_buffer_full(self) -> bool:
        return self._bytes_since_read > _BUFFER_BYTES and bool(self._chunks)

    def feed(self, data: bytes) -> None:
        self._bytes_since_read += len(data)
        try:
            self._parser.feed_data(data)
        except HttpParserError, HttpParserUpgrade:
            self.keep_alive = False
            if not self.is_complete:
                raise InvalidResponse from None
        if not self._chunks and self._bytes_since_read > _MAX_BYTES_WITHOUT_BODY:
            raise InvalidResponse

    def decompress(self) -> None:
        """Decodes all later reads. Some gateways compress although no encoding was requested."""
        encoding = self.headers.get("Content-Encoding", "").lower()
        if encoding == "br":
            raise DecompressionError
        self._inflater = Inflater(encoding) if encoding in ENCODINGS else None

    def read(self) -> bytes:
        """Returns no bytes if more input is needed."""
        if self._inflater and (chunk := self._inflater.read()):
            return chunk
        if not self._chunks:
            return b""
        body, self._bytes_since_read = b"".join(self._chunks), 0
        self._chunks.clear()
        if self._inflater is None:
            return body
        self._inflater.feed(body)
        return self._inflater.read()

    def feed_eof(self) -> None:
        """A body with neither Content-Length nor chunked encoding is complete when the connection closes."""
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        if self.status and not is_chunked and "Content-Length" not in self.headers:
            self.is_complete = True

    def close(self) -> None:
        """Breaks the reference cycle with the parser, so that both are freed without the garbage collector."""
        del self._parser

    # Parser callbacks. An exception stops the parser.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise InvalidResponse
        self.has_started = True

    def on_header(self, name: bytes, value: bytes) -> None:
        """Drops trailers, and headers with control characters, which cannot be forwarded."""
        if not self.status and not _CONTROL_CHARACTER.search(name + value):
            self.headers.add(name.decode(errors="replace"), value.rstrip().decode(errors="replace"))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
            return
        self.status = status
        if self._method == "HEAD":  # The parser would wait for a body of Content-Length bytes.
            self.on_message_complete()

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete, self.keep_alive = True, self._parser.should_keep_alive()
