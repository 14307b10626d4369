"""Conversations for the load. They are built through Foregone, so that their histories contain real plans."""

import inspect
import json
import random
import secrets

import msgspec

from bench.overhead.proxies import FOREGONE, PROVIDER

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
_TOOLS = {"bash": ["command"], "edit": ["path", "old", "new"], "write": ["path", "content"]}
_SYSTEM = "You are a careful coding agent. Read before you edit, and run the tests."
_NEW_MESSAGE = "NEW-MESSAGE"
# Real source code has the quotes and line breaks that make JSON slow to read.
_SOURCE = inspect.getsource(inspect) + "naïve → ✓"


async def choose_reply(http, name):
    (await http.post(f"{PROVIDER}/reply/{name}")).release()


class Conversation:
    def __init__(self, dialect, proxy=FOREGONE):
        self.dialect, self.proxy, self.plans = dialect, proxy, 0
        self.history = [{"role": "user", "content": f"Fix the failing test. Ticket {secrets.token_hex(4)}."}]
        self._random = random.Random(1)

    def encode_body(self, *extra_messages):
        history = [*self.history, *extra_messages]
        schemas = {
            name: {"type": "object", "properties": {key: {"type": "string"} for key in keys}, "required": keys}
            for name, keys in _TOOLS.items()
        }
        functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        if self.dialect == "chat":
            tools = [{"type": "function", "function": function} for function in functions]
            fields = {"model": "gpt-4o", "messages": [{"role": "system", "content": _SYSTEM}, *history]}
            fields["stream_options"] = {"include_usage": True}
        elif self.dialect == "messages":
            tools = [{"name": name, "input_schema": schema} for name, schema in schemas.items()]
            fields = {"model": "claude-sonnet-4-5", "messages": history, "system": _SYSTEM, "max_tokens": 4096}
        else:
            tools = [{"type": "function", "strict": False} | function for function in functions]
            fields = {"model": "gpt-4o", "instructions": _SYSTEM, "input": history, "store": False}
        return msgspec.json.encode(fields | {"tools": tools, "stream": True})

    def iter_requests(self):
        """Yield the same history indefinitely, each time with a new last message."""
        before, after = self.encode_body({"role": "user", "content": _NEW_MESSAGE}).split(_NEW_MESSAGE.encode())
        while True:
            yield before + secrets.token_hex(8).encode() + after

    async def extend_history(self, http, size, result_size, reply="plan"):
        await choose_reply(http, reply)
        while len(self.encode_body()) < size:
            for _ in range(3 if reply == "plan" else 1):
                self.append_turn(await self.post_body(http, self.encode_body()), result_size)
            self.plans += reply == "plan"
        return self

    async def post_body(self, http, body):
        url, headers = self.proxy.url + PATHS[self.dialect], self.proxy.build_headers(self.dialect)
        async with http.post(url, data=body, headers=headers) as reply:
            reply.raise_for_status()
            return await reply.read()

    def append_turn(self, stream, result_size):
        events = [json.loads(line[5:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]
        start = self._random.randrange(len(_SOURCE) - result_size)
        output = json.dumps(
            {"return_code": 0, "stdout": _SOURCE[start:][:result_size], "stderr": ""}, ensure_ascii=False
        )
        self.history += getattr(self, f"_build_{self.dialect}_turn")(events, output)

    def _build_chat_turn(self, events, output):
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        call, *fragments = [call for delta in deltas for call in delta.get("tool_calls", ())]
        call["function"]["arguments"] += "".join(fragment["function"]["arguments"] for fragment in fragments)
        del call["index"]
        text = "".join(delta.get("content") or "" for delta in deltas)
        result = {"role": "tool", "tool_call_id": call["id"], "content": output}
        return [{"role": "assistant", "content": text or None, "tool_calls": [call]}, result]

    def _build_messages_turn(self, events, output):
        blocks = [event["content_block"] for event in events if "content_block" in event]
        deltas = [event.get("delta", {}) for event in events]
        blocks[0] |= {"text": "".join(delta.get("text", "") for delta in deltas)} if len(blocks) > 1 else {}
        blocks[-1]["input"] = json.loads("".join(delta.get("partial_json", "") for delta in deltas))
        result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": output}
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]

    def _build_responses_turn(self, events, output):
        items = events[-1]["response"]["output"]
        return [*items, {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": output}]
