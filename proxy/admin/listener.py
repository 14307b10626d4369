"""Serves the admin application on a socket."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from aiohttp import web

from proxy.relay.listener import RedactingHandler

_DRAIN_SECONDS = 0.25


@asynccontextmanager
async def serve_app(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """Exiting the context closes the event streams."""
    loop, runner = asyncio.get_running_loop(), web.AppRunner(app, shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()

    def create_handler() -> RedactingHandler:
        assert runner.server
        # An access log would record the token in a panel URL.
        return RedactingHandler(runner.server, loop=loop, access_log=None)  # type: ignore[arg-type]

    try:
        with closing(await loop.create_server(create_handler, sock=listener)):
            yield
    finally:
        await runner.cleanup()
