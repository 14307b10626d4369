"""`foregone estimate`: the bill of recorded conversations, and what each setting would change."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from guards.cost.prices import Prices
from guards.exact_json import Json
from guards.history import call_ids
from guards.reasons import Deferral, Mode
from proxy.profiles import load_configured_profiles
from proxy.savings.bill import COUNTS, PARTS, Bill, Meter, PriceLookup
from proxy.savings.logs import read_log
from proxy.savings.marks import mark_plannable_turns
from proxy.savings.recording import Recording
from proxy.savings.replay import Replay, estimate_usage, list_direct_calls, normalize_recording
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings
from proxy.system.errors import UsageError

CAVEAT = (
    "This is a replay at list prices. Task success is not measured, with or without trimming. "
    "Plans are a ceiling: they were made with hindsight, and a real model predicts less."
)

_REASON_DESCRIPTIONS = {reason.value: reason.description for reason in (*Mode, *Deferral)} | {
    "no-plans": "Plans were excluded with --no-plans.",
    "new-task": "The call follows a user message, not a tool result.",
    "answer": "The reply has no tool call.",
    "not-foreseeable": "The turn is not marked as plannable: it may depend on the previous result.",
    "no-carrier": "The previous call cannot include a plan.",
    "masked-status": "The previous command masks its exit status, as with | or ;.",
    "hidden-status": "The harness does not report a failure of the previous command.",
    "no-status": "The harness reports no status for the previous call.",
    "unknown-form": "The profile cannot parse the previous result.",
    "invalid-call": "The previous call does not match its tool's schema.",
    "too-many-steps": "The plan reached its step limit.",
    "too-large": "The plan reached its size limit.",
    "repeats-predecessor": "The call repeats the previous call, which a plan must not do.",
    "bad-arguments": "The call does not match its tool's schema.",
}

_ARMS = ("direct", "default", "idle", "trim_only", "foregone", "trimmed")
_MAX_QUOTED_ERRORS = 10

ProgressCallback = Callable[[int], None]
"""Receives the number of completed files."""


@dataclass(slots=True)
class _Totals:
    conversations: int = 0
    marked_by_rule: int = 0
    estimated_calls: int = 0
    duplicate_calls: int = 0
    profiles: Counter[str] = field(default_factory=Counter)
    unpriced_models: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    bills: dict[str, Bill] = field(default_factory=lambda: {arm: Bill() for arm in _ARMS})

    def add_totals(self, other: _Totals) -> None:
        for name in (each.name for each in fields(self) if each.name != "bills"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for arm in _ARMS:
            self.bills[arm] += other.bills[arm]


class _Estimator:
    def __init__(self, settings: Settings, uses_plans: bool) -> None:
        self._settings, self._uses_plans = settings, uses_plans
        self._profiles = load_configured_profiles(settings)
        ratios = {
            "cached": settings.price_cached,
            "cache_write": settings.price_cache_write,
            "output": settings.price_output,
        }
        self.fallback_ratios = Prices(**{name: ratio for name, ratio in ratios.items() if ratio is not None})
        self._price_lookup = PriceLookup(get_price_book(settings), self.fallback_ratios)
        self._billed_replies: set[tuple[str, int]] = set()
        self._subscription_sessions: set[str] = set()

    def estimate_recording(self, recording: Recording) -> _Totals:
        has_reported_usage = any(turn.usage["input"] for turn in recording.turns)
        if has_reported_usage:
            self._mark_duplicates(recording)
        normalize_recording(recording)
        if not has_reported_usage:
            estimate_usage(recording)
        profile, settings = self._profiles.get(recording.harness or ""), self._settings
        replay = Replay(recording, profile, settings, self._price_lookup.get_decision_ratios(recording.turns[0].model))
        is_planning = self._uses_plans and replay.mode is Mode.PLANNING
        if profile and is_planning and not recording.has_marks:
            mark_plannable_turns(recording, profile)
        meter = Meter(
            recording, self._price_lookup, settings.cache_ttl, self._is_subscription(recording), has_reported_usage
        )
        calls = replay.list_calls(uses_plans=False)
        bills = {
            "direct": meter.compute_bill(list_direct_calls(recording), None),
            "default": meter.compute_bill(calls, "tools"),
            "idle": meter.compute_bill(calls, "idle"),
            "trim_only": meter.compute_bill(replay.trim_calls(calls), settings.cache_renewal),
        }
        calls = replay.list_calls(uses_plans=True) if is_planning else calls
        bills["foregone"], bills["trimmed"] = meter.compute_bill(calls, settings.cache_renewal), bills["trim_only"]
        if any(call.plan_tokens for call in calls):
            bills["trimmed"] = meter.compute_bill(replay.trim_calls(calls), settings.cache_renewal)
        models = {turn.model: turn for turn in recording.turns if turn.usage["input"]}
        return _Totals(
            conversations=1,
            marked_by_rule=int(not recording.has_marks),
            estimated_calls=0 if has_reported_usage else len(recording.turns),
            duplicate_calls=sum(turn.is_duplicate for turn in recording.turns),
            profiles=Counter([recording.harness or "unrecognised"]),
            unpriced_models=Counter(
                name for name, turn in models.items() if not self._price_lookup.find_prices(turn, 0)
            ),
            reasons=Counter(c.reason for c in calls if c.turns[0].usage["input"] and not c.turns[0].is_duplicate),
            bills=bills,
        )

    def _mark_duplicates(self, recording: Recording) -> None:
        """A forked or resumed session copies calls into its own log. Only a random id identifies such a copy."""
        for turn in recording.turns:
            reply_id = turn.reply_id or (turn.actions[0].call.id if turn.actions else "")
            if turn.started_at and not call_ids.can_repeat(reply_id):
                key = reply_id, turn.usage["input"]
                turn.is_duplicate = key in self._billed_replies
                self._billed_replies.add(key)

    def _is_subscription(self, recording: Recording) -> bool:
        """Claude Code uses the 1-hour cache under a subscription, but not for that session's subagents."""
        if recording.session_id and any(turn.usage.get("cacheWriteLong") for turn in recording.turns):
            self._subscription_sessions.add(recording.session_id)
        return recording.session_id in self._subscription_sessions


