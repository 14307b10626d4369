"""The scripted model as an HTTP server on loopback."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Self

from aiohttp import web

from proxy.demo.scripted import chat, messages, responses
from proxy.demo.scripted.conversation import Message, ReceivedRequest, ScriptedTurn, Usage
from proxy.demo.scripted.wire import canonicalize, generate_id

Script = Sequence[ScriptedTurn] | Callable[[ReceivedRequest], ScriptedTurn]
"""A list is indexed by the number of assistant turns in the request, so retries and many conversations work."""

BYTES_PER_TOKEN = 4
MAX_REQUEST_BYTES = 256 * 1024 * 1024


class BadRequestError(web.HTTPBadRequest):
    """A 400 response that both OpenAI and Anthropic clients can parse."""

    def __init__(self, message: str) -> None:
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        super().__init__(text=json.dumps(error), content_type="application/json")


class ScriptedModel:
    url: str
    """The base URL, ending in /v1."""

    def __init__(self, script: Script, port: int = 0) -> None:
        self.requests: list[ReceivedRequest] = []
        self._script = script
        self._port = port
        self._cached_prefixes: set[bytes] = set()
        self.app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        self.app.router.add_post("/{base:.*}chat/completions", partial(self._respond, chat))
        self.app.router.add_post("/{base:.*}responses", partial(self._respond, responses))
        self.app.router.add_post("/{base:.*}messages", partial(self._respond, messages))
        self.app.router.add_post("/{base:.*}messages/count_tokens", self._count_tokens)

    async def __aenter__(self) -> Self:
        self._runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    def handle_request(self, request: ReceivedRequest) -> None:
        """May raise a `BadRequestError`."""
        self.requests.append(request)

    def write(self, request: ReceivedRequest, scripted: ScriptedTurn, id_prefix: str) -> Message:
        """Return the assistant message for `scripted`, with generated call ids and signature."""
        calls = [replace(call, id=call.id or generate_id(id_prefix)) for call in scripted.calls]
        signed = scripted.thinking is not None and request.dialect != chat.NAME
        signature = generate_id("sig") if signed else None
        return Message(
            "assistant", scripted.text, calls, scripted.thinking, signature, stop_reason=scripted.stop_reason
        )

    async def _receive(self, dialect: ModuleType, http_request: web.Request) -> ReceivedRequest:
        raw = await http_request.read()
        try:
            body = json.loads(raw)
            request = ReceivedRequest(
                dialect.NAME, http_request.path_qs, http_request.headers, raw, body, dialect.read(body)
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadRequestError(f"not a {dialect.NAME} request: {error!r}") from None
        self.handle_request(request)
        return request

    async def _count_tokens(self, http_request: web.Request) -> web.Response:
        request = await self._receive(messages, http_request)
        return web.json_response({"input_tokens": sum(map(len, _serialize_prompt(request))) // BYTES_PER_TOKEN})

    async def _respond(self, dialect: ModuleType, http_request: web.Request) -> web.StreamResponse:
        request = await self._receive(dialect, http_request)
        scripted = self._select_turn(request)
        turn = self.write(request, scripted, dialect.CALL_ID_PREFIX)
        usage = scripted.usage or self._measure_usage(request, scripted)
        if not request.body.get("stream"):
            return web.json_response(dialect.reply(request.body, turn, usage))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http_request)
        for event in dialect.stream(request.body, turn, usage):
            await response.write(event.encode())
        return response

    def _select_turn(self, request: ReceivedRequest) -> ScriptedTurn:
        if callable(self._script):
            return self._script(request)
        if request.turns >= len(self._script):
            raise BadRequestError(f"the script has no turn {request.turns + 1}")
        return self._script[request.turns]

    def _measure_usage(self, request: ReceivedRequest, scripted: ScriptedTurn) -> Usage:
        """Return the usage under an ideal cache, which holds every message prefix of every earlier request."""
        prefix, size, cached = hashlib.sha256(), 0, 0
        for segment in _serialize_prompt(request):
            prefix.update(segment)
            size += len(segment)
            if prefix.digest() in self._cached_prefixes:
                cached = size
            self._cached_prefixes.add(prefix.digest())
        output_text = "".join(
            [scripted.thinking or "", scripted.text, *(call.tool + call.text for call in scripted.calls)]
        )
        return Usage(
            size // BYTES_PER_TOKEN, cached // BYTES_PER_TOKEN, len(_encode_text(output_text)) // BYTES_PER_TOKEN
        )


def _serialize_prompt(request: ReceivedRequest) -> Iterator[bytes]:
    for segment in [request.body.get("tools") or [], *(list(message.wire) for message in request.messages)]:
        yield _encode_text(json.dumps(canonicalize(segment), ensure_ascii=False, separators=(",", ":")))


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
