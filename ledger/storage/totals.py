"""Running totals, updated in the transaction that stores the records, so that no query has to aggregate."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ledger.records import Record
from ledger.storage.cache_totals import CACHE_COLUMNS, CacheTotals, load_cache_totals
from ledger.storage.store import Session, escape_text, execute_in, insert

# `LABELS`, `COUNTERS`, `_COST_COUNTERS` and `CACHE_COLUMNS` are in the order of the `conversations` table's columns.
LABELS = ("harness", "model", "provider", "dialect", "revision", "mode", "attempt")
COUNTERS = (
    "calls",
    "failed_calls",
    "measured_calls",
    "answers",
    "input_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "output_tokens",
    "request_bytes",
    "added_bytes",
    "plan_bytes",
    "plans",
    "rejected_plans",
    "substitutions",
    "certificates",
    "uncertified",
    "deferrals",
    "guards_passed",
    "guards_failed",
    "guards_unknown",
)
_COST_COUNTERS = (
    "long_write_tokens",
    "tool_calls",
    "tool_replies",
    "planned_steps",
    "renewal_tokens",
    "step_renewal_tokens",
)
_SUMMED_COLUMNS = COUNTERS + _COST_COUNTERS

_MAX_LABEL_LENGTH = 200
_MAX_AMOUNT = 2**32
_USAGE_KEYS = {
    "input_tokens": "input",
    "cached_tokens": "cached",
    "cache_write_tokens": "cacheWrite",
    "output_tokens": "output",
    "long_write_tokens": "cacheWriteLong",
}
_VERDICT_COUNTERS = {"pass": "guards_passed", "fail": "guards_failed", "unknown": "guards_unknown"}
# A conversation keeps its first labels: side requests, such as for a summary, may use another model.
_MERGE_CONVERSATION = (
    "ON CONFLICT (id) DO UPDATE SET last_at = excluded.last_at, "
    + ", ".join(
        [f"{label} = coalesce(conversations.{label}, excluded.{label})" for label in LABELS]
        + [f"{counter} = conversations.{counter} + excluded.{counter}" for counter in _SUMMED_COLUMNS]
        + [f"{column} = excluded.{column}" for column in CACHE_COLUMNS]
    )
    + " RETURNING position, harness, model"
)
_MERGE_TALLY = "ON CONFLICT (harness, model, name) DO UPDATE SET total = tallies.total + excluded.total"

Counts = dict[str, int]


def compute_counts(event: str, payload: dict[str, Any]) -> Counts:
    """Return the counter increments of one record."""
    match event:
        case "call/completed":
            return _compute_call_counts(payload)
        case "cache/renewed":
            return _compute_renewal_counts(payload)
        case "plan/stored":
            plan_bytes = _validate_amount(payload.get("planBytes"))
            return {"plans": 1, "plan_bytes": plan_bytes, "planned_steps": len(payload.get("steps", ()))}
        case "plan/rejected":
            return {"rejected_plans": 1, "plan_bytes": _validate_amount(payload.get("planBytes"))}
        case "step/substituted":
            return {"substitutions": 1, "guards_passed": 1}
        case "step/certified":
            return {"certificates": 1}
        case "step/uncertified":
            return {"uncertified": 1, "substitutions": -(payload.get("reason") == "not-served")}
        case "step/deferred":
            guard = _VERDICT_COUNTERS.get(payload.get("verdict", ""))
            return {"deferrals": 1, f"deferral/{payload.get('reason')}": 1} | ({guard: 1} if guard else {})
    return {}


def _compute_call_counts(payload: dict[str, Any]) -> Counts:
    counts = {
        "calls": 1,
        f"mode/{payload.get('mode')}": 1,
        "request_bytes": _validate_amount(payload.get("requestBytes")),
        "added_bytes": _validate_amount(payload.get("addedBytes")),
    }
    if payload.get("error") or _validate_amount(payload.get("status")) >= 400:
        counts["failed_calls"] = 1
    if payload.get("answered"):
        counts["answers"] = 1
    if tool_calls := _validate_amount(payload.get("toolCalls")):
        counts |= {"tool_calls": tool_calls, "tool_replies": 1}
    if usage := payload.get("usage"):
        counts |= {"measured_calls": 1} | _compute_usage_counts(usage)
    return counts


def _compute_renewal_counts(payload: dict[str, Any]) -> Counts:
    """A renewal is billed, so it adds to the token totals. It does not count as a call."""
    if not (usage := payload.get("usage")):
        return {}
    counts = _compute_usage_counts(usage)
    tokens = counts["input_tokens"]
    return counts | {"renewal_tokens": tokens, "step_renewal_tokens": tokens if payload.get("trigger") == "step" else 0}


def _compute_usage_counts(usage: dict[str, Any]) -> Counts:
    return {counter: _validate_amount(usage.get(key)) for counter, key in _USAGE_KEYS.items()}


def _validate_amount(value: Any) -> int:
    """Return 0 for a value outside [0, `_MAX_AMOUNT`), so that a provider's figure cannot overflow a column."""
    return value if type(value) is int and 0 <= value < _MAX_AMOUNT else 0


