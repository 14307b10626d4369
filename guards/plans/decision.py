"""Whether Foregone answers a request with a step.

A step is chosen exactly when:

1. the request does not ask the provider to review tool calls, since Foregone has no verdict for a step;
2. the history ends with the plan's turn, the steps served so far and their results, all unchanged;
3. nothing else follows that turn but reminders that the profile lists;
4. no other call of the turn blocks its siblings, and every earlier plan of the turn has completed;
5. exactly one next step passes its guard, and none is unknown;
6. the step is valid for this request's tools and tool choice;
7. the credential and the model are the plan's, and the plan is under an hour old.

The store enforces that a step is served once, and only after its record is durable.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from guards.history.entries import Call, Message, Result
from guards.history.exchanges import Exchange
from guards.history.tools import Tool
from guards.plans.execution import PlanExecution
from guards.plans.guard import Verdict
from guards.plans.plan import Plan, Step
from guards.reasons import Deferral
from guards.receipts.profile import Profile
from guards.receipts.receipt import Receipt
from guards.receipts.signed import SigningKey

MAX_PLAN_AGE_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Observation:
    call: Call
    result: Result
    receipt: Receipt


@dataclass(frozen=True, slots=True)
class DecisionContext:
    """The inputs of a decision other than the request's history."""

    profile: Profile
    tools: Mapping[str, Tool]
    allows_tool: Callable[[Tool], bool]
    credential: str
    model: str
    now: float
    signing_key: SigningKey | None = None
    is_reviewed: bool = False

    def observe_result(self, call: Call, result: Result) -> Observation:
        return Observation(call, result, self.profile.read(call, result, self.tools.get(call.tool), self.signing_key))


@dataclass(frozen=True, slots=True)
class Substitute:
    execution: PlanExecution
    step: Step
    predecessor: Observation
    siblings: list[Observation]


@dataclass(frozen=True, slots=True)
class Defer:
    execution: PlanExecution
    step: Step
    reason: Deferral
    verdict: Verdict | None = None
    predecessor: Observation | None = None


def decide_next_step(
    exchange: Exchange, executions: list[PlanExecution], context: DecisionContext
) -> Substitute | list[Defer]:
    """Return the step to serve, or a reason for each unfinished plan. `exchange` is the history's last."""
    unfinished = [index for index, execution in enumerate(executions) if execution.next_steps]
    if not unfinished:
        return []
    decision = _decide_plan(exchange, executions[: unfinished[0] + 1], context)
    if isinstance(decision, Substitute):
        return decision
    later = [executions[index] for index in unfinished[1:]]
    return [decision, *(Defer(each, each.next_steps[0], Deferral.EARLIER_PLAN_STOPPED) for each in later)]


def _decide_plan(exchange: Exchange, executions: list[PlanExecution], context: DecisionContext) -> Substitute | Defer:
    """Decide on the last of `executions`. The others have no step left."""
    *earlier, execution = executions
    first_step, results = execution.next_steps[0], exchange.results
    if context.is_reviewed:
        return Defer(execution, first_step, Deferral.REVIEW_REQUIRED)
    if not _is_history_unchanged(exchange, executions, context.profile):
        return Defer(execution, first_step, Deferral.HISTORY_CHANGED)
    if _is_interrupted(exchange, context.profile):
        return Defer(execution, first_step, Deferral.INTERRUPTED)

    def observe_call(call: Call) -> Observation:
        return context.observe_result(call, results[call.id])

    siblings = [observe_call(call) for call in exchange.turn.calls if call is not execution.call]
    if any(sibling.receipt.blocks_siblings for sibling in siblings):
        return Defer(execution, first_step, Deferral.SIBLING_BLOCKED)
    last_steps = [observe_call(each.newest_call) for each in earlier if each.served]
    if any(each.plan.rejection for each in earlier) or any(step.receipt.blocks_siblings for step in last_steps):
        return Defer(execution, first_step, Deferral.EARLIER_PLAN_STOPPED)

    predecessor = observe_call(execution.newest_call)
    step, verdict, reason = _choose_step(execution.next_steps, predecessor.receipt)
    if reason := reason or _validate_step(execution.plan, step, context):
        return Defer(execution, step, reason, verdict, predecessor)
    return Substitute(execution, step, predecessor, siblings + last_steps)


def _is_history_unchanged(exchange: Exchange, executions: list[PlanExecution], profile: Profile) -> bool:
    call_ids = sorted(call.id for call in exchange.turn.calls)
    step_ids = [served.call.id for execution in executions for served in execution.served]
    result_ids = [entry.call_id for entry in exchange.following if isinstance(entry, Result)]
    return (
        call_ids == sorted(executions[-1].plan.turn_calls)
        and step_ids == [turn.calls[0].id for turn in exchange.steps]
        and sorted(result_ids[: len(call_ids)]) == call_ids
        and result_ids[len(call_ids) :] == step_ids
        and all(_matches_plan(execution, profile) for execution in executions)
    )


def _matches_plan(execution: PlanExecution, profile: Profile) -> bool:
    steps = [served.step for served in execution.served]
    return (
        execution.is_call_unchanged(profile)
        and all(served.is_unchanged(profile) for served in execution.served)
        and [step.after for step in steps] == [0, *(step.number for step in steps)][:-1]
    )


def _is_interrupted(exchange: Exchange, profile: Profile) -> bool:
    messages = (entry for entry in exchange.following if isinstance(entry, Message))
    return not all(map(profile.is_reminder, messages)) or any(map(profile.is_interrupted, exchange.results.values()))


def _choose_step(candidates: list[Step], receipt: Receipt) -> tuple[Step, Verdict, Deferral | None]:
    verdicts = [step.guard.check(receipt) for step in candidates]
    if Verdict.UNKNOWN in verdicts:
        return candidates[verdicts.index(Verdict.UNKNOWN)], Verdict.UNKNOWN, Deferral.GUARD_UNKNOWN
    if Verdict.PASS not in verdicts:
        return candidates[0], Verdict.FAIL, Deferral.GUARD_FAILED
    is_unique = verdicts.count(Verdict.PASS) == 1
    return candidates[verdicts.index(Verdict.PASS)], Verdict.PASS, None if is_unique else Deferral.SEVERAL_PASS


def _validate_step(plan: Plan, step: Step, context: DecisionContext) -> Deferral | None:
    tool = context.tools.get(step.tool)
    if tool is None or not context.allows_tool(tool) or tool.validate_arguments(step.arguments):
        return Deferral.STEP_INVALID
    if (context.credential, context.model) != (plan.credential, plan.model):
        return Deferral.CALLER_CHANGED
    # abs: a clock that was set back must not extend a plan's lifetime.
    if abs(context.now - plan.made_at) >= MAX_PLAN_AGE_SECONDS:
        return Deferral.EXPIRED
    return None
