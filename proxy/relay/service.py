"""The composition root: builds, starts and stops the parts, and holds no rule."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from guards.receipts.signed import SigningKey
from ledger.writer.ledger import Ledger
from proxy.pipeline import Pipeline
from proxy.profiles import load_configured_profiles
from proxy.relay import Relay, serve_socket
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger
from proxy.system.sockets import bind, get_socket_url
from proxy.upstream.client import Upstream


@dataclass(frozen=True)
class Service:
    settings: Settings
    ledger: Ledger
    relay: Relay
    url: str
    """The proxy port, without a path."""


@asynccontextmanager
async def open_service(
    settings: Settings,
    *,
    echo: bool = False,
    command: str = "serve",
    signing_key: SigningKey | None = None,
    listener: socket.socket | None = None,
) -> AsyncIterator[Service]:
    """The proxy port and its ledger. `echo` puts each record on standard output."""
    async with AsyncExitStack() as stack:
        # Settings are validated before the ledger opens, so that an invalid one leaves nothing written.
        listener = stack.enter_context(listener or bind(settings.host, settings.port))
        profiles = load_configured_profiles(settings)
        upstream = await stack.enter_async_context(Upstream(settings))
        ledger = await stack.enter_async_context(open_ledger(settings, echo, command))
        relay = Relay(upstream, Pipeline(settings, ledger, profiles, signing_key))
        stack.push_async_callback(relay.pipeline.cancel_renewals)
        if command == "serve":  # Its agents outlive it, unlike the agent of an `exec`.
            stack.push_async_callback(relay.pipeline.flush_step_renewals)
        await stack.enter_async_context(serve_socket(relay.handle, listener, settings.drain_timeout))
        yield Service(settings, ledger, relay, get_socket_url(listener))
