"""Providers that send exactly the bytes a test gives them, and requests to go with them."""

import asyncio
import json
import ssl

import trustme
from aiohttp import web

from tests.support.agent import TOOLS

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
JSON_HARNESS = {"x-foregone-harness": "json"}


def build_first_request(dialect, stream=True, **fields):
    user, bash = [{"role": "user", "content": "Go."}], TOOLS["bash"]
    dialect_fields = {
        "chat": {"messages": user, "tools": [{"type": "function", "function": {"name": "bash", "parameters": bash}}]},
        "messages": {"messages": user, "tools": [{"name": "bash", "input_schema": bash}], "max_tokens": 9},
        "responses": {
            "input": user,
            "tools": [{"type": "function", "name": "bash", "parameters": bash}],
            "store": False,
        },
    }
    return {"model": "m", "stream": stream} | dialect_fields[dialect] | fields


def encode_sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def parse_events(stream):
    lines = [line[5:].strip() for line in stream.split(b"\n") if line.startswith(b"data:")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def build_chunk(delta=None, finish=None):
    return {"id": "c", "choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}]}


def create_stream_handler(*chunks, end="clean"):
    """Return a handler. Each of `chunks` is bytes to send, or an asyncio.Event to wait for."""

    async def handler(request):
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await (chunk.wait() if isinstance(chunk, asyncio.Event) else response.write(chunk))
        if end == "reset":
            await asyncio.sleep(0.05)
            request.transport.abort()
        return response

    return handler


def create_private_ca(directory, name):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return directory / "ca.pem", context


class Recorder:
    """A handler that records each request and always sends the same response."""

    def __init__(self, body=b"{}", status=200, headers=None):
        self.requests, self.bodies = [], []
        self._reply = {
            "body": body,
            "status": status,
            "headers": {"Content-Type": "application/json"} | (headers or {}),
        }

    async def __call__(self, request):
        self.requests.append(request)
        self.bodies.append(await request.content.read())
        return web.Response(**self._reply)
