"""The parts of a record that the cost report reads. They are validated, because a log may hold anything."""

from datetime import datetime
from typing import Annotated, cast

import msgspec

from guards.cost.misses import BilledCall
from guards.cost.tokens import Usage
from guards.exact_json import Json

CALL_EVENT, RENEWAL_EVENT, TRIM_EVENT = EVENTS = ("call/completed", "cache/renewed", "view/trimmed")

_MAX_COUNT = 2**53
_SHORT_TTL_SECONDS, _LONG_TTL_SECONDS = 300, 3600
_OPENAI_TTL_SECONDS, _OPENAI_LONG_TTL_SECONDS = 1800, 43_200

_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]
_Duration = Annotated[float, msgspec.Meta(ge=0, le=_MAX_COUNT)]


class Payload(msgspec.Struct, rename="camel"):
    """The payload of any of `EVENTS`, of any version."""

    model: str
    conversation: str | None = None
    harness: str | None = None
    provider: str = ""
    dialect: str = ""
    status: int | None = None
    error: str | None = None
    usage: Usage | None = None
    duration_ms: _Duration = 0
    added_bytes: _Count = 0
    user: str | None = None
    project: str | None = None
    session: str | None = None
    tools_digest: str | None = None
    system_digest: str | None = None
    turn_digest: str | None = None
    parent_digest: str | None = None
    cache_ttl: _Duration | None = None
    retry: bool = False
    schema_bytes: dict[str, _Count] = {}
    result_bytes: dict[str, _Count] = {}

    def __post_init__(self) -> None:
        counts = cast(dict[str, int], self.usage or {}).values()
        if not all(0 <= count <= _MAX_COUNT for count in counts):
            raise ValueError(f"each count in usage must be between 0 and {_MAX_COUNT}")
        if not any(counts):
            self.usage = None  # Some gateways send zeros instead of omitting the usage.

    @property
    def is_rejected(self) -> bool:
        """Whether the provider was unreachable or returned an error status, which it does not bill."""
        return self.error == "unreachable" if self.status is None else self.status >= 300

    def to_billed_call(self, usage: Usage, recorded_at: datetime) -> BilledCall:
        return BilledCall(
            started_at=recorded_at.timestamp() - self.duration_ms / 1000,
            model=self.model,
            usage=usage,
            ttl_seconds=self.cache_ttl or self._get_default_ttl(usage),
            has_explicit_cache=self.dialect == "messages",
            tools_digest=self.tools_digest,
            system_digest=self.system_digest,
            turn_digest=self.turn_digest,
            parent_digest=self.parent_digest,
        )

    def _get_default_ttl(self, usage: Usage) -> int:
        """OpenAI's models that bill writes keep an entry for 30 minutes. No other cache promises more than 5."""
        if usage["cacheWrite"] and "gpt" in self.model.lower():
            return _OPENAI_LONG_TTL_SECONDS if usage.get("cacheWriteLong") else _OPENAI_TTL_SECONDS
        return _LONG_TTL_SECONDS if usage.get("cacheWriteLong") else _SHORT_TTL_SECONDS


class CostRecord(msgspec.Struct, rename="camel"):
    event: str
    recorded_at: Annotated[datetime, msgspec.Meta(tz=True)]
    payload: Payload


def parse_record(record: Json) -> CostRecord | None:
    """Return None if the event is not in `EVENTS`. Raise ValueError, which names the field, if it is invalid."""
    return msgspec.convert(record, CostRecord) if record.get("event") in EVENTS else None
