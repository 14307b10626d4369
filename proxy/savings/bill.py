"""The bill for a recording's calls: the reported usage, adjusted for the replay, the cache's lifetime and renewals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from itertools import pairwise
from typing import Self

from guards.cost.prices import ModelPrices, Prices
from guards.cost.renewal import (
    DEFAULT_TTL_SECONDS,
    SELF_RENEWING_HARNESSES,
    CacheEntry,
    RenewalMode,
    RenewalPolicy,
    count_cache_tokens,
)
from guards.cost.tokens import Usage
from proxy.savings.recording import RecordedTurn, Recording
from proxy.savings.replay import ReplayedCall, count_call_tokens
from proxy.state.prices import PriceBook

PARTS = ("cache_read", "first_write", "cache_miss", "input", "output", "renewal")

_LONG_TTL_SECONDS = 3600
_LOOKBACK_BLOCKS = 20
_MIN_CACHED_TOKENS = 1024


@dataclass(slots=True)
class Bill:
    calls: int = 0
    unpriced_calls: int = 0
    renewals: int = 0
    input_tokens: float = 0
    cached_tokens: float = 0
    output_tokens: float = 0
    skipped_reasoning_tokens: float = 0
    """The text and reasoning of turns that were served as steps, which a real model might still generate."""
    prefix_breaks: int = 0
    """The number of requests that did not extend the previous request."""
    changed_requests: int = 0
    """The number of requests that were not forwarded byte for byte."""
    price: float = 0
    """In units of one uncached input token of each call's model."""
    cautious_price: float = 0
    """`price`, plus `skipped_reasoning_tokens` as output."""
    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    """In dollars, for the priced calls."""

    def __iadd__(self, other: Self) -> Self:
        for name in COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.parts = {part: self.parts[part] + other.parts[part] for part in PARTS}
        return self


COUNTS = tuple(each.name for each in fields(Bill) if each.name != "parts")


class PriceLookup:
    """The prices of each turn's model on its date."""

    def __init__(self, book: PriceBook, fallback_ratios: Prices) -> None:
        self._book, self._fallback_ratios = book, fallback_ratios
        self._ratios: dict[str, Prices] = {}

    def find_prices(self, turn: RecordedTurn, input_tokens: int) -> ModelPrices | None:
        at = None if turn.started_at is None else datetime.fromtimestamp(turn.started_at, UTC)
        return self._book.find_prices(turn.model, at=at, input_tokens=input_tokens)

    def get_decision_ratios(self, model: str) -> Prices:
        if model not in self._ratios:
            self._ratios[model] = self._book.find_ratios(model)
        return self._ratios[model]

    def get_report_ratios(self, model: str, prices: ModelPrices | None) -> Prices:
        return self.get_decision_ratios(model) if prices else self._fallback_ratios


@dataclass(frozen=True, slots=True)
class _SentCall:
    turn: RecordedTurn
    usage: Usage
    added_tokens: float
    has_breakpoints: bool
    used_at: float


