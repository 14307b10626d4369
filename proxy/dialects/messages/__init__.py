"""Anthropic Messages."""

from guards import exact_json
from guards.exact_json import Json
from proxy.dialects import sse
from proxy.dialects.dialect import Dialect, StepReply
from proxy.dialects.messages.reply import MessagesReply
from proxy.dialects.messages.request import MessagesRequest
from proxy.dialects.request import Request

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
}


def _encode_step(request: Request, step: StepReply) -> bytes:
    call = {"type": "tool_use", "id": step.id, "name": step.tool.name, "input": step.arguments}
    usage = {
        "input_tokens": 0,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": step.cached_tokens or 0,
        "output_tokens": 0,
    }
    message = {"id": f"msg_{step.id}", "type": "message", "role": "assistant", "model": request.model, "usage": usage}
    stop = {"stop_reason": "tool_use", "stop_sequence": None}
    if not request.stream:
        return exact_json.dumps(message | {"content": [call]} | stop)
    events: list[Json] = [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "stop_sequence": None}},
        {"type": "content_block_start", "index": 0, "content_block": call | {"input": {}}},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "input_json_delta", "partial_json": step.arguments_text},
        },
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]
    return b"".join(map(sse.encode_named_event, events))


def _build_error(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}


MESSAGES = Dialect("messages", b'"tool_use_id"', MessagesRequest, MessagesReply, _encode_step, _build_error)
