"""The dialect-independent entries of the harness's conversation.

A dialect reads its messages into a flat list of immutable entries. `wire` is the dialect's handle on the JSON that it
read; rules never inspect or modify it. A transform changes the provider's view by making a copy with `edit_entry`, and
the dialect encodes the difference between the copy and its `source`.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from guards import exact_json
from guards.exact_json import Json

Arguments = Json | str
"""A function tool's object, or a freeform tool's input."""

Part = str | Json
"""Text, or anything else (an image, a document) in the dialect's own form."""

# Messages rejects a result that holds text together with one of these.
_EXCLUSIVE_PART_TYPES = ("tool_reference", "search_result")


class ProviderQuirk(StrEnum):
    """A provider's requirement for an assistant turn that it did not write."""

    REASONING = "reasoning"
    THOUGHT_SIGNATURE = "thought-signature"
    NAMED_IDS = "named-ids"


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    tool: str
    written: Arguments
    """The arguments as they are on the wire: JSON text, an object, or freeform input."""
    freeform: bool = False
    wire: Any = None

    @property
    def arguments(self) -> Arguments:
        """The decoded arguments. Text that is not a JSON object stays text, and so fails any schema."""
        if self.freeform or not isinstance(self.written, str):
            return self.written
        decoded = exact_json.loads_object(self.written or "{}")
        return self.written if decoded is None else decoded


@dataclass(frozen=True, slots=True)
class RestoredTag:
    """A plan tag that is reinserted into the turn that it was removed from."""

    text: str
    position: Json | None
    """The dialect's description of the tag's own block, or None if the tag ended a text block."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One assistant reply."""

    text: str
    calls: list[Call]
    signature: str | None = None
    """The last signature of its thinking, if the provider binds thinking to its prefix."""
    wire: Any = None
    server_tool_results: list[Json] = field(default_factory=list)
    """The results of tools that the provider ran itself, such as a fetched page."""

    # Only transforms set the following.
    source: Turn | None = None
    tag: RestoredTag | None = None
    omits_thinking: bool = False
    quirks: tuple[ProviderQuirk, ...] | None = None
    """Set if the turn is a step that goes upstream unfolded, so that the dialect makes it valid for the provider."""


@dataclass(frozen=True, slots=True)
class Result:
    call_id: str
    parts: list[Part]
    is_error: bool | None = None
    """None where the dialect has no such flag, or the harness omitted it."""
    wire: Any = None
    status: str | None = None
    """The dialect's own status field, such as `completed`, `running` or `failed`."""

    # Only transforms set the following.
    source: Result | None = None
    absorbed: tuple[Entry, ...] = ()
    """The entries that were folded into `parts`. The result inherits their cache markers."""

    @property
    def text(self) -> str:
        return join_text(self.parts)

    @property
    def accepts_text(self) -> bool:
        return not any(isinstance(part, dict) and part.get("type") in _EXCLUSIVE_PART_TYPES for part in self.parts)


@dataclass(frozen=True, slots=True)
class Message:
    """Any other entry: system text, a user's text, a reminder, or an item that Foregone does not know."""

    role: str
    parts: list[Part]
    wire: Any = None

    @property
    def text(self) -> str:
        return join_text(self.parts)


Entry = Turn | Result | Message


def edit_entry[E: (Turn, Result)](entry: E, **changes: Any) -> E:
    """Return a copy with `changes`, whose `source` is the entry that the dialect read."""
    return replace(entry, source=entry.source or entry, **changes)


def join_text(parts: list[Part]) -> str:
    return "\n".join([part for part in parts if isinstance(part, str)])


def merge_text_parts(parts: list[Part]) -> list[Part]:
    """Join adjacent text parts, each starting on a new line."""
    merged: list[Part] = []
    for part in filter(None, parts):
        if isinstance(part, str) and merged and isinstance(previous := merged[-1], str):
            merged[-1] = previous + part if previous.endswith("\n") else f"{previous}\n{part}"
        else:
            merged.append(part)
    return merged