@dataclass(slots=True)
class Meter:
    """Bills one recording. `cache_ttl` replaces the recorded lifetime of a Messages cache."""

    recording: Recording
    price_lookup: PriceLookup
    cache_ttl: float | None
    is_subscription: bool
    has_reported_usage: bool

    def compute_bill(self, calls: Sequence[ReplayedCall], renewal: RenewalMode | None) -> Bill:
        """`renewal` is None for the direct bill, which has no cache upkeep."""
        bill, sent = Bill(), list[_SentCall]()
        turns = self.recording.turns
        adds_breakpoints = renewal is not None and not any(count_cache_tokens(turn.usage) for turn in turns)
        is_long = next((bool(t.usage.get("cacheWriteLong")) for t in turns if t.usage["cacheWrite"]), False)
        for index, call in enumerate(calls):
            turn, parent = call.turns[0], sent[call.parent_index] if call.parent_index >= 0 else None
            if not turn.usage["input"] and parent:  # A failed call, which the provider did not bill.
                sent.append(parent)
                continue
            recorded_ttl = _LONG_TTL_SECONDS if is_long else DEFAULT_TTL_SECONDS
            is_long = bool(turn.usage.get("cacheWriteLong")) if turn.usage["cacheWrite"] else is_long
            cached = float(turn.usage["cached"])
            has_breakpoints = adds_breakpoints and self._has_explicit_cache(turn) and parent is not None
            if parent:
                has_breakpoints &= parent.has_breakpoints or bool(parent.turn.actions)
                has_breakpoints &= turn.usage["input"] >= _MIN_CACHED_TOKENS
                used_at = parent.used_at if call.parent_index == index - 1 else sent[-1].used_at
                cached = self._count_cached_tokens(calls[call.parent_index], parent, turn, used_at, recorded_ttl)
            if call.unchanged_index is not None:
                is_found = not turn.uses_messages or call.rewritten_blocks <= _LOOKBACK_BLOCKS
                cached = min(cached, sent[call.unchanged_index if is_found else 0].usage["input"])
            usage = self._build_usage(call, cached, has_breakpoints)
            next_at = calls[index + 1].turns[0].started_at if index + 1 < len(calls) else self.recording.next_request_at
            can_renew = self._can_renew(turn, is_long)
            renewal_times = self._list_renewal_times(call, usage, renewal, next_at) if renewal and can_renew else []
            used_at = max([turn.started_at or 0, *renewal_times])
            sent.append(_SentCall(turn, usage, call.added_tokens, has_breakpoints, used_at))
            if usage["input"] and not turn.is_duplicate:
                bill.changed_requests += bool(call.added_tokens or has_breakpoints)
                self._charge_call(bill, call, usage, parent)
                for _ in renewal_times:
                    self._charge_renewal(bill, turn, usage)
        return bill

    # The cache

    def _has_explicit_cache(self, turn: RecordedTurn) -> bool:
        is_measured = turn.uses_messages and self.has_reported_usage
        return is_measured and self.price_lookup.get_decision_ratios(turn.model).cache_write > 1

    def _can_renew(self, turn: RecordedTurn, is_long: bool) -> bool:
        is_eligible = self._has_explicit_cache(turn) and self.recording.harness not in SELF_RENEWING_HARNESSES
        return is_eligible and (self.cache_ttl is not None or not (is_long or self.is_subscription))

    def _count_cached_tokens(
        self, parent_call: ReplayedCall, parent: _SentCall, turn: RecordedTurn, used_at: float, recorded_ttl: float
    ) -> float:
        """A recorded miss stays a miss unless expiry explains it, and the entry is alive in this replay."""
        ttl, cached = self.cache_ttl or recorded_ttl, math.inf
        chain = [parent.turn, *parent_call.turns[1:], turn]
        is_renewed = (turn.started_at or 0) - used_at <= ttl
        for previous, current in pairwise(chain):
            recorded = current.usage["cached"]
            gap = current.started_at - previous.started_at if current.started_at and previous.started_at else 0
            is_extension = current.model == previous.model and current.usage["input"] >= previous.usage["input"]
            if parent.has_breakpoints:
                recorded = previous.usage["input"] if is_extension and (is_renewed or gap <= ttl) else 0
            elif current.uses_messages and gap > ttl and not is_renewed:
                # What the log read after its own lifetime is a prefix that other conversations kept alive.
                recorded = (
                    recorded if ttl >= recorded_ttl or (gap > recorded_ttl and _is_miss(previous, current)) else 0
                )
            elif current.uses_messages and gap > recorded_ttl and is_extension:
                recorded = max(recorded, count_cache_tokens(previous.usage))
            cached = min(cached, recorded)
        return cached + parent.added_tokens * min(1, cached / max(1, parent.turn.usage["input"]))

    def _build_usage(self, call: ReplayedCall, cached_tokens: float, has_breakpoints: bool) -> Usage:
        turn, recorded = call.turns[0], call.turns[0].usage
        input_tokens = max(0, round(recorded["input"] + call.added_tokens))
        cached = min(max(0, round(cached_tokens)), input_tokens)
        uncached = 0 if has_breakpoints else recorded["input"] - count_cache_tokens(recorded)
        is_writing = has_breakpoints or recorded["cacheWrite"] or (turn.uses_messages and recorded["cached"])
        written = max(0, input_tokens - cached - uncached) if is_writing else 0
        usage = Usage(
            input=input_tokens, cached=cached, cacheWrite=written, output=round(recorded["output"] + call.plan_tokens)
        )
        long_share = recorded.get("cacheWriteLong", 0) / max(1, recorded["cacheWrite"])
        if self.cache_ttl and turn.uses_messages:
            long_share = self.cache_ttl >= _LONG_TTL_SECONDS
        usage["cacheWriteLong"] = round(written * long_share)
        return usage

    def _list_renewal_times(
        self, call: ReplayedCall, usage: Usage, mode: RenewalMode, next_request_at: float | None
    ) -> list[float]:
        """If `next_request_at` is None, the renewals run to their limit."""
        turn, tokens = call.turns[0], count_cache_tokens(usage)
        if turn.started_at is None or "context" in turn.usage:
            return []
        policy = RenewalPolicy(
            mode, self.price_lookup.get_decision_ratios(turn.model), self.cache_ttl or DEFAULT_TTL_SECONDS
        )
        ended_at = turn.ended_at or turn.started_at
        entry = CacheEntry(tokens, turn.started_at, ended_at, bool(turn.actions), usage["input"] - tokens)
        times: list[float] = []
        for until in (*(step.started_at or ended_at for step in call.turns[1:]), next_request_at or math.inf):
            for renewal in policy.iter_renewals(entry, until):
                times.append(renewal.due_at)
                entry = entry.with_renewal(renewal.due_at)
            entry = entry.with_step(until)
        return times

    # Charges

    def _charge_call(self, bill: Bill, call: ReplayedCall, usage: Usage, parent: _SentCall | None) -> None:
        turn = call.turns[0]
        prices = self.price_lookup.find_prices(turn, usage["input"])
        ratios = self.price_lookup.get_report_ratios(turn.model, prices)
        skipped_tokens = sum(max(0, step.usage["output"] - count_call_tokens(step)) for step in call.turns[1:])
        bill.calls += 1
        bill.unpriced_calls += prices is None
        bill.prefix_breaks += call.unchanged_index is not None
        bill.skipped_reasoning_tokens += skipped_tokens
        bill.cautious_price += skipped_tokens * ratios.output
        _add_usage(bill, usage, ratios, prices)
        if prices is None:
            return
        cost = prices.compute_cost(usage)
        reusable = 0
        if parent and (parent.usage["cacheWrite"] or parent.usage["cached"]):
            reusable = count_cache_tokens(parent.usage) if parent.usage["cacheWrite"] else parent.usage["input"]
        missed = min(reusable, usage["input"]) - usage["cached"]
        missed = missed if missed > _MIN_CACHED_TOKENS else 0
        missed_writes = min(missed, usage["cacheWrite"])
        write_miss = cost.cache_write * missed_writes / max(1, usage["cacheWrite"])
        input_miss = cost.input * (missed - missed_writes) / max(1, usage["input"] - count_cache_tokens(usage))
        bill.parts["cache_read"] += cost.cache_read
        bill.parts["first_write"] += cost.cache_write - write_miss
        bill.parts["cache_miss"] += write_miss + input_miss
        bill.parts["input"] += cost.input - input_miss
        bill.parts["output"] += cost.output

    def _charge_renewal(self, bill: Bill, turn: RecordedTurn, renewed: Usage) -> None:
        usage = Usage(input=renewed["input"], cached=count_cache_tokens(renewed), cacheWrite=0, output=1)
        prices = self.price_lookup.find_prices(turn, usage["input"])
        bill.renewals += 1
        bill.parts["renewal"] += prices.compute_cost(usage).total if prices else 0
        _add_usage(bill, usage, self.price_lookup.get_report_ratios(turn.model, prices), prices)


def _is_miss(previous: RecordedTurn, turn: RecordedTurn) -> bool:
    return turn.usage["cached"] < count_cache_tokens(previous.usage)


def _add_usage(bill: Bill, usage: Usage, ratios: Prices, prices: ModelPrices | None) -> None:
    price = ratios.compute_price(usage["input"], usage["cached"], usage["cacheWrite"], usage["output"])
    if prices and prices.input:
        price += usage.get("cacheWriteLong", 0) * (prices.cache_write_1h - prices.cache_write) / prices.input
    bill.input_tokens += usage["input"]
    bill.cached_tokens += usage["cached"]
    bill.output_tokens += usage["output"]
    bill.price += price
    bill.cautious_price += price
