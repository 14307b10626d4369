"""The part of an exchange that each plan has produced."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from guards import exact_json
from guards.history.entries import Arguments, Call, Message, Result, Turn
from guards.history.exchanges import Exchange
from guards.plans.plan import Plan, Step
from guards.receipts.profile import Profile


@dataclass(slots=True)
class ServedStep:
    step: Step
    turn: Turn
    result: Result | None
    preceding_messages: list[Message]

    @property
    def call(self) -> Call:
        return self.turn.calls[0]

    def is_unchanged(self, profile: Profile) -> bool:
        return _is_call_unchanged(profile, self.call, self.step.tool, self.step.arguments)


@dataclass(slots=True)
class PlanExecution:
    """A plan's call, and those of its steps that the history holds."""

    plan: Plan
    call: Call
    result: Result | None
    served: list[ServedStep] = field(default_factory=list)

    @property
    def next_steps(self) -> list[Step]:
        return self.plan.get_successors(self.served[-1].step.number if self.served else 0)

    @property
    def newest_call(self) -> Call:
        return self.served[-1].call if self.served else self.call

    def is_call_unchanged(self, profile: Profile) -> bool:
        return _is_call_unchanged(profile, self.call, self.plan.tool, self.plan.arguments)


def find_plan_executions(exchange: Exchange, plans: Mapping[str, Plan]) -> list[PlanExecution]:
    """Return them in call order. `plans` is keyed by call id."""
    planning_calls = [call for call in exchange.turn.calls if call.id in plans]
    if not planning_calls:
        return []
    results = exchange.results
    executions = [PlanExecution(plans[call.id], call, results.get(call.id)) for call in planning_calls]
    owners = {each.plan.get_step_id(step): (each, step) for each in executions for step in each.plan.steps}
    messages: list[Message] = []
    for entry in exchange.following:
        if isinstance(entry, Message):
            messages.append(entry)
        elif isinstance(entry, Turn):
            if owner := owners.get(step_id := entry.calls[0].id):
                execution, step = owner
                execution.served.append(ServedStep(step, entry, results.get(step_id), messages))
            messages = []
    return executions


def _is_call_unchanged(profile: Profile, call: Call, tool: str, arguments: Arguments) -> bool:
    """Whether `call` is what the harness was sent, up to the rewrites that `profile` lists."""
    if call.tool != tool:
        return False
    is_verbatim = not call.freeform and call.written == exact_json.dumps_text(arguments)
    return is_verbatim or profile.has_same_arguments(tool, arguments, call.arguments)
