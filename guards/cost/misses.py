"""Finding the cache misses of one conversation, and their causes, from the usage of its calls.

A miss is input that an earlier call left in the cache, and that a later call paid for again instead of reading it.
"""

from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

from guards.cost.tokens import Usage, get_context_tokens

_MAX_ENTRY_COUNT = 64
_MAX_SIDE_REQUEST_COUNT = 3
# An explicit cache ends at a breakpoint. An implicit one ends at a block boundary, and blocks differ by provider.
_EXPLICIT_TOLERANCE_TOKENS, _IMPLICIT_TOLERANCE_TOKENS = 256, 1024


class MissCause(StrEnum):
    EXPIRED = "expired"
    TOOLS_CHANGED = "tools_changed"
    SYSTEM_CHANGED = "system_changed"
    MODEL_CHANGED = "model_changed"
    HISTORY_CHANGED = "history_changed"
    TRIMMED = "trimmed"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class CacheMiss:
    cause: MissCause
    tokens: int


@dataclass(frozen=True, slots=True)
class BilledCall:
    """A call with reported usage. The digests are any comparable labels, or None where they are not known."""

    started_at: float
    """In seconds."""
    model: str
    usage: Usage
    ttl_seconds: float
    has_explicit_cache: bool = False
    """The provider caches only what it reports as written. A reported write implies this."""
    tools_digest: str | None = None
    system_digest: str | None = None
    turn_digest: str | None = None
    """Identifies its reply."""
    parent_digest: str | None = None
    """The `turn_digest` of the newest turn in its history."""


@dataclass(slots=True)
class _Entry:
    call: BilledCall
    input_tokens: int
    cached_tokens: int
    """How much of the input was in the cache after the call."""
    used_at: float


class CacheHistory:
    """What a conversation's recent calls left in the cache. Add calls in the order in which they ended."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_MAX_ENTRY_COUNT)
        """Newest first."""
        self._is_explicit = False
        self._has_cache = False

    def __len__(self) -> int:
        return len(self._entries)

    def add_call(self, call: BilledCall) -> CacheMiss | None:
        """Return the call's miss, if it had one. The cause is never `TRIMMED`, which usage does not show."""
        usage = call.usage
        if not self._is_explicit and (call.has_explicit_cache or usage["cacheWrite"]):
            self._is_explicit = True
            # The earlier calls reported no write, so they left in the cache only what they read.
            for earlier in self._entries:
                earlier.cached_tokens = earlier.call.usage["cached"]
        self._has_cache |= usage["cached"] + usage["cacheWrite"] > 0
        # The usage of a call with several iterations is their sum, which exceeds its context.
        input_tokens = min(usage["input"], get_context_tokens(usage))
        cached_tokens = min(usage["cached"] + usage["cacheWrite"], input_tokens) if self._is_explicit else input_tokens
        entry = _Entry(call, input_tokens, cached_tokens, call.started_at)
        miss = self._find_miss(entry) if self._entries and self._has_cache else None
        self._refresh_entries(call.model, usage["cached"], call.started_at)
        self._entries.appendleft(entry)
        return miss

    def add_renewal(self, model: str, usage: Usage, started_at: float) -> None:
        self._refresh_entries(model, usage["cached"] + usage["cacheWrite"], started_at)

    @property
    def _tolerance_tokens(self) -> int:
        return _EXPLICIT_TOLERANCE_TOKENS if self._is_explicit else _IMPLICIT_TOLERANCE_TOKENS

    def _refresh_entries(self, model: str, read_tokens: int, used_at: float) -> None:
        """A read restarts the lifetime of each entry that it covers."""
        limit = read_tokens + self._tolerance_tokens
        for entry in self._entries:
            if entry.cached_tokens <= limit and entry.used_at < used_at and entry.call.model == model:
                entry.used_at = used_at

    def _find_miss(self, entry: _Entry) -> CacheMiss | None:
        if (parent := self._find_parent(entry)) is None:
            return None
        tokens = min(parent.cached_tokens, entry.input_tokens) - entry.call.usage["cached"]
        return CacheMiss(self._classify_miss(parent, entry), tokens) if tokens > self._tolerance_tokens else None

    def _find_parent(self, entry: _Entry) -> _Entry | None:
        """Return the call that `entry` continues. It is not the newest one after a side request, fork or rewind."""
        if digest := entry.call.parent_digest:
            for candidate in self._entries:
                if candidate.call.turn_digest == digest:
                    return candidate
        if read_tokens := entry.call.usage["cached"]:
            recent = islice(self._entries, _MAX_SIDE_REQUEST_COUNT + 1)
            if any(abs(each.cached_tokens - read_tokens) <= self._tolerance_tokens for each in recent):
                return None
        newest = self._entries[0]
        recent = islice(self._entries, _MAX_SIDE_REQUEST_COUNT + 1)
        return next((each for each in recent if each.input_tokens <= entry.input_tokens), newest)

    def _classify_miss(self, parent: _Entry, entry: _Entry) -> MissCause:
        """A change takes precedence over expiry, because a renewal would not have prevented that miss."""
        previous, call = parent.call, entry.call
        if call.model != previous.model:
            return MissCause.MODEL_CHANGED
        if _is_changed(previous.tools_digest, call.tools_digest):
            return MissCause.TOOLS_CHANGED
        if _is_changed(previous.system_digest, call.system_digest):
            return MissCause.SYSTEM_CHANGED
        if call.started_at - parent.used_at > previous.ttl_seconds:
            return MissCause.EXPIRED
        # An implicit cache is best effort, so a partial read from it proves no change.
        is_prefix_intact = self._is_explicit and call.usage["cached"] and previous.system_digest and call.system_digest
        if is_prefix_intact or entry.input_tokens < parent.input_tokens:
            return MissCause.HISTORY_CHANGED
        return MissCause.UNKNOWN


def _is_changed(previous_digest: str | None, digest: str | None) -> bool:
    return None not in (previous_digest, digest) and previous_digest != digest
