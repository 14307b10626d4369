"""A harness that tests drive turn by turn. It uses the official SDKs, so they parse every reply."""

import copy
import json
from dataclasses import dataclass

import anthropic
import httpx2
import openai

DIALECTS = ("chat", "messages", "responses")


def schema(*names):
    properties = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}


TOOLS = {"bash": schema("command"), "edit": schema("path", "old", "new"), "write": schema("path", "content")}


def result(code=0, stdout="", stderr=""):
    """A result as the `json` profile reads it."""
    return json.dumps({"return_code": code, "stdout": stdout, "stderr": stderr})


@dataclass
class SeenCall:
    id: str
    tool: str
    arguments: dict | str


@dataclass
class SeenTurn:
    text: str
    calls: list[SeenCall]
    step: str | None
    """The `x-foregone-step` header."""
    input_tokens: int | None
    response_id: str

    @property
    def commands(self):
        return [call.arguments["command"] for call in self.calls]


class Agent:
    """`tools` are schemas by name; None makes a freeform tool. `options` are further fields of each request."""

    def __init__(self, http, url, stream=True, tools=TOOLS, harness="json", **options):
        self.http, self.url, self.stream, self.tools = http, url, stream, dict(tools)
        self.headers = {"x-foregone-harness": harness} if harness else {}
        self.key, self.model, self.system, self.options = "key-1", "test-model", "You fix code.", options
        self.strict = False
        self.history = [{"role": "user", "content": "Fix the test."}]

    def fork(self):
        clone = copy.copy(self)
        clone.history, clone.tools, clone.options = copy.deepcopy((self.history, self.tools, self.options))
        return clone

    def add_message(self, text, role="user"):
        self.history.append({"role": role, "content": text})

    async def act(self, *results):
        """Asks for a turn, and answers its calls: with success, unless `results` say otherwise."""
        turn = await self.ask()
        for index, call in enumerate(turn.calls):
            self.answer(call, results[index] if index < len(results) else result(0, f"ran {call.tool}"))
        return turn

    async def finish(self):
        turns = [await self.act()]
        while turns[-1].calls:
            turns.append(await self.act())
        return turns

    def _create_client(self, sdk, url):
        return sdk(base_url=url, api_key=self.key, default_headers=self.headers, max_retries=0, http_client=self.http)


class ChatAgent(Agent):
    async def ask(self):
        tools = [self._build_tool(name, parameters) for name, parameters in self.tools.items()]
        messages = [{"role": "system", "content": self.system}, *self.history]
        request = {"model": self.model, "messages": messages, "tools": tools or openai.omit, "extra_body": self.options}
        create = self._create_client(openai.AsyncOpenAI, f"{self.url}/v1").chat.completions.with_raw_response.create
        if self.stream:
            raw = await create(**request, stream=True, stream_options={"include_usage": True})
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in raw.parse():
                state.handle_chunk(chunk)
            completion = state.current_completion_snapshot
        else:
            raw = await create(**request)
            completion = raw.parse()
        message = completion.choices[0].message
        calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        kept = {"role": "assistant", "content": message.content} | (message.model_extra or {})
        if calls:
            kept["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                | {key: value for key, value in call.model_extra.items() if key != "index"}
                for (id, name, arguments), call in zip(calls, message.tool_calls, strict=True)
            ]
        self.history.append(kept)
        seen = [SeenCall(id, name, json.loads(arguments)) for id, name, arguments in calls]
        tokens = completion.usage and completion.usage.prompt_tokens
        return SeenTurn(message.content or "", seen, raw.headers.get("x-foregone-step"), tokens, completion.id)

    def answer(self, call, content):
        self.history.append({"role": "tool", "tool_call_id": call.id, "content": content})

    def _build_tool(self, name, parameters):
        return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": self.strict}}


class MessagesAgent(Agent):
    async def ask(self):
        tools = [{"name": name, "input_schema": schema, "strict": self.strict} for name, schema in self.tools.items()]
        request = {"model": self.model, "system": self.system, "messages": self.history, "max_tokens": 1000}
        request |= {"tools": tools or anthropic.omit, "extra_body": self.options}
        messages = self._create_client(anthropic.AsyncAnthropic, self.url).messages
        if self.stream:
            async with messages.stream(**request) as stream:
                message, headers = await stream.get_final_message(), stream.response.headers
        else:
            raw = await messages.with_raw_response.create(**request)
            message, headers = await raw.parse(), raw.headers
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [SeenCall(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"]
        text = "".join(block.text for block in message.content if block.type == "text")
        tokens = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
        return SeenTurn(text, calls, headers.get("x-foregone-step"), tokens, message.id)

    def answer(self, call, content, **fields):
        if self.history[-1]["role"] != "user":
            self.history.append({"role": "user", "content": []})
        self.history[-1]["content"].append({"type": "tool_result", "tool_use_id": call.id, "content": content} | fields)


class ResponsesAgent(Agent):
    async def ask(self):
        tools = [self._build_tool(name, parameters) for name, parameters in self.tools.items()]
        request = {"model": self.model, "instructions": self.system, "input": self.history, "store": False}
        request |= {"tools": tools or openai.omit, "extra_body": self.options}
        create = self._create_client(openai.AsyncOpenAI, f"{self.url}/v1").responses.with_raw_response.create
        raw = await create(**request, stream=self.stream)
        response = await self._accumulate(raw.parse()) if self.stream else raw.parse()
        self.history += [item.model_dump(exclude_none=True) for item in response.output]
        calls = [
            SeenCall(
                item.call_id, item.name, json.loads(item.arguments) if item.type == "function_call" else item.input
            )
            for item in response.output
            if item.type in ("function_call", "custom_tool_call")
        ]
        return SeenTurn(
            response.output_text, calls, raw.headers.get("x-foregone-step"), response.usage.input_tokens, response.id
        )

    async def _accumulate(self, events):
        """Deltas, finished items and the final response must all have the same content."""
        state = openai.lib.streaming.responses.ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        items, deltas = [], ""
        async for event in events:
            state.handle_event(event)
            if event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type.endswith(("output_text.delta", "arguments.delta", "input.delta")):
                deltas += event.delta
        assert items == event.response.output
        texts = [item.content[0].text if item.type == "message" else self._get_arguments(item) for item in items]
        assert deltas == "".join(texts)
        return event.response

    def _get_arguments(self, item):
        return getattr(item, "arguments", None) or getattr(item, "input", "")

    def answer(self, call, content):
        kind = "custom_tool_call_output" if isinstance(call.arguments, str) else "function_call_output"
        self.history.append({"type": kind, "call_id": call.id, "output": content})

    def _build_tool(self, name, parameters):
        if parameters is None:
            return {"type": "custom", "name": name}
        return {"type": "function", "name": name, "parameters": parameters, "strict": self.strict}


AGENTS = {"chat": ChatAgent, "messages": MessagesAgent, "responses": ResponsesAgent}


def http_client():
    return httpx2.AsyncClient(verify=False, trust_env=False, timeout=60)
