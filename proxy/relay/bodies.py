"""Reading and decoding bodies, within a limit."""

import asyncio
import io
from collections.abc import Awaitable, Callable

from aiohttp import web

from proxy.system.errors import ProxyError
from proxy.upstream.compression import ENCODINGS, DecompressionError, Inflater

MAX_BODY_BYTES = 128 * 1024 * 1024
# Unconsumed input is copied after each chunk and each member, so the input is fed in small slices.
_FEED_SIZE_BYTES = 8 * 1024


class TooLarge(Exception):
    pass


async def read_all(readany: Callable[[], Awaitable[bytes]]) -> bytes:
    chunks, size = [], 0
    while chunk := await readany():
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise TooLarge
        chunks.append(chunk)
    return b"".join(chunks)


async def read_request(request: web.BaseRequest) -> bytes:
    """Unlike `request.read()`, this keeps no copy for as long as the reply streams."""
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise TooLarge
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await read_all(request.content.readany)
    except TooLarge:
        raise _build_size_error() from None


async def decode_body(body: bytes, encoding: str) -> bytes | None:
    """Return None for an encoding that Foregone does not know."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ENCODINGS:
        return None
    try:
        return await asyncio.to_thread(_decompress, body, Inflater(encoding))
    except DecompressionError:
        raise ProxyError(400, f"the request body is not valid {encoding}") from None


def _decompress(body: bytes, inflater: Inflater) -> bytes:
    decoded = io.BytesIO()
    for start in range(0, len(body), _FEED_SIZE_BYTES):
        inflater.feed(body[start : start + _FEED_SIZE_BYTES])
        while decoded.write(inflater.read()):
            if decoded.tell() > MAX_BODY_BYTES:
                raise _build_size_error()
    if not inflater.is_member_complete:
        raise DecompressionError
    return decoded.getvalue()


def _build_size_error() -> ProxyError:
    return ProxyError(413, f"the request body is over the limit of {MAX_BODY_BYTES // 1024**2} MiB")