def _normalize_label(value: Any) -> str | None:
    """Escape before grouping, so that two labels cannot collide on one key within a statement."""
    return None if value is None else escape_text(str(value)[:_MAX_LABEL_LENGTH])


class _ConversationTotals:
    def __init__(self, position: int, record: Record, stored: CacheTotals | None) -> None:
        self._cache, self._has_stored_usage = stored or CacheTotals(), stored is not None
        self.position = position
        self.started_at = self.last_at = record.recorded_at
        self.labels: dict[str, Any] = {}
        self.counts: Counts = defaultdict(int)

    def add(self, record: Record, counts: Counts) -> None:
        self.last_at = record.recorded_at
        if "mode" not in self.labels:
            self.labels = record.payload | {name: self.labels[name] for name in LABELS if self.labels.get(name)}
        self._cache.add_counts(counts, is_first_call=not (self._has_stored_usage or self.counts["measured_calls"]))
        _add_counts(self.counts, counts)

    def to_row(self, name: str) -> tuple[Any, ...]:
        labels = [_normalize_label(self.labels.get(label)) for label in LABELS]
        sums = [self.counts[column] for column in _SUMMED_COLUMNS]
        cache = [getattr(self._cache, column) for column in CACHE_COLUMNS]
        return self.position, name, self.started_at, self.last_at, *labels, *sums, *cache


def _add_counts(totals: Counts, counts: Counts) -> None:
    for name, amount in counts.items():
        totals[name] += amount


def update_totals(session: Session, positioned: Sequence[tuple[int, Record]]) -> None:
    conversations: dict[str, _ConversationTotals] = {}
    routes: dict[tuple[str, str], Counts] = defaultdict(lambda: defaultdict(int))
    names = {name for _, record in positioned if (name := record.payload.get("conversation"))}
    stored = load_cache_totals(session, list(names))
    for position, record in positioned:
        payload = record.payload
        if counts := compute_counts(record.event, payload):
            _add_counts(
                routes[_normalize_label(payload.get("harness")) or "", _normalize_label(payload.get("model")) or ""],
                counts,
            )
            if name := payload.get("conversation"):
                if name not in conversations:
                    conversations[name] = _ConversationTotals(position, record, stored.get(name))
                conversations[name].add(record, counts)
    rows = [totals.to_row(name) for name, totals in conversations.items()]
    for position, harness, model in insert(session, "conversations", rows, _MERGE_CONVERSATION):
        if position >= positioned[0][0]:
            routes[harness or "", model or ""]["conversations"] += 1
    tallies = [(*route, name, total) for route, counts in routes.items() for name, total in counts.items()]
    insert(session, "tallies", tallies, _MERGE_TALLY)
    _track_awaited_steps(session, [(position, record) for position, record in positioned if "stepId" in record.payload])


def _track_awaited_steps(session: Session, positioned: Sequence[tuple[int, Record]]) -> None:
    served = [
        (position, record.payload["stepId"], record.payload.get("conversation"))
        for position, record in positioned
        if record.event == "step/substituted"
    ]
    insert(session, "awaiting", served)
    completed = [record.payload["stepId"] for _, record in positioned if record.event != "step/substituted"]
    execute_in(session, "DELETE FROM awaiting WHERE step_id IN", completed)
