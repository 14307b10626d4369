"""Pricing records and adding them up. No I/O, apart from the snapshot that `load_cost_report` reads."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, get_args

from guards.cost.misses import CacheHistory, CacheMiss, MissCause
from guards.cost.prices import BYTES_PER_TOKEN, CostParts
from guards.cost.tokens import Usage
from guards.exact_json import Json
from ledger.storage.store import Session
from proxy.cost.advice import list_advice
from proxy.cost.records import CALL_EVENT, RENEWAL_EVENT, CostRecord, Payload, parse_record
from proxy.cost.store import iter_cost_records
from proxy.cost.totals import Totals
from proxy.pipeline.lru_cache import LruCache
from proxy.state.prices import PriceBook

Grouping = Literal["day", "user", "project", "session", "conversation", "model", "harness"]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)

_TRACKED_CALL_COUNT = 30_000
_CONVERSATION_OVERHEAD_CALLS = 2
_MAX_TOOL_LIST_COUNT = 64
_MAX_UNPRICED_MODEL_COUNT = 100


@dataclass(slots=True)
class _Conversation:
    cache: CacheHistory = field(default_factory=CacheHistory)
    last_label: str | None = None
    """The row key of its last call. A renewal's record has no labels."""
    last_miss: tuple[Totals, MissCause, float] | None = None
    """The row, cause and dollars of its last call's miss. `view/trimmed` follows the call that it applies to."""
    tools_digests: set[str | None] = field(default_factory=set)
    """Those whose schemas are counted. Each process records them again."""


class CostAccumulator:
    """Running totals. `since` and `until` are record timestamps; earlier records only show what was in the cache."""

    def __init__(
        self, price_book: PriceBook, by: Grouping = "model", since: str | None = None, until: str | None = None
    ) -> None:
        self._price_book = price_book
        self._by, self._since, self._until = by, since, until
        self._start = datetime.fromisoformat(since) if since else datetime.min.replace(tzinfo=UTC)
        self._end = datetime.fromisoformat(until) if until else datetime.max.replace(tzinfo=UTC)
        self._total = Totals()
        self._rows: defaultdict[str | None, Totals] = defaultdict(Totals)
        self._unpriced_models: set[str] = set()
        self._conversations: LruCache[str, _Conversation] = LruCache(_TRACKED_CALL_COUNT)

    def add_record(self, record: Json) -> None:
        """Ignore other events than `records.EVENTS`. Raise ValueError if `record` is invalid."""
        parsed = parse_record(record)
        if parsed is None or parsed.recorded_at >= self._end:
            return
        conversation_id = parsed.payload.conversation
        conversation = self._conversations.get(conversation_id or "") or _Conversation()
        if parsed.event == CALL_EVENT:
            self._add_call(parsed, conversation)
        elif parsed.event == RENEWAL_EVENT:
            self._add_renewal(parsed, conversation)
        else:
            self._reclassify_as_trimmed(conversation)
        if conversation_id:
            size = len(conversation.cache) + _CONVERSATION_OVERHEAD_CALLS
            self._conversations.put(conversation_id, conversation, size)

    def build_report(self) -> Json:
        """Days are in order, and other rows by descending cost. A row's key is None for calls without the label."""
        total = self._total.to_json("total")
        rows = [totals.to_json(key) for key, totals in self._rows.items()]
        rows.sort(key=lambda row: (0 if self._by == "day" else -row["usd"], row["key"] or ""))
        return {
            "by": self._by,
            "since": self._since,
            "until": self._until,
            "total": total,
            "rows": rows,
            "unpriced_models": sorted(self._unpriced_models),
            "advice": list_advice(total),
        }

    def _add_call(self, record: CostRecord, conversation: _Conversation) -> None:
        payload, usage = record.payload, record.payload.usage
        miss = conversation.cache.add_call(payload.to_billed_call(usage, record.recorded_at)) if usage else None
        conversation.last_label, conversation.last_miss = self._get_key(record), None
        schema_bytes = {} if payload.tools_digest in conversation.tools_digests else payload.schema_bytes
        if schema_bytes and len(conversation.tools_digests) < _MAX_TOOL_LIST_COUNT:
            conversation.tools_digests.add(payload.tools_digest)
        if record.recorded_at < self._start:
            return
        row = self._rows[conversation.last_label]
        amounts, cost = self._count_call(record)
        if usage and cost:
            amounts |= _split_cost(payload, usage, cost, miss)
            conversation.last_miss = (row, miss.cause, amounts["cache_miss"]) if miss else None
        for totals in (self._total, row):
            totals.add_amounts(amounts)
            totals.add_sizes(schema_bytes, payload.result_bytes)

    def _add_renewal(self, record: CostRecord, conversation: _Conversation) -> None:
        if usage := record.payload.usage:
            conversation.cache.add_renewal(record.payload.model, usage, record.recorded_at.timestamp())
        if record.recorded_at < self._start:
            return
        amounts, cost = self._count_call(record)
        amounts |= {"renewal_calls": 1} | dict.fromkeys(("renewal", "renewals"), cost.total if cost else 0)
        for totals in (self._total, self._rows[self._get_key(record) or conversation.last_label]):
            totals.add_amounts(amounts)

    def _reclassify_as_trimmed(self, conversation: _Conversation) -> None:
        if conversation.last_miss is None:
            return
        (row, cause, dollars), conversation.last_miss = conversation.last_miss, None
        if cause in (MissCause.HISTORY_CHANGED, MissCause.UNKNOWN):
            for totals in (self._total, row):
                totals.add_amounts({cause: -dollars, MissCause.TRIMMED: dollars})

    def _count_call(self, record: CostRecord) -> tuple[dict[str, float], CostParts | None]:
        """Return the counters that the call increments, and its cost if that is known."""
        payload, usage = record.payload, record.payload.usage
        if usage is None:
            return {"calls": 1, "failed_calls" if payload.is_rejected else "calls_without_usage": 1}, None
        if prices := self._price_book.find_prices(payload.model, payload.provider, record.recorded_at, usage["input"]):
            return {"calls": 1}, prices.compute_cost(usage)
        if len(self._unpriced_models) < _MAX_UNPRICED_MODEL_COUNT:
            self._unpriced_models.add(payload.model)
        return {"calls": 1, "unpriced_calls": 1}, None

    def _get_key(self, record: CostRecord) -> str | None:
        if self._by == "day":
            return record.recorded_at.date().isoformat()
        return getattr(record.payload, self._by) or None


