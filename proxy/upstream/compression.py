"""Decodes a Content-Encoding in chunks of bounded size, because a few bytes can expand to gigabytes. No I/O."""

import zlib
from compression import zstd
from typing import Any

ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")
MAX_CHUNK_BYTES = 256 * 1024

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class DecompressionError(Exception):
    pass


class Inflater:
    """Call `feed`, and then `read` until it returns no bytes."""

    def __init__(self, encoding: str) -> None:
        self.has_more = False
        self._encoding = encoding
        self._decoder: Any = None
        self._pending_input = b""

    @property
    def is_member_complete(self) -> bool:
        """Whether the current gzip member or zstd frame is complete. Another may follow."""
        return self._decoder is None or self._decoder.eof

    def feed(self, data: bytes) -> None:
        self._pending_input += data
        self.has_more |= bool(data)

    def read(self) -> bytes:
        chunk = b""
        while self.has_more and not chunk:
            decoder = self._decoder = self._create_decoder() if self.is_member_complete else self._decoder
            try:
                chunk = decoder.decompress(self._pending_input, MAX_CHUNK_BYTES)
            except zlib.error, zstd.ZstdError:
                raise DecompressionError from None
            # zlib returns unconsumed input, whereas zstd buffers it.
            self._pending_input = decoder.unused_data if decoder.eof else getattr(decoder, "unconsumed_tail", b"")
            self.has_more = bool(self._pending_input) or (len(chunk) == MAX_CHUNK_BYTES and not decoder.eof)
        return chunk

    def _create_decoder(self) -> Any:
        if self._encoding == "zstd":
            return zstd.ZstdDecompressor()
        # Some servers send deflate without the zlib header that RFC 9110 requires.
        is_raw_deflate = self._encoding == "deflate" and self._pending_input[0] & 0x0F != zlib.DEFLATED
        return zlib.decompressobj(-zlib.MAX_WBITS if is_raw_deflate else _GZIP_OR_ZLIB)
