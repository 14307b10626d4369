"""Restoring each plan to its call, and folding the results of its steps into that call's result.

Where that is impossible, the steps go upstream as ordinary (plain) turns that are made valid for the provider.
"""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from guards import exact_json
from guards.exact_json import Json
from guards.history.call_ids import compute_plain_id
from guards.history.entries import (
    Call,
    Entry,
    Part,
    ProviderQuirk,
    RestoredTag,
    Result,
    Turn,
    edit_entry,
    merge_text_parts,
)
from guards.history.exchanges import Exchange, History
from guards.history.tools import PLAN_ARGUMENT
from guards.plans import plan_tag
from guards.plans.execution import PlanExecution, find_plan_executions
from guards.receipts.profile import Profile
from guards.view.transform import HistoryTransform, StateChange, ViewContext


class FoldState(msgspec.Struct, frozen=True):
    plain: tuple[str, str] | None = None
    """Call ids in the first and the last exchange whose steps are plain. They stay plain if their plans reappear."""
    quirks: tuple[ProviderQuirk, ...] = ()
    changed_calls: tuple[str, ...] | None = ()
    """The calls that ran with other arguments than the planned ones. Any other difference is the harness's later edit
    of its own history. None, in pins of version 0.1.0, stands for all calls."""

    def has_run_changed(self, call: Call) -> bool:
        return self.changed_calls is None or call.id in self.changed_calls


class FoldSteps(HistoryTransform[FoldState]):
    key = "fold/1"
    initial_state = FoldState()

    def advance_state(self, history: History, state: FoldState, context: ViewContext) -> StateChange[FoldState] | None:
        plain, quirks, changed_calls, invalidation = state.plain, set(state.quirks), state.changed_calls, None
        plain_range = _find_plain_range(history, state)
        if not (plain or context.plans or context.missing_plans or any(exchange.steps for exchange in history)):
            return None
        losses = {
            index: reason
            for index, exchange in enumerate(history)
            if index not in plain_range and (reason := _find_unfoldable_reason(exchange, context))
        }
        if losses:
            indexes = [index for index in (*losses, *plain_range) if any(history[index].calls)]
            plain = next(history[min(indexes)].calls).id, next(history[max(indexes)].calls).id
            quirks |= context.detect_quirks()
            invalidation = max(losses.values())
        if plain:
            quirks |= context.required_quirks
        if changed_calls is not None and context.plans:
            changed_calls += tuple(
                each for each in _find_changed_calls(history[-1], context) if each not in changed_calls
            )
        new_state = FoldState(plain, tuple(sorted(quirks)), changed_calls)
        return None if new_state == state else StateChange(new_state, invalidation)

    def rewrite_history(self, history: History, state: FoldState, context: ViewContext) -> History:
        plain_range = _find_plain_range(history, state)
        if not (context.plans or plain_range):
            return history
        rewritten, call_count = [], 0
        for index, exchange in enumerate(history):
            call_count += len(exchange.turn.calls)
            if index in plain_range:
                rewritten.append(_make_steps_plain(exchange, state.quirks, call_count))
                call_count += len(exchange.steps)
                continue
            for execution in find_plan_executions(exchange, context.plans):
                exchange = _restore_plan(exchange, execution, state, context.profile)
                exchange = _fold_results(exchange, execution, state, context.profile)
            rewritten.append(exchange)
        return rewritten

    def count_stable_exchanges(self, history: History, state: FoldState, context: ViewContext) -> int:
        # Plain ids are numbered from the start of the history.
        return 0 if _find_plain_range(history, state) else len(history)


# State


def _find_plain_range(history: History, state: FoldState) -> range:
    """Compaction removes the start of a history, so a missing first call means index 0."""
    if state.plain is None:
        return range(0)
    indexes = {call.id: index for index, exchange in enumerate(history) for call in exchange.calls}
    first_id, last_id = state.plain
    return range(indexes.get(first_id, 0), indexes.get(last_id, -1) + 1)


def _find_unfoldable_reason(exchange: Exchange, context: ViewContext) -> str | None:
    """Return why the exchange cannot be folded, or None if it can."""
    foldable_count = 0
    for execution in find_plan_executions(exchange, context.plans):
        results = [execution.result, *[served.result for served in execution.served]]
        if _needs_fold(execution) and not all(result.accepts_text for result in results if result):
            return "result-takes-no-text"
        foldable_count += len(execution.served) if execution.result else 0
    is_missing = context.missing_plans and any(call.id in context.missing_plans for call in exchange.turn.calls)
    return "plan-missing" if is_missing or foldable_count < len(exchange.steps) else None


def _find_changed_calls(newest: Exchange, context: ViewContext) -> Iterator[str]:
    """A step is served only after unchanged calls, so only each plan's newest call can have run changed."""
    for execution in find_plan_executions(newest, context.plans):
        is_unchanged = execution.served[-1].is_unchanged if execution.served else execution.is_call_unchanged
        if not is_unchanged(context.profile):
            yield execution.newest_call.id


def _needs_fold(execution: PlanExecution) -> bool:
    return bool(execution.plan.steps or execution.plan.rejection)


