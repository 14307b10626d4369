"""One request and its response, on a connection to the provider.

aiohttp's reader passes each chunk through several buffers and wakes a task for it. Here a chunk goes from the
parser to its consumer within `data_received`.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple, Self, cast

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from multidict import CIMultiDict

from proxy.upstream.compression import DecompressionError
from proxy.upstream.response import InvalidResponse, Response

TRANSPORT_ERRORS = (aiohttp.ClientError, InvalidResponse, DecompressionError, TimeoutError)
"""The exceptions that a stream raises when the provider or the network fails."""

IDLE_CHECKS_PER_TIMEOUT = 4

RESEND_WINDOW_SECONDS = 0.3
"""One intercontinental round trip. A connection that closes later may have delivered a request that is billed."""


class Request(NamedTuple):
    method: str
    target: str
    headers: CIMultiDict[str]
    body: bytes


class ProviderProtocol(ResponseHandler):
    """aiohttp's own parser is used only to establish a CONNECT tunnel."""

    stream: UpstreamStream | None = None
    was_used = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # At EOF, uvloop discards data that it has not yet decrypted, so a pause must reach the socket immediately.
        if set_tls_buffer_limits := getattr(transport, "set_read_buffer_limits", None):
            set_tls_buffer_limits(high=1, low=0)

    def data_received(self, data: bytes) -> None:
        if self.stream:
            self.stream.feed_data(data)
        elif self.was_used:
            self.abort()  # Unsolicited data, such as a 408, must not be parsed as the next response.
        else:
            super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self.stream:
            self.stream.handle_disconnect(is_clean_close=exc is None)


class UpstreamStream:
    """A context manager that releases the connection on exit. It does not retain the request, which is large."""

    response: Response

    def __init__(self, connection: Connection, connection_headers: CIMultiDict[str]) -> None:
        self._connection = connection
        self._protocol = cast(ProviderProtocol, connection.protocol)
        self._connection_headers = connection_headers
        self._is_on_reused_connection = self._protocol.was_used
        self._error: Exception | None = None
        """Why no more data will arrive. It is raised only to a caller that needs more data."""
        self._sent_at = 0.0
        self._is_paused = False
        self._idle_check_count = 0
        self._waiter: tuple[asyncio.Future[None], Callable[[], bool]] | None = None

    @property
    def can_resend(self) -> bool:
        """Whether a disconnect just now means that the provider closed an idle connection as the request was sent."""
        is_within_window = time.monotonic() - self._sent_at < RESEND_WINDOW_SECONDS
        return self._is_on_reused_connection and is_within_window and not self.response.has_started

    async def send_request(self, request: Request, decompress: bool) -> Self:
        """Returns when the response headers are complete, which may be before the whole request body is sent."""
        self.response = response = Response(request.method)
        self._protocol.stream, self._protocol.was_used = self, True
        self._sent_at = time.monotonic()
        try:
            await self._write_request(request)
            await self._wait_until(lambda: response.status > 0)
            if decompress:
                response.decompress()
        except BaseException:
            self._release_connection(can_reuse=False)
            raise
        return self

    async def forward_chunks(self, consume: Callable[[bytes], bool]) -> None:
        """Calls `consume` with each chunk as it arrives, until it returns False or the response ends."""
        response = self.response

        def forward_buffered_chunks() -> bool:
            while chunk := response.read():
                if not consume(chunk):
                    return True
            return response.is_complete

        await self._wait_until(forward_buffered_chunks)

    async def readany(self) -> bytes:
        """Returns no bytes at the end of the response."""
        response = self.response
        while not (chunk := response.read()) and not response.is_complete:
            await self._wait_until(lambda: response.has_more or response.is_complete)
        if not chunk and response.is_compression_truncated:
            raise DecompressionError
        return chunk

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # An error response may have been sent before the provider read the whole request.
        self._release_connection(can_reuse=self.response.keep_alive and self.response.status < 400)

    def feed_data(self, data: bytes) -> None:
        self._idle_check_count = 0
        try:
            self.response.feed(data)
        except InvalidResponse as error:
            self._error = error
        self._notify_waiter()

    def handle_disconnect(self, is_clean_close: bool) -> None:
        if is_clean_close and self._error is None:
            self.response.feed_eof()
        self._error = self._error or aiohttp.ServerDisconnectedError()
        self._notify_waiter()

    def check_idle_timeout(self) -> None:
        """Time during which reading is paused for a slow client does not count as idle."""
        self._idle_check_count = 0 if self._is_paused else self._idle_check_count + 1
        if self._idle_check_count > IDLE_CHECKS_PER_TIMEOUT:
            self._error = self._error or aiohttp.SocketTimeoutError()
            self._notify_waiter()

    async def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """Calls `is_done` now, and again on each event of the connection. `is_done` may read the response."""
        if is_done():
            return
        if self._error:
            raise self._error
        # The future is not a local: its exception's traceback references this frame, and the cycle would leak memory.
        self._waiter = asyncio.get_running_loop().create_future(), is_done
        try:
            self._set_paused(False)
            await self._waiter[0]
        finally:
            self._waiter = None

    def _notify_waiter(self) -> None:
        if self._waiter is None or self._waiter[0].done():
            if self.response.is_buffer_full:
                self._set_paused(True)
            return
        future, is_done = self._waiter
        try:
            if is_done():
                future.set_result(None)
            elif self._error:
                future.set_exception(self._error)
        except Exception as error:
            future.set_exception(error)

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and (transport := self._protocol.transport):
            self._is_paused = is_paused
            (transport.pause_reading if is_paused else transport.resume_reading)()

    async def _write_request(self, request: Request) -> None:
        headers = self._connection_headers.copy()
        headers.extend(request.headers)
        if request.body or request.method not in aiohttp.ClientRequest.GET_METHODS:
            headers["Content-Length"] = str(len(request.body))
        writer = StreamWriter(self._protocol, asyncio.get_running_loop())
        await writer.write_headers(f"{request.method} {request.target} HTTP/1.1", headers)
        await writer.write(request.body, drain=False)

    def _release_connection(self, can_reuse: bool) -> None:
        protocol = self._protocol
        protocol.stream = self._error = None
        self.response.close()
        if can_reuse and protocol.transport and not protocol.transport.get_write_buffer_size():
            self._set_paused(False)
        else:
            protocol.abort()
            protocol.force_close()
        self._connection.release()
