"""OpenAI Responses."""

import time
from collections.abc import Iterator
from itertools import groupby

from proxy.demo.scripted.conversation import Json, Message, ToolCall, Usage
from proxy.demo.scripted.wire import extract_text, format_event, generate_id, get_role, split_deltas

NAME = "responses"
CALL_ID_PREFIX = "call_"
_CALL_TYPES = ("function_call", "custom_tool_call")


def read(body: Json) -> list[Message]:
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    messages = []
    for by_assistant, run in groupby(system + items, _is_assistant_item):
        group_items = list(run)
        messages += [_read_turn(group_items)] if by_assistant else [_read_item(item) for item in group_items]
    return messages


def _is_assistant_item(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", *_CALL_TYPES)


def _read_item(item: Json) -> Message:
    if "call_id" in item:
        return Message("tool", extract_text(item.get("output")), answers=item["call_id"], wire=[item])
    return Message(get_role(item) if "role" in item else item["type"], extract_text(item.get("content")), wire=[item])


def _read_turn(items: list[Json]) -> Message:
    text = "".join(extract_text(item["content"]) for item in items if "role" in item)
    calls = [_read_call(item) for item in items if item.get("type") in _CALL_TYPES]
    reasoning = next((item for item in items if item.get("type") == "reasoning"), {})
    thinking = extract_text(reasoning.get("summary")) if reasoning else None
    return Message("assistant", text, calls, thinking, reasoning.get("encrypted_content"), wire=items)


def _read_call(item: Json) -> ToolCall:
    freeform = item["type"] == "custom_tool_call"
    return ToolCall(item["name"], item["input" if freeform else "arguments"], item["call_id"], freeform)


def reply(body: Json, turn: Message, usage: Usage) -> Json:
    return {
        "id": generate_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "incomplete" if turn.stop_reason else "completed",
        **({"incomplete_details": {"reason": turn.stop_reason}} if turn.stop_reason else {}),
        "model": body.get("model"),
        "output": _build_output(body, turn),
        "parallel_tool_calls": True,
        "tool_choice": body.get("tool_choice", "auto"),
        # OpenAI echoes these request fields.
        "instructions": body.get("instructions"),
        "tools": body.get("tools", []),
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": _build_input_details(usage),
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input + usage.output,
        },
    }


def _build_input_details(usage: Usage) -> Json:
    details: Json = {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write}
    if usage.cache_write:
        details["cache_write_tokens_details"] = {
            "ttl_30m_tokens": usage.cache_write - usage.cache_write_extended,
            "ttl_12h_tokens": usage.cache_write_extended,
        }
    return details


def _build_output(body: Json, turn: Message) -> list[Json]:
    if body.get("input", [])[-1:] == [{"type": "compaction_trigger"}]:
        return [{"type": "compaction", "id": generate_id("cmp_"), "encrypted_content": turn.text}]
    return list(_generate_items(turn))


def _generate_items(turn: Message) -> Iterator[Json]:
    if turn.thinking is not None:
        summary = [{"type": "summary_text", "text": turn.thinking}]
        yield {"type": "reasoning", "id": generate_id("rs_"), "summary": summary, "encrypted_content": turn.signature}
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        yield {
            "type": "message",
            "id": generate_id("msg_"),
            "role": "assistant",
            "status": "completed",
            "content": content,
        }
    for call in turn.calls:
        common = {"call_id": call.id, "name": call.tool, "status": "completed"}
        if call.freeform:
            yield {"type": "custom_tool_call", "id": generate_id("ctc_"), **common, "input": call.text}
        else:
            yield {"type": "function_call", "id": generate_id("fc_"), **common, "arguments": call.text}


def stream(body: Json, turn: Message, usage: Usage) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_generate_events(reply(body, turn, usage))):
        yield format_event({"type": f"response.{kind}", "sequence_number": number} | fields)


def _generate_events(response: Json) -> Iterator[tuple[str, Json]]:
    initial: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": initial}
    yield "in_progress", {"response": initial}
    for index, item in enumerate(response["output"]):
        empty_fields = {key: type(item[key])() for key in item.keys() & {"summary", "content", "arguments", "input"}}
        yield "output_item.added", {"output_index": index, "item": item | empty_fields | {"status": "in_progress"}}
        for kind, fields in _generate_item_events(item):
            yield kind, {"item_id": item["id"], "output_index": index} | fields
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _generate_item_events(item: Json) -> Iterator[tuple[str, Json]]:
    match item:
        case {"summary": [part]}:
            yield from _generate_part_events(
                "reasoning_summary_part", "reasoning_summary_text", part, {"summary_index": 0}
            )
        case {"content": [part]}:
            yield from _generate_part_events("content_part", "output_text", part, {"content_index": 0, "logprobs": []})
        case {"arguments": text}:
            yield from _generate_text_events("function_call_arguments", "arguments", text, {"name": item["name"]})
        case {"input": text}:
            yield from _generate_text_events("custom_tool_call_input", "input", text, {})


def _generate_part_events(part_kind: str, text_kind: str, part: Json, fields: Json) -> Iterator[tuple[str, Json]]:
    yield f"{part_kind}.added", fields | {"part": part | {"text": ""}}
    yield from _generate_text_events(text_kind, "text", part["text"], fields)
    yield f"{part_kind}.done", fields | {"part": part}


def _generate_text_events(kind: str, key: str, text: str, fields: Json) -> Iterator[tuple[str, Json]]:
    yield from ((f"{kind}.delta", fields | {"delta": fragment}) for fragment in split_deltas(text))
    yield f"{kind}.done", fields | {key: text}
