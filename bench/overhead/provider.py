"""A mock provider that discards requests and streams prebuilt events. POST /reply/NAME selects the reply."""

import asyncio
import secrets
import sys
from functools import cache

import uvloop
from aiohttp import web

from proxy.demo.scripted import Message, ToolCall, Usage, chat, messages, responses

PACED_CHUNKS = 300
SECONDS_BETWEEN_CHUNKS = 0.002
_ID = "call_" + "X" * 24
_DIALECTS = {"completions": chat, "messages": messages, "responses": responses}
_EDIT = {"path": "src/cache.py", "old": "return self.data[key]", "new": "return self.data.get(key, default)"}
_STEPS = [{"tool": "edit", "args": _EDIT}, {"tool": "bash", "args": {"command": "pytest -q tests/test_cache.py"}}]


@cache
def _build_events(dialect, reply):
    def encode_reply(text):
        arguments = {"command": "git status --short"} | ({"then": _STEPS} if reply == "plan" else {})
        turn = Message("assistant", text, [] if reply == "text" else [ToolCall("bash", arguments, _ID)])
        body = {"model": "m", "stream_options": {"include_usage": True}}
        return [event.encode() for event in dialect.stream(body, turn, Usage(50_000, 49_000, 300))]

    text = "Next."
    while reply == "paced" and len(encode_reply(text)) < PACED_CHUNKS:
        text += " word"
    return encode_reply(text)


class Provider:
    reply = "call"

    async def handle(self, request):
        while await request.content.readany():
            pass
        last_segment = request.path.rpartition("/")[2]
        if request.path.startswith("/reply/"):
            self.reply = last_segment
        if last_segment not in _DIALECTS:
            return web.json_response({"object": "list", "data": [{"id": "m"}]})
        call_id = f"call_{secrets.token_hex(12)}".encode()
        events = [event.replace(_ID.encode(), call_id) for event in _build_events(_DIALECTS[last_segment], self.reply)]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if self.reply == "paced":
            for event in events:
                await response.write(event)
                await asyncio.sleep(SECONDS_BETWEEN_CHUNKS)
        elif self.reply == "slow":
            await response.write(events[0])
            await asyncio.sleep(30)
        else:
            await response.write(b"".join(events))
        return response


async def main(port):
    server = web.Server(Provider().handle, access_log=None, handler_cancellation=True)
    await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, backlog=2048)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
