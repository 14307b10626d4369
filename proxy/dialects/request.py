"""Reading a request body, and encoding the provider's view of it, whatever its dialect."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Entry, ProviderQuirk, Result, Turn
from guards.history.exchanges import History, group_exchanges
from guards.history.tools import Tool
from guards.reasons import Mode
from guards.view.transform import View
from proxy.dialects.cache_markers import (
    CACHE_CONTROL,
    HistoryTail,
    list_displaced_markers,
    list_markers,
    list_own_markers,
)

UNREADABLE = (AttributeError, IndexError, KeyError, TypeError, RecursionError)
"""What reading JSON of an unexpected shape raises. Bodies are too large to validate first."""

_MARKED_ITEM_COUNT = 3
_TTL_SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200, "24h": 86_400}

Replacements = dict[int, list[Json]]
"""The JSON objects that replace each changed or removed one, by the `id()` of the original."""


class Request(ABC):
    """A parsed body, which is never modified. Encoding copies only what a view changes, so unknown fields survive.

    The constructor raises one of `UNREADABLE` for a body of an unknown shape. No method may raise one afterwards.
    """

    history_key = "messages"
    marks_turns = False
    """Whether the assistant's blocks can carry a cache marker."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = str(body.get("model") or "")
        self.stream = body.get("stream") is True
        self.tools = {tool.name: tool for tool in self._read_tools()}
        self.history = group_exchanges(self._read_entries())

    # Reading

    @abstractmethod
    def _read_tools(self) -> Iterable[Tool]: ...

    @abstractmethod
    def _read_entries(self) -> list[Entry]: ...

    @property
    def items(self) -> list[Json]:
        """The history as it is in the body."""
        items: list[Json] = self.body[self.history_key]
        return items

    @property
    def is_reviewed(self) -> bool:
        """Whether the provider is asked for a safety verdict on each tool call. Gateways forward it in any dialect."""
        return bool(self.body.get("safeguards"))

    @property
    def server_state_id(self) -> str | None:
        """The id of the history that the provider stores, if the request continues one."""
        return None

    def find_passthrough_reason(self, expects_turn: bool) -> Mode | None:
        """Return why no plan can be taken from the reply to this request."""
        return None

    @abstractmethod
    def allows_tool(self, tool: Tool) -> bool:
        """Whether the model could call this tool now."""

    def detect_quirks(self) -> set[ProviderQuirk]:
        """Return the provider's quirks, as far as the model's name and its own turns show them."""
        return set()

    def find_item_indexes(self, turns: Iterable[Turn]) -> list[int]:
        """Return the index in `items` at which each turn starts."""
        indexes = {id(item): index for index, item in enumerate(self.items)}
        return [indexes[id(self._list_wire_objects(turn)[0])] for turn in turns]

    # The provider's cache

    @property
    def default_ttl(self) -> float:
        """The lifetime of a cache entry, in seconds. Gateways serve Anthropic's models in every dialect."""
        return _TTL_SECONDS["5m"] if "claude" in self.model.lower() else _TTL_SECONDS["30m"]

    @cached_property
    def requested_ttl(self) -> int | None:
        """The lifetime in seconds that the request names for its newest entry."""
        body = self.body
        markers = list_markers([*get_objects(body, "system"), *list(self.items)[-_MARKED_ITEM_COUNT:]])
        marker = (list_own_markers(body) or markers or [{}])[-1]
        options = get_object(body, "prompt_cache_options") or get_object(marker, CACHE_CONTROL)
        return _TTL_SECONDS.get(get_string(options, "ttl") or get_string(body, "prompt_cache_retention"))

    @property
    def requests_long_ttl(self) -> bool:
        return (self.requested_ttl or 0) > self.default_ttl

    @property
    def accepts_breakpoints(self) -> bool:
        """Whether Foregone may add cache markers."""
        return False

    def measure_lookback(self) -> int | None:
        return HistoryTail(self.body, self.history_key, 1 + len(self.history[-1].steps)).measure_lookback()

    def get_renewal_max_tokens(self) -> int | None:
        """Return the least output limit that this request can be sent again with, or None if it must not be."""
        return None

    # Encoding

    def build_replacements(self, history: History) -> Replacements:
        """Encode the differences between the request's history and `history`, which transforms made from it."""
        replacements: Replacements = {}
        for original, exchange in zip(self.history, history, strict=True):
            if exchange is original:
                continue
            kept_ids = set()
            for entry in (exchange.turn, *exchange.following):
                kept_ids.add(id(entry.wire))
                if isinstance(entry, Turn) and entry.source:
                    replacements |= self._encode_turn(entry, entry.source)
                elif isinstance(entry, Result) and entry.source:
                    replacements[id(entry.wire)] = [self._encode_result(entry, entry.source)]
            for entry in original.following:
                if id(entry.wire) not in kept_ids:
                    replacements |= {id(wire): [] for wire in self._list_wire_objects(entry)}
        return replacements

    def apply_replacements(self, items: list[Json], replacements: Replacements) -> list[Json]:
        return [kept for item in items for kept in replacements.get(id(item), (item,))]

    def encode_view(self, view: View, items: list[Json]) -> bytes:
        """Return the body with `items` as its history, and with the view's other changes."""
        body = dict(self.body)
        if isinstance(body.get(self.history_key), list):
            body[self.history_key] = items
        self._apply_view(body, view)
        self._add_markers(body, view)
        return exact_json.dumps(body)

    def _add_markers(self, body: Json, view: View) -> None:
        displaced = list_displaced_markers(view.history)
        if displaced or view.breakpoints:
            tail = HistoryTail(body, self.history_key, 1 + len(view.history[-1].steps))
            tail.add_markers(displaced, view.breakpoints.max_count if view.breakpoints else 0, self.marks_turns)
            body[self.history_key] = tail.items

    def _list_wire_objects(self, entry: Entry) -> list[Json]:
        return [entry.wire]

    @abstractmethod
    def _encode_turn(self, turn: Turn, source: Turn) -> Replacements: ...

    @abstractmethod
    def _encode_result(self, result: Result, source: Result) -> Json: ...

    @abstractmethod
    def _apply_view(self, body: Json, view: View) -> None:
        """Set the top-level fields that the view changes. `body` is a shallow copy."""


def extend_schema(tool: Tool, properties: Json) -> Json:
    return {"type": "object"} | (tool.schema or {}) | {"properties": tool.properties | properties}


def compute_tag_index(call_index: int, position: Json) -> int:
    """Return where a tag's own block goes. `position` counts from the call, because harnesses drop other blocks."""
    offset: int = position["offset"]
    return max(0, call_index + offset + (offset < 0))


def get_string(parent: Json, key: str) -> str:
    """Return "" if the field is not a string."""
    value = parent.get(key)
    return value if isinstance(value, str) else ""


def get_object(parent: Json, key: str) -> Json:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def get_objects(parent: Json, key: str) -> list[Json]:
    members = parent.get(key)
    return [member for member in members if isinstance(member, dict)] if isinstance(members, list) else []


def get_status(result: Json) -> str | None:
    status: Any = result.get("status")
    return None if status is None else str(status)


def get_index(event: Json, key: str) -> int:
    """Some providers do not number blocks, and send one after the other."""
    index = event.get(key)
    return index if isinstance(index, int) else 0
