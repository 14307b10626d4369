"""Streaming the provider's response to the harness."""

import time
from collections.abc import Callable

from aiohttp import web

from guards.exact_json import Json
from proxy.dialects import sse
from proxy.dialects.reply import Ending, Reply
from proxy.relay.headers import copy_decoded_headers, copy_end_to_end_headers
from proxy.upstream.stream import TRANSPORT_ERRORS, UpstreamStream

# While a plan is held back, the harness's idle timer must not expire.
_KEEP_ALIVE_SECONDS = 1


class ReplyStream:
    """A model reply. Each chunk is written in the call that received it, with no task switch in between."""

    def __init__(self, request: web.BaseRequest, upstream: UpstreamStream, reply: Reply, is_rewritten: bool) -> None:
        headers = copy_decoded_headers(upstream.response.headers)
        self._response = web.StreamResponse(status=upstream.response.status, headers=headers)
        self._request = request
        self._protocol = request.protocol
        self._upstream = upstream
        self._reply = reply
        self._is_rewritten = is_rewritten
        self._is_chunked = False
        self._is_upstream_intact = True
        self._end_of_turn = b""
        self._keep_alive_at = time.monotonic()

    async def relay_turn(self) -> bool:
        """Relay all but the end of the turn. Return False if the stream ended without one."""
        await self._response.prepare(self._request)
        self._is_chunked = "Transfer-Encoding" in self._response.headers
        try:
            await self._upstream.forward_chunks(self._write_chunk)
            while not (self._reply.has_final_event or self._upstream.response.is_exhausted):
                await self._request.writer.drain()
                await self._upstream.forward_chunks(self._write_chunk)
        except (*TRANSPORT_ERRORS, sse.EventTooLarge):
            self._is_upstream_intact = False
        held_back = self._reply.close()
        if self._is_rewritten:
            self._end_of_turn += held_back
        return self._reply.ending is not Ending.MISSING

    async def finish_turn(self) -> web.StreamResponse:
        if not self._is_complete():
            await self._response.write(self._end_of_turn)
            _abort_response(self._request)
        elif self._reply.has_final_event and not self._upstream.response.is_exhausted:
            await self._response.write(self._end_of_turn)
            rewrite = self._reply.feed if self._is_rewritten else bytes
            await _relay_remaining_chunks(self._upstream, self._response, rewrite)
        else:
            await self._response.write_eof(self._end_of_turn)
        return self._response

    async def send_error(self, error: Json) -> web.StreamResponse:
        """End the stream with an error event, since the status has been sent."""
        await self._response.write(sse.encode_named_event({"type": "error"} | error))
        _abort_response(self._request)
        return self._response

    def _is_complete(self) -> bool:
        """An unchanged stream ends as the provider's did. A rewritten one is complete only if its turn has ended."""
        if not self._is_rewritten:
            return self._is_upstream_intact
        return self._reply.is_finished or (self._is_upstream_intact and self._reply.ending is Ending.ERROR)

    def _write_chunk(self, chunk: bytes) -> bool:
        """Return whether the next chunk can be written at once."""
        output = self._reply.feed(chunk)
        if not self._is_rewritten:
            output = chunk
        if self._reply.has_final_event:
            self._end_of_turn = output
            return False
        if not output:
            if time.monotonic() - self._keep_alive_at < _KEEP_ALIVE_SECONDS:
                return True
            output, self._keep_alive_at = self._reply.encode_keep_alive(), time.monotonic()
        transport = self._protocol.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        transport.write(b"%x\r\n%b\r\n" % (len(output), output) if self._is_chunked else output)
        return not self._protocol.writing_paused


async def relay_unchanged(request: web.BaseRequest, upstream: UpstreamStream) -> web.StreamResponse:
    headers = upstream.response.headers
    response = web.StreamResponse(status=upstream.response.status, headers=copy_end_to_end_headers(headers))
    if length := headers.get("Content-Length"):
        response.content_length = int(length)
    await response.prepare(request)
    if not await _relay_remaining_chunks(upstream, response):
        _abort_response(request)
    return response


async def _relay_remaining_chunks(
    upstream: UpstreamStream, response: web.StreamResponse, rewrite: Callable[[bytes], bytes] = bytes
) -> bool:
    """Return whether the provider's response was complete."""
    while True:
        try:
            chunk = await upstream.readany()
        except TRANSPORT_ERRORS:
            return False
        if not chunk:
            return True
        await response.write(rewrite(chunk))


def _abort_response(request: web.BaseRequest) -> None:
    """After a clean end, the harness would take the reply as complete and not retry."""
    if request.transport:
        request.transport.close()
