"""The interface that each dialect implements."""

from collections.abc import Callable
from dataclasses import dataclass

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments
from guards.history.tools import Tool
from guards.plans.extractor import PlanExtractor
from proxy.dialects.reply import Reply
from proxy.dialects.request import Request


@dataclass(frozen=True, slots=True)
class StepReply:
    """A substituted reply, which holds one step."""

    id: str
    tool: Tool
    arguments: Arguments
    cached_tokens: int | None
    """The context size to report, or None to report no usage. Messages requires `usage`, so it then reports zeros."""
    created: int

    @property
    def arguments_text(self) -> str:
        return exact_json.to_text(self.arguments)


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    call_id_key: bytes
    """The key, in its quotes, under which a result names its call."""
    read_request: Callable[[Json], Request]
    read_reply: Callable[[PlanExtractor], Reply]
    write_step: Callable[[Request, StepReply], bytes]
    write_error: Callable[[int, str], Json]


def build_openai_error(status: int, message: str) -> Json:
    error_type = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": error_type, "param": None, "code": None}}
