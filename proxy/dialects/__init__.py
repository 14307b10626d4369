"""The wire formats. A dialect reads and writes its own format, holds no rule, and never translates to another."""

from dataclasses import dataclass
from enum import Enum, auto

from guards.exact_json import Json
from guards.history.entries import Result
from proxy.dialects.chat import CHAT
from proxy.dialects.chat.request import read_entry
from proxy.dialects.dialect import Dialect
from proxy.dialects.messages import MESSAGES
from proxy.dialects.messages.request import read_block
from proxy.dialects.responses import RESPONSES
from proxy.dialects.responses.request import read_input_item


class Purpose(Enum):
    TURN = auto()
    COMPACTION = auto()
    TOKEN_COUNT = auto()


@dataclass(frozen=True, slots=True)
class Route:
    dialect: Dialect
    purpose: Purpose = Purpose.TURN


_ROUTES = {
    "/chat/completions": Route(CHAT),
    "/messages": Route(MESSAGES),
    "/messages/count_tokens": Route(MESSAGES, Purpose.TOKEN_COUNT),
    "/responses": Route(RESPONSES),
    "/responses/compact": Route(RESPONSES, Purpose.COMPACTION),
    "/responses/input_tokens": Route(RESPONSES, Purpose.TOKEN_COUNT),
}


def find_route(method: str, path: str) -> Route | None:
    """Routes match by suffix, because Azure and gateways prepend their own path segments."""
    # OpenAI's Assistants API has a /messages of its own.
    if method != "POST" or "/threads/" in path:
        return None
    path = path.rstrip("/")
    return next((route for suffix, route in _ROUTES.items() if path.endswith(suffix)), None)


def read_result(item: Json) -> Result | None:
    """Read one tool result in any dialect's form."""
    entries = (
        read_block("user", item),
        read_input_item(item),
        read_entry(item) if item.get("role") == "tool" else None,
    )
    return next((entry for entry in entries if isinstance(entry, Result)), None)
