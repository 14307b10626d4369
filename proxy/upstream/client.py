"""The HTTP client for the provider: URL mapping, resending and error messages."""

import os
import re
import ssl
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import Self

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from proxy.state.settings import Settings
from proxy.system.errors import ProxyError, UsageError
from proxy.upstream.compression import DecompressionError
from proxy.upstream.pool import Pool
from proxy.upstream.response import InvalidResponse
from proxy.upstream.stream import TRANSPORT_ERRORS, Request, UpstreamStream

_VERSIONED_BASE = re.compile(r"/v\d\w*(/openai)?$")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def get_agent_path(upstream: str | None) -> str:
    """The path of the base URL that an agent is given. The empty path maps exactly for every `upstream`."""
    return "/v1" if _VERSIONED_BASE.search(URL(upstream or "").path.rstrip("/")) else ""


class Upstream:
    def __init__(self, settings: Settings) -> None:
        if settings.upstream is None:
            raise UsageError("upstream is not set; pass --upstream URL, the base URL that the agent used before")
        self._url = url = URL(settings.upstream)
        if url.user or url.password:
            raise UsageError("upstream: the URL contains a credential; remove it, as the agent's own is forwarded")
        self._proxy = _find_http_proxy(url)
        # Without a CONNECT tunnel, an HTTP proxy needs the request target in absolute form.
        origin = str(url.origin()) if self._proxy and url.scheme == "http" else ""
        self._base = origin + url.raw_path.rstrip("/")
        self._settings = settings
        self.agent_path = get_agent_path(settings.upstream)

    async def __aenter__(self) -> Self:
        settings, tls = self._settings, _create_tls_context(self._settings)
        timeouts = settings.connect_timeout, settings.idle_timeout
        create_pool = partial(Pool, self._url.origin(), self._proxy, tls, *timeouts)
        self._pooled, self._unpooled = create_pool(reuse=True), create_pool(reuse=False)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pooled.close()
        await self._unpooled.close()

    async def send(
        self,
        method: str,
        target: URL,
        headers: CIMultiDict[str],
        body: bytes,
        decompress: bool,
        on_resend: Callable[[], None] | None = None,
    ) -> UpstreamStream:
        """Resends at most once, on a new connection, and calls `on_resend` first so that the attempt is recorded."""
        request = Request(method, self._map_target(target), headers, body)
        try:
            stream = await self._pooled.open_stream()
            try:
                return await stream.send_request(request, decompress)
            except aiohttp.ClientConnectionError as error:
                if not stream.can_resend or isinstance(error, TimeoutError):
                    raise
            if on_resend:
                on_resend()
            stream = await self._unpooled.open_stream()
            return await stream.send_request(request, decompress)
        except TRANSPORT_ERRORS as error:
            raise self.to_proxy_error(error) from None

    def to_proxy_error(self, error: Exception) -> ProxyError:
        status = 504 if isinstance(error, aiohttp.SocketTimeoutError) else 502
        address = f"{self._url.host}:{self._url.port}"
        return ProxyError(status, f"the provider at {address} failed: {_describe_error(error)}")

    def _map_target(self, target: URL) -> str:
        path, query = target.raw_path, target.raw_query_string
        if not path.startswith("/"):
            raise ProxyError(400, "the request's path must start with /")
        if path.startswith(f"{self.agent_path}/"):
            path = path.removeprefix(self.agent_path)
        if self._url.raw_query_string:
            defaults = [(name, value) for name, value in self._url.query.items() if name not in target.query]
            query = "&".join(filter(None, [URL().with_query(defaults).raw_query_string, query]))
        return f"{self._base}{path}?{query}" if query else self._base + path


def _find_http_proxy(url: URL) -> URL | None:
    if url.host in _LOOPBACK_HOSTS or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    try:
        return URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
    except ValueError:  # The exception's message could contain the password.
        raise UsageError(f"{url.scheme}_proxy is not a URL; percent-encode any # / ? or @ in its password") from None


def _create_tls_context(settings: Settings) -> ssl.SSLContext | bool:
    if settings.ca_file is None:
        return True
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(settings.ca_file)
    except OSError as error:
        raise UsageError(f"ca_file: cannot use {settings.ca_file}: {error.strerror}") from None
    return context


def _describe_error(error: Exception) -> str:
    """aiohttp's messages are not used: they can contain the URL, whose query can contain an API key."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return f"its certificate is not trusted ({error.certificate_error}); for a private CA, set ca_file"
        case aiohttp.ClientHttpProxyError():
            return f"the HTTP proxy returned status {error.status}"
        case aiohttp.ClientConnectorDNSError():
            return f"the host name {error.host} was not found"
        case aiohttp.ClientSSLError():
            return f"the TLS handshake failed ({error.os_error})"
        case aiohttp.ClientConnectorError():
            cause = os.strerror(error.errno) if error.errno else "no address is reachable"
            return f"cannot connect to {error.host}:{error.port} ({cause})"
        case aiohttp.SocketTimeoutError():
            return "it sent no data within idle_timeout"
        case TimeoutError():
            return "no connection was established within connect_timeout"
        case InvalidResponse() | aiohttp.ClientResponseError():
            return "its response is not valid HTTP"
        case DecompressionError():
            return "its response has a Content-Encoding that was not requested and cannot be decoded"
    return "it closed the connection before its response was complete"
