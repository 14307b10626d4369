"""Serving HTTP on a socket, with a graceful shutdown."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from proxy.relay.headers import MAX_HEADER_BYTES

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_CANCEL_TIMEOUT_SECONDS = 0.1
_POLL_INTERVAL_SECONDS = 0.02


class RedactingHandler(web.RequestHandler):
    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp's own message quotes the offending line, which may hold a credential that the agent would log."""
        return super().handle_error(request, status, exc, message and "Foregone: the request is not valid HTTP")


class _Server(web.Server):
    def __init__(self, handler: Handler) -> None:
        super().__init__(self._handle_request, handler_cancellation=True)
        self._handler = handler
        self.active_count = 0
        self.is_stopping = False

    def __call__(self) -> RedactingHandler:
        return RedactingHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
        )

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self.active_count += 1
        try:
            response = await self._handler(request)
        finally:
            self.active_count -= 1
        if self.is_stopping:
            response.force_close()
        return response


@asynccontextmanager
async def serve_socket(handler: Handler, listener: socket.socket, drain_seconds: float) -> AsyncIterator[None]:
    """On exit, stop accepting connections and give active requests `drain_seconds` to finish."""
    server = _Server(handler)
    runner = web.ServerRunner(server, shutdown_timeout=_CANCEL_TIMEOUT_SECONDS)
    await runner.setup()
    site = web.SockSite(runner, listener, backlog=2048)
    try:
        await site.start()
        yield
    finally:
        # aiohttp's own drain would drop the rest of a body that is still arriving.
        server.is_stopping = True
        await site.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                while server.active_count:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await runner.cleanup()
