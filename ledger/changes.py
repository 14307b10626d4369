"""The changes that can be written to the ledger."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from ledger.keys import Keys
from ledger.records import encode_canonical


class Event:
    """The input of a record. The constructor raises for a payload that is not JSON, so the caller sees the error."""

    __slots__ = ("name", "payload", "payload_json")

    def __init__(self, name: str, payload: Mapping[str, Any]) -> None:
        self.name = name
        self.payload: dict[str, Any] = msgspec.to_builtins(dict(payload), str_keys=True, enc_hook=float)
        self.payload_json = encode_canonical(self.payload)

    @property
    def conversation(self) -> str | None:
        return self.payload.get("conversation")


@dataclass(frozen=True, slots=True)
class Content:
    """Bytes that are stored encrypted. Without a conversation, they are never pruned."""

    digest: str
    data: bytes
    conversation: str | None

    @classmethod
    def create(cls, keys: Keys, data: bytes, conversation: str | None) -> Self:
        # The conversation is part of the digest, so that erasing one never deletes another's content.
        return cls(keys.compute_digest(f"content/{conversation or ''}", data), data, conversation)


@dataclass(frozen=True, slots=True)
class Claim:
    """A key that can be acquired only once, across processes. It is pruned with its batch's conversation, if any."""

    key: str
    value: str = ""


@dataclass(frozen=True, slots=True)
class TurnRow:
    """Maps a turn to its conversation, pin and plan. It replaces a row with the same key, and is never pruned."""

    key: str
    conversation: str
    pin: str
    plan: str | None


@dataclass(frozen=True, slots=True)
class RetentionUpdate:
    """Marks a conversation as used, which restarts its retention period."""

    conversation: str


Change = Event | Content | Claim | TurnRow | RetentionUpdate
