"""OpenAI Chat Completions."""

from guards import exact_json
from proxy.dialects import sse
from proxy.dialects.chat.reply import ChatReply
from proxy.dialects.chat.request import ChatRequest, get_arguments_key
from proxy.dialects.dialect import Dialect, StepReply, build_openai_error
from proxy.dialects.request import Request, get_object


def _encode_step(request: Request, step: StepReply) -> bytes:
    kind = "custom" if step.tool.schema is None else "function"
    call = {"id": step.id, "type": kind, kind: {"name": step.tool.name, get_arguments_key(kind): step.arguments_text}}
    envelope = {"id": f"chatcmpl-{step.id}", "created": step.created, "model": request.model}
    usage = {
        "prompt_tokens": step.cached_tokens,
        "completion_tokens": 0,
        "total_tokens": step.cached_tokens,
        "prompt_tokens_details": {"cached_tokens": step.cached_tokens},
    }
    usage_member = {} if step.cached_tokens is None else {"usage": usage}
    if not request.stream:
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
        return exact_json.dumps(envelope | {"object": "chat.completion", "choices": [choice]} | usage_member)

    envelope["object"] = "chat.completion.chunk"
    delta = {"role": "assistant", "content": None, "tool_calls": [{"index": 0} | call]}
    chunks = [
        envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]},
    ]
    if usage_member and get_object(request.body, "stream_options").get("include_usage"):
        chunks.append(envelope | {"choices": []} | usage_member)
    return b"".join(map(sse.encode_event, chunks)) + b"data: [DONE]" + sse.END


CHAT = Dialect("chat", b'"tool_call_id"', ChatRequest, ChatReply, _encode_step, build_openai_error)
