"""The HTTP on both sides of one model request. The pipeline decides what is sent, and when."""

from contextlib import AsyncExitStack
from functools import partial

from aiohttp import web
from multidict import CIMultiDictProxy
from yarl import URL

from proxy.dialects import Route
from proxy.pipeline import Caller, ErrorResponse, IncomingRequest, ProviderCall, StepResponse
from proxy.relay import bodies
from proxy.relay.headers import copy_decoded_headers, copy_end_to_end_headers
from proxy.relay.streams import ReplyStream
from proxy.upstream.client import Upstream
from proxy.upstream.stream import TRANSPORT_ERRORS, UpstreamStream


class HttpClient(AsyncExitStack):
    """Implements `proxy.pipeline.Client`. Exiting it releases the connection to the provider."""

    _upstream_stream: UpstreamStream

    def __init__(self, request: web.BaseRequest, route: Route, caller: Caller, upstream: Upstream) -> None:
        super().__init__()
        self.stream: ReplyStream | None = None
        """Set once a streamed response to the harness has started."""
        self._request = request
        self._route = route
        self._caller = caller
        self._upstream = upstream
        self._encoded_body = b""
        self._reply_body = b""

    async def read_request(self) -> IncomingRequest:
        request = self._request
        self._encoded_body = await bodies.read_request(request)
        body = await bodies.decode_body(self._encoded_body, request.headers.get("Content-Encoding", ""))
        query_key = request.query.get("key") if request.query_string else None
        resend = partial(_resend_request, self._upstream, request.rel_url, request.headers)
        return IncomingRequest(self._route, request.path, query_key, request.headers, body, self._caller, resend)

    def send_step(self, step: StepResponse) -> web.StreamResponse:
        content_type = "text/event-stream" if step.stream else "application/json"
        return web.Response(body=step.body, headers={"Content-Type": content_type, "x-foregone-step": step.step_id})

    async def send_upstream(self, call: ProviderCall, body: bytes | None) -> ErrorResponse | None:
        request, headers = self._request, copy_end_to_end_headers(self._request.headers)
        headers["Accept-Encoding"] = "identity"
        if body is not None:
            headers.popall("Content-Encoding", None)
        stream = await self._upstream.send(
            request.method, request.rel_url, headers, body or self._encoded_body, True, call.record_resend
        )
        self._upstream_stream, response = stream, stream.response
        call.set_status(response.status)
        if response.status < 300:
            self.push_async_exit(stream)
            self._encoded_body = b""
            return None
        async with stream:
            return ErrorResponse(response.status, await self._read_body(), copy_decoded_headers(response.headers))

    def relay_error(self, error: ErrorResponse) -> web.StreamResponse:
        return web.Response(status=error.status, headers=error.headers, body=error.body)

    async def relay_reply(self, call: ProviderCall) -> bool:
        # Some providers send a stream with no content type, and some answer a request for one with a JSON body.
        content_type = self._upstream_stream.response.headers.get("Content-Type", "")
        if "event-stream" in content_type or (call.stream and "json" not in content_type):
            self.stream = ReplyStream(self._request, self._upstream_stream, call.reply, call.rewrites_reply)
            return await self.stream.relay_turn()
        body = await self._read_body()
        rewritten = call.reply.rewrite(body)
        self._reply_body = rewritten if call.rewrites_reply else body
        return True

    async def finish_reply(self, call: ProviderCall) -> web.StreamResponse:
        if self.stream:
            return await self.stream.finish_turn()
        response = self._upstream_stream.response
        return web.Response(
            status=response.status, headers=copy_decoded_headers(response.headers), body=self._reply_body
        )

    async def _read_body(self) -> bytes:
        return await _read_response_body(self._upstream, self._upstream_stream)


async def _read_response_body(upstream: Upstream, stream: UpstreamStream) -> bytes:
    try:
        return await bodies.read_all(stream.readany)
    except (*TRANSPORT_ERRORS, bodies.TooLarge) as error:
        raise upstream.to_proxy_error(error) from None


async def _resend_request(
    upstream: Upstream, target: URL, original_headers: CIMultiDictProxy[str], body: bytes
) -> tuple[int, bytes]:
    """Implements `proxy.pipeline.request.Resend`. It refers to no object that holds the harness's connection."""
    headers = copy_end_to_end_headers(original_headers)
    headers.update({"Accept": "application/json", "Accept-Encoding": "identity"})
    for name in ("Content-Encoding", "Idempotency-Key"):
        headers.popall(name, None)
    async with await upstream.send("POST", target, headers, body, True) as stream:
        return stream.response.status, await _read_response_body(upstream, stream)
