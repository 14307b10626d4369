"""Connections to the provider, from aiohttp's connector without its ClientSession.

A ClientSession adds behaviour that a proxy must not have (cookies, redirects, default headers), and accounts for a
third of the time of a pass-through request.
"""

import ssl
from functools import partial

import aiohttp
from yarl import URL

from proxy.upstream.stream import IDLE_CHECKS_PER_TIMEOUT, ProviderProtocol, UpstreamStream

_AUTOMATIC_HEADERS = ("Accept", "Accept-Encoding", "User-Agent")


class Pool(aiohttp.TCPConnector):
    """Connections to one origin. A stream fails when it receives no data for `idle_timeout`."""

    def __init__(
        self,
        origin: URL,
        proxy: URL | None,
        tls: ssl.SSLContext | bool,
        connect_timeout: float,
        idle_timeout: float,
        reuse: bool,
    ) -> None:
        super().__init__(limit=0, ssl=tls, force_close=not reuse)
        self._factory = partial(ProviderProtocol, loop=self._loop)  # type: ignore[assignment]
        self._origin = aiohttp.ClientRequest("GET", origin, proxy=proxy, skip_auto_headers=_AUTOMATIC_HEADERS)
        self._connect_timeout = aiohttp.ClientTimeout(connect=connect_timeout)
        self._idle_check_interval = idle_timeout / IDLE_CHECKS_PER_TIMEOUT
        self._check_idle_streams()

    async def open_stream(self) -> UpstreamStream:
        connection = await self.connect(self._origin, [], self._connect_timeout)
        # The headers are Host and, for an HTTP proxy without a tunnel, the Proxy-Authorization that `connect` adds.
        return UpstreamStream(connection, self._origin.headers)

    def _check_idle_streams(self) -> None:
        """One timer for all connections: aiohttp's `sock_read` would reschedule a timer for each chunk."""
        if not self.closed:
            self._loop.call_later(self._idle_check_interval, self._check_idle_streams)
        for protocol in self._acquired:
            if isinstance(protocol, ProviderProtocol) and protocol.stream:
                protocol.stream.check_idle_timeout()
