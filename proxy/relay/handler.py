"""Routing a request on the proxy port, and turning Foregone's errors into responses."""

import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from aiohttp import web

from guards import exact_json
from guards.exact_json import Json
from guards.receipts.signed import SigningKey
from ledger.writer.ledger import Ledger
from proxy.dialects import Route, find_route
from proxy.dialects.chat import CHAT
from proxy.dialects.messages import MESSAGES
from proxy.pipeline import Caller, Pipeline
from proxy.profiles import load_configured_profiles
from proxy.relay import bodies
from proxy.relay.client import HttpClient
from proxy.relay.headers import copy_end_to_end_headers, is_browser_request
from proxy.relay.streams import relay_unchanged
from proxy.state.settings import Settings
from proxy.system.errors import ProxyError
from proxy.upstream.client import Upstream

_ANONYMOUS_CALLER = Caller()

log = structlog.get_logger()


class Relay:
    def __init__(self, upstream: Upstream, pipeline: Pipeline) -> None:
        self.upstream = upstream
        self.pipeline = pipeline

    async def handle(self, request: web.BaseRequest, caller: Caller = _ANONYMOUS_CALLER) -> web.StreamResponse:
        route = find_route(request.method, request.path)
        try:
            if is_browser_request(request):
                raise ProxyError(403, "a web page may not use this proxy")
            if route:
                return await self._handle_model_request(request, route, caller)
            if request.path in ("/healthz", "/readyz"):
                return web.Response(text="ok\n")
            if request.headers.get("Upgrade", "").lower() == "websocket":
                raise ProxyError(426, "WebSocket is not supported; use HTTP")
            return await self._handle_other_request(request)
        except ProxyError as error:
            return build_error_response(request, error)
        except ConnectionResetError:
            return web.Response(status=499)  # The harness has disconnected, so this is never read.

    async def _handle_model_request(self, request: web.BaseRequest, route: Route, caller: Caller) -> web.StreamResponse:
        async with HttpClient(request, route, caller, self.upstream) as client:
            try:
                return await self.pipeline.handle_request(client)
            except ProxyError, ConnectionResetError:
                raise
            except Exception as cause:
                # The exception's own text could quote the conversation.
                frame = traceback.extract_tb(cause.__traceback__)[-1]
                error = ProxyError(500, f"internal error: {type(cause).__name__} in {frame.name}, line {frame.lineno}")
                if client.stream is None:
                    raise error from None
                return await client.stream.send_error(_encode_error(request, error))

    async def _handle_other_request(self, request: web.BaseRequest) -> web.StreamResponse:
        headers, body = copy_end_to_end_headers(request.headers), await bodies.read_request(request)
        async with await self.upstream.send(request.method, request.rel_url, headers, body, False) as upstream:
            return await relay_unchanged(request, upstream)


def build_error_response(request: web.BaseRequest, error: ProxyError) -> web.Response:
    body = exact_json.dumps(_encode_error(request, error))
    return web.Response(status=error.status, body=body, content_type="application/json")


def _encode_error(request: web.BaseRequest, error: ProxyError) -> Json:
    route = find_route(request.method, request.path)
    dialect = route.dialect if route else MESSAGES if "anthropic-version" in request.headers else CHAT
    if error.status >= 500:
        log.warning(str(error))
    return dialect.write_error(error.status, f"Foregone: {error}")


@asynccontextmanager
async def open_relay(settings: Settings, ledger: Ledger, signing_key: SigningKey | None = None) -> AsyncIterator[Relay]:
    async with Upstream(settings) as upstream:
        pipeline = Pipeline(settings, ledger, load_configured_profiles(settings), signing_key)
        try:
            yield Relay(upstream, pipeline)
        finally:
            await pipeline.cancel_renewals()
