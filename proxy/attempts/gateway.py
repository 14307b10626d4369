"""An attempt's loopback endpoint. It is the only code that adds the provider's key to a request."""

import asyncio
import hmac
import re
import secrets
from collections.abc import Callable

from aiohttp import web
from multidict import CIMultiDict

from proxy.dialects import find_route
from proxy.pipeline import Caller
from proxy.relay import Relay
from proxy.relay.handler import build_error_response
from proxy.system.errors import ProxyError

_AUTH_HEADER_PREFIXES = {"Authorization": "Bearer ", "x-api-key": "", "api-key": "", "x-goog-api-key": ""}
# Routes match by suffix, so the prefix must not contain dot segments or escapes that select another provider route.
_NORMALIZED_PATH = re.compile(r"(/[\w-][\w.-]*)+/?", re.ASCII)


class Gateway:
    def __init__(self, relay: Relay, upstream_key: str | None, caller: Caller, has_tokens: Callable[[], bool]) -> None:
        self.token = "fg-" + secrets.token_hex(24)
        self.is_open = True
        self.out_of_tokens = asyncio.Event()
        self._relay = relay
        self._upstream_key = upstream_key
        self._caller = caller
        self._has_tokens = has_tokens

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            headers = self._authorize_request(request)
        except ProxyError as error:
            return build_error_response(request, error)
        response = await self._relay.handle(request.clone(headers=headers), self._caller)
        if self._upstream_key and response.status >= 400 and isinstance(response, web.Response):
            # Some providers echo a rejected key in the error body.
            body = response.body if isinstance(response.body, bytes) else b""
            response.body = body.replace(self._upstream_key.encode(), b"(the key)")
        return response

    def _authorize_request(self, request: web.BaseRequest) -> CIMultiDict[str]:
        """Return the request's headers with the attempt's token replaced by the provider's key."""
        token_headers = [name for name in _AUTH_HEADER_PREFIXES if self._matches_token(request.headers.get(name, ""))]
        if not token_headers or not self.is_open:
            raise ProxyError(401, "the API key belongs to no running attempt; use OPENAI_API_KEY or ANTHROPIC_API_KEY")
        if not find_route(request.method, request.path) or not _NORMALIZED_PATH.fullmatch(request.rel_url.raw_path):
            raise ProxyError(403, "an attempt may use model routes only")
        if not self._has_tokens():
            self.out_of_tokens.set()
            raise ProxyError(402, "the token budget is exhausted")
        headers = request.headers.copy()
        for name in _AUTH_HEADER_PREFIXES:
            headers.popall(name, None)
        if self._upstream_key:
            headers.update({name: _AUTH_HEADER_PREFIXES[name] + self._upstream_key for name in token_headers})
        return headers

    def _matches_token(self, header_value: str) -> bool:
        return hmac.compare_digest(header_value.rpartition(" ")[2].encode(errors="replace"), self.token.encode())
