"""When to renew the provider's cache entry of a conversation, and whether that is still worth its price.

Times are in seconds on one clock. Costs are in units of one uncached input token.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from guards.cost.prices import Prices
from guards.cost.tokens import Usage

RenewalMode = Literal["tools", "idle", "off"]
Trigger = Literal["tools", "idle", "step"]

DEFAULT_TTL_SECONDS = 300
SELF_RENEWING_HARNESSES = frozenset({"pi"})

_MAX_WAIT_SECONDS = {"tools": 30 * 60, "idle": 15 * 60}
_MIN_IDLE_TOKENS = 50_000
_MARGIN_SECONDS = 30
_MIN_OUTCOME_COUNT, _MAX_OUTCOME_COUNT = 5, 40
_OUTCOME_RETENTION_SECONDS = 6 * 3600


def count_cache_tokens(usage: Usage | None) -> int:
    """Return the size of the entry that a call leaves in the cache."""
    return usage["cached"] + usage["cacheWrite"] if usage else 0


def compute_margin(ttl: float) -> float:
    """Return how long before expiry a renewal is sent, and how much of `ttl` a step may use up without one."""
    return min(ttl / 4, max(_MARGIN_SECONDS, ttl / 10))


def is_cache_fresh(used_at: float, ttl: float, now: float) -> bool:
    """Return whether a provider call at `now` would add no more than the margin to the entry's lifetime."""
    return now - used_at <= compute_margin(ttl)


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """What a conversation's last provider call left in the cache."""

    tokens: int
    """Those that the call read or wrote."""
    used_at: float
    """The start of that call or of its last renewal, from which the lifetime counts."""
    waiting_since: float
    """The end of the reply, or the time of the last served step."""
    awaits_tool: bool
    """False after a final answer."""
    uncached_tokens: int = 0
    """Those after the last breakpoint, which each renewal pays in full."""
    renewal_count: int = 0
    """Since `waiting_since`."""
    follows_step: bool = False
    """A step was served since `used_at`."""

    def with_renewal(self, started_at: float) -> Self:
        return replace(self, used_at=started_at, renewal_count=self.renewal_count + 1, follows_step=False)

    def with_step(self, served_at: float) -> Self:
        return replace(self, waiting_since=served_at, renewal_count=0, follows_step=True)


class Renewal(NamedTuple):
    due_at: float
    trigger: Trigger


@dataclass(frozen=True, slots=True)
class RenewalPolicy:
    mode: RenewalMode
    prices: Prices
    ttl: float = DEFAULT_TTL_SECONDS

    def schedule_renewal(self, entry: CacheEntry) -> Renewal | None:
        """Return the next renewal, or None if the entry is left to expire."""
        if self.mode == "off" or not entry.tokens or entry.waiting_since >= entry.used_at + self.ttl:
            return None
        due_at = self.compute_due_time(entry)
        if entry.follows_step:  # The call that the step replaced would have paid for the same read.
            return Renewal(due_at, "step")
        if not entry.awaits_tool and (self.mode != "idle" or entry.tokens <= _MIN_IDLE_TOKENS):
            return None
        trigger: Trigger = "tools" if entry.awaits_tool else "idle"
        is_in_time = due_at - entry.waiting_since <= _MAX_WAIT_SECONDS[trigger]
        is_affordable = (entry.renewal_count + 1) * self.compute_renewal_cost(entry) <= self.compute_miss_cost(entry)
        return Renewal(due_at, trigger) if is_in_time and is_affordable else None

    def iter_renewals(self, entry: CacheEntry, next_request_at: float) -> Iterator[Renewal]:
        """Yield the renewals that precede the next request. Pass infinity if none follows."""
        while (renewal := self.schedule_renewal(entry)) and renewal.due_at < next_request_at:
            yield renewal
            entry = entry.with_renewal(renewal.due_at)

    def compute_due_time(self, entry: CacheEntry) -> float:
        return max(entry.used_at + self.ttl - compute_margin(self.ttl), entry.waiting_since)

    def compute_renewal_cost(self, entry: CacheEntry) -> float:
        return entry.tokens * self.prices.cached + entry.uncached_tokens

    def compute_miss_cost(self, entry: CacheEntry) -> float:
        """Return what the next request pays extra if it must write the entry again."""
        return entry.tokens * (self.prices.cache_write - self.prices.cached)


@dataclass(slots=True)
class RenewalBalance:
    """What recent waits with a renewal gained or lost, for one harness and model."""

    _outcomes: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_MAX_OUTCOME_COUNT))

    def add_outcome(self, gain: float, now: float) -> None:
        """`gain` is the cost of the miss that one wait's renewals prevented, if any, minus their own cost."""
        self._outcomes.append((now, gain))

    def add_saving(self, saving: float) -> None:
        """Credit a prevented miss that became known only after its wait's outcome was added."""
        ended_at, gain = self._outcomes.pop()
        self._outcomes.append((ended_at, gain + saving))

    def is_paying(self, now: float, pending_costs: Sequence[float] = ()) -> bool:
        """`pending_costs`, of waits in progress, count as losses. Old outcomes are ignored, so renewal is retried."""
        gains = [gain for ended_at, gain in self._outcomes if now - ended_at < _OUTCOME_RETENTION_SECONDS]
        gains += [-cost for cost in pending_costs]
        return len(gains) < _MIN_OUTCOME_COUNT or sum(gains) >= 0
