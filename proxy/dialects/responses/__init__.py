"""OpenAI Responses."""

from guards import exact_json
from guards.exact_json import Json
from proxy.dialects import sse
from proxy.dialects.dialect import Dialect, StepReply, build_openai_error
from proxy.dialects.request import Request
from proxy.dialects.responses.reply import ResponsesReply
from proxy.dialects.responses.request import ARGUMENTS_KEYS, ResponsesRequest


def _encode_step(request: Request, step: StepReply) -> bytes:
    freeform = step.tool.schema is None
    kind, id_prefix = ("custom_tool_call", "ctc") if freeform else ("function_call", "fc")
    key = ARGUMENTS_KEYS[kind]
    item = {"type": kind, "id": f"{id_prefix}_{step.id}", "call_id": step.id, "name": step.tool.name}
    item |= {key: step.arguments_text, "status": "completed"}
    if step.tool.namespace:
        item["namespace"] = step.tool.namespace
    response = _build_response(request, step, item)
    if not request.stream:
        return exact_json.dumps(response)

    started: Json = response | {"status": "in_progress", "output": [], "usage": None}
    arguments = "response.custom_tool_call_input" if freeform else "response.function_call_arguments"
    item_reference = {"item_id": item["id"], "output_index": 0}
    events: list[Json] = [
        {"type": "response.created", "response": started},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {key: "", "status": "in_progress"}},
        {"type": f"{arguments}.delta", "delta": step.arguments_text} | item_reference,
        {"type": f"{arguments}.done", "name": step.tool.name, key: step.arguments_text} | item_reference,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response},
    ]
    return b"".join(
        [sse.encode_named_event(event | {"sequence_number": number}) for number, event in enumerate(events)]
    )


def _build_response(request: Request, step: StepReply, item: Json) -> Json:
    response = {
        "id": f"resp_{step.id}",
        "object": "response",
        "created_at": step.created,
        "status": "completed",
        "model": request.model,
        "output": [item],
        "parallel_tool_calls": request.body.get("parallel_tool_calls") is not False,
        "tool_choice": request.body.get("tool_choice") or "auto",
        "tools": [],
        "store": False,
        "error": None,
        "incomplete_details": None,
    }
    if step.cached_tokens is not None:
        response["usage"] = {
            "input_tokens": step.cached_tokens,
            "input_tokens_details": {"cached_tokens": step.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": step.cached_tokens,
        }
    return response


RESPONSES = Dialect("responses", b'"call_id"', ResponsesRequest, ResponsesReply, _encode_step, build_openai_error)