def estimate_savings(
    paths: Mapping[Path, bool], settings: Settings, on_progress: ProgressCallback, uses_plans: bool = True
) -> Json:
    """`paths` is the result of `find_log_files`."""
    estimator, total = _Estimator(settings, uses_plans), _Totals()
    files, errors, empty_files = [], list[str](), []
    for count, (path, is_named) in enumerate(paths.items(), 1):
        log, totals = read_log(path, settings.harness, is_named), _Totals()
        errors += log.errors
        for recording in log.recordings:
            totals.add_totals(estimator.estimate_recording(recording))
        if log.recordings:
            files.append(_build_section(path.name, totals))
            total.add_totals(totals)
        elif is_named and not log.errors:
            empty_files.append(str(path))
        on_progress(count)
    if not files:
        causes = errors[:_MAX_QUOTED_ERRORS] or [f"no model reply was found in {', '.join(map(str, paths))}"]
        raise UsageError("; ".join(causes))
    return {
        "caveat": CAVEAT,
        "prices": asdict(estimator.fallback_ratios),
        "cache_ttl": settings.cache_ttl,
        "cache_renewal": settings.cache_renewal,
        "plans": uses_plans,
        "total": _build_section("All files", total),
        "files": files,
        "empty_files": empty_files,
        "skipped": errors,
    }


def _build_section(name: str, totals: _Totals) -> Json:
    direct = _summarize_bill(totals.bills["direct"])
    return {
        "name": name,
        "conversations": totals.conversations,
        "marked_by_rule": totals.marked_by_rule,
        "estimated_calls": totals.estimated_calls,
        "duplicate_calls": totals.duplicate_calls,
        "profiles": sorted(totals.profiles),
        "unpriced_models": sorted(totals.unpriced_models),
        "direct": direct,
        **{arm: _compare_with_direct(direct, _summarize_bill(totals.bills[arm])) for arm in _ARMS[1:]},
        "remaining_calls": _describe_reasons(totals.reasons),
    }


def _summarize_bill(bill: Bill) -> Json:
    """`usd` covers the priced calls, and is None if there are only unpriced ones."""
    counts = {name: round(getattr(bill, name)) for name in COUNTS}
    usd = None if 0 < bill.calls == bill.unpriced_calls else round(sum(bill.parts.values()), 6)
    return counts | {"usd": usd, "parts": None if usd is None else {part: round(bill.parts[part], 6) for part in PARTS}}


def _compare_with_direct(direct: Json, summary: Json) -> Json:
    names = ("calls", "input_tokens", "price", "cautious_price", "usd")
    percent_less = {name: round(100 - 100 * summary[name] / direct[name], 1) if direct[name] else 0.0 for name in names}
    return {**summary, "percent_less": percent_less | ({"usd": None} if direct["usd"] is None else {})}


def _describe_reasons(reasons: Counter[str]) -> list[Json]:
    return [
        {"name": str(name), "count": count, "words": _REASON_DESCRIPTIONS.get(name, "")}
        for name, count in reasons.most_common()
    ]