def _split_cost(payload: Payload, usage: Usage, cost: CostParts, miss: CacheMiss | None) -> dict[str, float]:
    """Missed tokens are billed as writes, or as uncached input where the provider reports no writes."""
    uncached_tokens = max(0, usage["input"] - usage["cached"] - usage["cacheWrite"])
    missed_tokens = miss.tokens if miss else 0
    missed_writes = _prorate(cost.cache_write, missed_tokens, usage["cacheWrite"])
    missed_input = _prorate(cost.input, missed_tokens - usage["cacheWrite"], uncached_tokens)
    # The plan prompt is at the start of the input, so it is read from the cache if anything is.
    prompt_tokens = payload.added_bytes / BYTES_PER_TOKEN
    prompt_reads = _prorate(cost.cache_read, prompt_tokens, usage["cached"])
    unread_tokens = usage["input"] - usage["cached"]
    prompt_writes = _prorate(cost.cache_write + cost.input, prompt_tokens - usage["cached"], unread_tokens)
    amounts = {
        "cache_read": cost.cache_read,
        "first_write": cost.cache_write - missed_writes,
        "input": cost.input - missed_input,
        "output": cost.output,
        "cache_miss": missed_writes + missed_input,
        "plan_prompt": prompt_reads + prompt_writes,
        "retries": cost.total if payload.retry else 0,
    }
    return amounts | {miss.cause: amounts["cache_miss"]} if miss else amounts


def _prorate(dollars: float, tokens: float, total_tokens: int) -> float:
    """Return the share of `dollars` for `tokens` of `total_tokens`, clamped to between none and all of it."""
    return dollars * min(1, tokens / total_tokens) if tokens > 0 and total_tokens > 0 else 0


def build_cost_report(
    records: Iterable[Json],
    price_book: PriceBook,
    by: Grouping = "day",
    since: str | None = None,
    until: str | None = None,
) -> Json:
    accumulator = CostAccumulator(price_book, by, since, until)
    for record in records:
        accumulator.add_record(record)
    return accumulator.build_report()


def load_cost_report(
    session: Session, price_book: PriceBook, by: Grouping = "day", since: str | None = None, until: str | None = None
) -> Json:
    return build_cost_report(iter_cost_records(session, since, until), price_book, by, since, until)
