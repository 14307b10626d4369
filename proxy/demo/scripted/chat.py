"""OpenAI Chat Completions."""

import json
import time
from collections.abc import Iterator

from proxy.demo.scripted.conversation import Json, Message, ToolCall, Usage
from proxy.demo.scripted.wire import extract_text, generate_id, get_role, split_deltas

NAME = "chat"
CALL_ID_PREFIX = "call_"


def read(body: Json) -> list[Message]:
    return [_read_message(message) for message in body["messages"]]


def _read_message(message: Json) -> Message:
    calls = message.get("tool_calls") or []
    return Message(
        get_role(message),
        extract_text(message.get("content")),
        [_read_call(call) for call in calls],
        thinking=message.get("reasoning_content"),
        signature=calls[0].get("extra_content", {}).get("google", {}).get("thought_signature") if calls else None,
        answers=message.get("tool_call_id"),
        wire=[message],
    )


def _read_call(call: Json) -> ToolCall:
    if "custom" in call:
        return ToolCall(call["custom"]["name"], call["custom"]["input"], call["id"], freeform=True)
    return ToolCall(call["function"]["name"], call["function"]["arguments"], call["id"])


def reply(body: Json, turn: Message, usage: Usage) -> Json:
    message: Json = {"role": "assistant", "content": turn.text or None}
    if turn.thinking is not None:
        message["reasoning_content"] = turn.thinking
    if turn.calls:
        message["tool_calls"] = [_build_call(turn, call, call.text) for call in turn.calls]
    choice = {"index": 0, "message": message, "finish_reason": _get_finish_reason(turn)}
    return _build_envelope(body, "chat.completion") | {"choices": [choice], "usage": _build_usage(usage)}


def stream(body: Json, turn: Message, usage: Usage) -> Iterator[str]:
    envelope = _build_envelope(body, "chat.completion.chunk")
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in _generate_deltas(turn)
    ]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": _get_finish_reason(turn)}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": _build_usage(usage)})
    yield from (f"data: {json.dumps(envelope | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def _generate_deltas(turn: Message) -> Iterator[Json]:
    yield {"role": "assistant", "content": ""}
    yield from ({"reasoning_content": fragment} for fragment in split_deltas(turn.thinking or ""))
    yield from ({"content": fragment} for fragment in split_deltas(turn.text))
    for index, call in enumerate(turn.calls):
        kind, field = _get_call_keys(call)
        yield {"tool_calls": [{"index": index} | _build_call(turn, call, "")]}
        yield from ({"tool_calls": [{"index": index, kind: {field: fragment}}]} for fragment in split_deltas(call.text))


def _get_call_keys(call: ToolCall) -> tuple[str, str]:
    return ("custom", "input") if call.freeform else ("function", "arguments")


def _build_call(turn: Message, call: ToolCall, text: str) -> Json:
    kind, field = _get_call_keys(call)
    wire_call: Json = {"id": call.id, "type": kind, kind: {"name": call.tool, field: text}}
    if turn.signature and call is turn.calls[0]:
        wire_call["extra_content"] = {"google": {"thought_signature": turn.signature}}
    return wire_call


def _build_envelope(body: Json, kind: str) -> Json:
    return {"id": generate_id("chatcmpl-"), "object": kind, "created": int(time.time()), "model": body.get("model")}


def _get_finish_reason(turn: Message) -> str:
    return turn.stop_reason or ("tool_calls" if turn.calls else "stop")


def _build_usage(usage: Usage) -> Json:
    writes = {"cache_write_tokens": usage.cache_write} if usage.cache_write else {}
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached} | writes,
    }