# Restoring plans


def _restore_plan(exchange: Exchange, execution: PlanExecution, state: FoldState, profile: Profile) -> Exchange:
    turn, plan, call = exchange.turn, execution.plan, execution.call
    edited_steps = _rebuild_edited_steps(execution, state, profile)
    if plan.channel == "text":
        text = plan.written
        if edited_steps:
            text = text.replace(plan_tag.get_content(text), exact_json.dumps_text(edited_steps), 1)
        return exchange.with_turn(edit_entry(turn, tag=RestoredTag(text, plan.tag_place)))
    if call.tool != plan.tool:
        return exchange
    written = plan.written
    is_call_edited = not state.has_run_changed(call) and not execution.is_call_unchanged(profile)
    if is_call_edited or edited_steps:
        original, current = exact_json.loads(written), call.arguments
        if not isinstance(current, dict):
            return exchange
        steps = {PLAN_ARGUMENT: edited_steps or original[PLAN_ARGUMENT]} if PLAN_ARGUMENT in original else {}
        written = exact_json.dumps_text((current if is_call_edited else original) | steps)
    calls = [replace(each, written=written) if each is call else each for each in turn.calls]
    return exchange.with_turn(edit_entry(turn, calls=calls))


def _rebuild_edited_steps(execution: PlanExecution, state: FoldState, profile: Profile) -> list[Json] | None:
    """Return the plan's steps with the harness's later edits of their arguments, or None if it made none."""
    edits = {
        served.step.number: served.call.arguments
        for served in execution.served
        if not state.has_run_changed(served.call) and not served.is_unchanged(profile)
    }
    if not edits:
        return None
    # Models imitate their history, so the steps keep the form that the prompt asks for.
    return [
        {"tool": step.tool, "args": edits.get(step.number, step.arguments)}
        | ({"if": guard} if (guard := step.guard.model_dump(exclude_defaults=True)) else {})
        | ({"after": step.after} if step.after != step.number - 1 or step.guard.return_code else {})
        for step in execution.plan.steps
    ]


# Folding results


def _fold_results(exchange: Exchange, execution: PlanExecution, state: FoldState, profile: Profile) -> Exchange:
    plan, call, result = execution.plan, execution.call, execution.result
    if result is None or not _needs_fold(execution):
        return exchange
    parts: list[Part] = list(result.parts)
    absorbed: list[Entry] = []
    if plan.channel == "argument" and state.has_run_changed(call) and not execution.is_call_unchanged(profile):
        parts.append(f"[this call ran as {_format_call(call)} #{plan.mark}]")
    for served in execution.served:
        for reminder in filter(profile.is_reminder, served.preceding_messages):
            parts += reminder.parts
            absorbed.append(reminder)
        absorbed.append(served.turn)
        if served.result:
            has_run_changed = state.has_run_changed(served.call) and not served.is_unchanged(profile)
            label = f"ran as {_format_call(served.call)}" if has_run_changed else served.step.tool
            error_flag = ", error" if served.result.is_error else ""
            parts += [f"[then {served.step.number}: {label}{error_flag} #{plan.mark}]", *served.result.parts]
            absorbed.append(served.result)
    if summary := _summarize_missing_steps(execution):
        parts.append(f"[then: {summary} #{plan.mark}]")
    folded = edit_entry(result, parts=merge_text_parts(parts), absorbed=tuple(absorbed))
    absorbed_ids = set(map(id, absorbed))
    following = [folded if entry is result else entry for entry in exchange.following if id(entry) not in absorbed_ids]
    return Exchange(exchange.turn, following)


def _summarize_missing_steps(execution: PlanExecution) -> str | None:
    if rejection := execution.plan.rejection:
        return f"rejected, no step ran: {rejection.detail}"
    answered = {served.step.number for served in execution.served if served.result}
    missing = [str(step.number) for step in execution.plan.steps if step.number not in answered]
    return f"no result for step {', '.join(missing)}" if missing else None


def _format_call(call: Call) -> str:
    return f"{call.tool} {exact_json.dumps_text(call.arguments)}"


# Plain steps


def _make_steps_plain(exchange: Exchange, quirks: tuple[ProviderQuirk, ...], call_count: int) -> Exchange:
    """`call_count` is the number of calls before the exchange's first step."""
    plain_ids = {
        call.id: f"functions.{call.tool}:{index}" if ProviderQuirk.NAMED_IDS in quirks else compute_plain_id(call.id)
        for index, call in enumerate((step.calls[0] for step in exchange.steps), call_count)
    }

    def rewrite_entry(entry: Entry) -> Entry:
        if isinstance(entry, Turn):
            return edit_entry(
                entry, calls=[replace(call, id=plain_ids[call.id]) for call in entry.calls], quirks=quirks
            )
        if isinstance(entry, Result) and entry.call_id in plain_ids:
            return edit_entry(entry, call_id=plain_ids[entry.call_id])
        return entry

    return Exchange(exchange.turn, [rewrite_entry(entry) for entry in exchange.following]) if plain_ids else exchange
