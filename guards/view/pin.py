"""A pin: every choice that determines the provider's view of a conversation.

Each of the provider's turns is stored with the pin that it was answered under, and a request takes the pin of its
newest known turn. So the view only grows, across restarts, upgrades, replicas, forks and rewinds.
"""

from typing import Any, Self

import msgspec
from msgspec.structs import replace

from guards import exact_json
from guards.exact_json import Json
from guards.reasons import Mode


class Pin(msgspec.Struct, frozen=True, rename={"prompt": "additions"}):
    conversation: str
    harness: str | None
    mode: str
    prompt: str | None = None
    """The content digest of the `PlanPrompt` that is added to each request."""
    transforms: dict[str, Any] = {}
    """The state of each transform that has one, as JSON, by the transform's versioned key."""

    def to_text(self) -> str:
        return exact_json.dumps_text(msgspec.to_builtins(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = exact_json.loads(text)
        return msgspec.convert(fields if "transforms" in fields else _migrate_flat_pin(fields), cls)

    def with_prompt(self, digest: str) -> Self:
        return replace(self, prompt=digest)

    def without_prompt(self, mode: Mode) -> Self:
        return replace(self, mode=mode.value, prompt=None)

    def with_transforms(self, states: dict[str, Any]) -> Self:
        return replace(self, transforms=states)


def _migrate_flat_pin(fields: Json) -> Json:
    """Version 0.1.0 stored the transforms' state in top-level fields."""
    states: Json = {}
    if call_id := fields.get("trimmed_through"):
        states["trim/1"] = {"through": call_id}
    if fields.get("additions") or fields.get("plain"):
        states["fold/1"] = {"plain": fields.get("plain"), "quirks": fields.get("customs", []), "changed_calls": None}
    if signature := fields.get("unsigned_through"):
        states["thinking/1"] = {"through": signature}
    return fields | {"transforms": states}
