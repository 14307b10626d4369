"""Anthropic Messages."""

import json
from collections.abc import Iterator
from dataclasses import replace

from proxy.demo.scripted.conversation import Json, Message, ToolCall, Usage
from proxy.demo.scripted.wire import extract_text, format_event, generate_id, split_deltas

NAME = "messages"
CALL_ID_PREFIX = "toolu_"


def read(body: Json) -> list[Message]:
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    return [part for message in system + body["messages"] for part in _read_message(message)]


def _read_message(message: Json) -> Iterator[Message]:
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if message["role"] == "assistant":
        yield _read_turn(blocks)
        return
    for block in blocks:
        if block["type"] == "tool_result":
            text = extract_text(block.get("content"))
            yield Message("tool", text, answers=block["tool_use_id"], wire=[block], status=block.get("status"))
        else:
            yield Message(message["role"], extract_text([block]), wire=[block])


def _read_turn(blocks: list[Json]) -> Message:
    thinking_block = next((block for block in blocks if block["type"] == "thinking"), {})
    calls = [ToolCall(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"]
    return Message(
        "assistant",
        extract_text(blocks),
        calls,
        thinking_block.get("thinking"),
        thinking_block.get("signature"),
        wire=blocks,
    )


def reply(body: Json, turn: Message, usage: Usage) -> Json:
    content: list[Json] = []
    if turn.thinking is not None:
        content.append({"type": "thinking", "thinking": turn.thinking, "signature": turn.signature})
    if turn.text:
        content.append({"type": "text", "text": turn.text})
    content += [_build_tool_use(call) | {"input": json.loads(call.text)} for call in turn.calls]
    return _build_envelope(body, usage) | _build_final_fields(body, turn) | {"content": content}


def stream(body: Json, turn: Message, usage: Usage) -> Iterator[str]:
    yield format_event({"type": "message_start", "message": _build_envelope(body, replace(usage, output=1))})
    yield format_event({"type": "ping"})
    for index, (block, fragments) in enumerate(_generate_blocks(turn)):
        yield format_event({"type": "content_block_start", "index": index, "content_block": block})
        yield from (
            format_event({"type": "content_block_delta", "index": index, "delta": fragment}) for fragment in fragments
        )
        yield format_event({"type": "content_block_stop", "index": index})
    yield format_event(
        {"type": "message_delta", "delta": _build_final_fields(body, turn), "usage": {"output_tokens": usage.output}}
    )
    yield format_event({"type": "message_stop"})


def _generate_blocks(turn: Message) -> Iterator[tuple[Json, list[Json]]]:
    """Yield the initial value and the deltas of each content block."""
    if turn.thinking is not None:
        fragments: list[Json] = [
            {"type": "thinking_delta", "thinking": fragment} for fragment in split_deltas(turn.thinking)
        ]
        fragments.append({"type": "signature_delta", "signature": turn.signature})
        yield {"type": "thinking", "thinking": "", "signature": ""}, fragments
    if turn.text:
        yield (
            {"type": "text", "text": ""},
            [{"type": "text_delta", "text": fragment} for fragment in split_deltas(turn.text)],
        )
    for call in turn.calls:
        yield (
            _build_tool_use(call),
            [{"type": "input_json_delta", "partial_json": fragment} for fragment in split_deltas(call.text)],
        )


def _build_tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.tool, "input": {}}


def _build_final_fields(body: Json, turn: Message) -> Json:
    stop_reason = turn.stop_reason or ("tool_use" if turn.calls else "end_turn")
    fields: Json = {"stop_reason": stop_reason, "stop_sequence": None}
    if safeguards := body.get("safeguards"):
        verdicts = {
            call.id: {"type": "evaluated", "outcome": "flagged" if call.flagged else "not_flagged"}
            for call in turn.calls
        }
        status = {"type": "available", "tool_uses": verdicts}
        fields["safeguard_results"] = [{"type": safeguard["type"], "status": status} for safeguard in safeguards]
    return fields


def _build_envelope(body: Json, usage: Usage) -> Json:
    return {
        "id": generate_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body.get("model"),
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _build_usage(usage),
    }


def _build_usage(usage: Usage) -> Json:
    writes_by_ttl = {
        "ephemeral_5m_input_tokens": usage.cache_write - usage.cache_write_extended,
        "ephemeral_1h_input_tokens": usage.cache_write_extended,
    }
    return {
        "input_tokens": usage.input - usage.cached - usage.cache_write,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": usage.cache_write,
        **({"cache_creation": writes_by_ttl} if usage.cache_write else {}),
        "output_tokens": usage.output,
    }
