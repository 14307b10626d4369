"""A simulated model that knows the later turns of its conversation, and plans each plannable one that the rules allow.

It changes no command and no result. It applies the guards only to avoid paying for a step that would be deferred;
`decide_next_step` still decides on every step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from guards import exact_json
from guards.exact_json import Json
from guards.history.call_ids import generate_step_id
from guards.history.entries import Entry, Turn
from guards.history.exchanges import Exchange
from guards.history.tools import PLAN_ARGUMENT, Tool
from guards.plans import plan_tag
from guards.plans.decision import DecisionContext, Substitute, decide_next_step
from guards.plans.execution import find_plan_executions
from guards.plans.guard import Verdict
from guards.plans.parsing import read_steps
from guards.plans.plan import Plan, Rejection, Step
from guards.plans.prompt import PlanPrompt
from guards.reasons import Deferral
from guards.receipts.profile import Profile
from proxy.savings.recording import Action, RecordedTurn

_MARK = "00000000"


@dataclass(frozen=True, slots=True)
class PlanOutcome:
    stop_reason: str | None
    """Why the next plannable turn was not served."""
    plans: Mapping[str, Plan] | None = None
    exchange: Exchange | None = None
    """The turn, its steps and all results, as the harness holds them. Set together with `plans`."""
    served_turn_count: int = 0


@dataclass(frozen=True, slots=True)
class HindsightPlanner:
    profile: Profile
    tools: Mapping[str, Tool]
    plan_prompt: PlanPrompt

    def run_plan(self, turn: RecordedTurn, later_turns: Sequence[RecordedTurn]) -> PlanOutcome:
        """`turn` has a call, and `later_turns` are the plannable turns that directly follow it."""
        root = turn.actions[-1]
        uses_argument = self._accepts_plan_argument(root)
        if not uses_argument and not (self.plan_prompt.asks_for_tag and len(turn.actions) == 1):
            return PlanOutcome("no-carrier")
        source, steps, stop_reason = self._predict_steps(root, later_turns)
        if not steps:
            return PlanOutcome(stop_reason)
        text, call = exact_json.dumps_text(source), root.call
        as_argument = f'{str(call.written).rstrip()[:-1]},"{PLAN_ARGUMENT}":{text}}}'
        plan = Plan(
            tool=call.tool,
            arguments=call.arguments,
            channel="argument" if uses_argument else "text",
            written=as_argument if uses_argument else f"\n{plan_tag.OPEN}{text}{plan_tag.CLOSE}",
            steps=steps,
            rejection=None,
            step_ids=tuple(generate_step_id() for _ in steps),
            mark=_MARK,
            credential="",
            model=turn.model,
            made_at=turn.ended_at or turn.started_at or 0,
            context_tokens=0,
            turn_calls=tuple(action.call.id for action in turn.actions),
        )
        return self._serve_steps(turn, later_turns, plan, stop_reason)

    def _serve_steps(
        self, turn: RecordedTurn, later_turns: Sequence[RecordedTurn], plan: Plan, stop_reason: str | None
    ) -> PlanOutcome:
        """A turn needs no provider call only if each of its calls is served."""
        plans, step_ids = {turn.actions[-1].call.id: plan}, iter(plan.step_ids)
        exchange = Exchange(Turn(turn.text, [action.call for action in turn.actions]), turn.results)
        for served_count, later in enumerate(later_turns):
            now = later.started_at or plan.made_at
            context = DecisionContext(
                self.profile, self.tools, lambda tool: True, "", later.model, now, is_reviewed=later.is_reviewed
            )
            following: list[Entry] = [*exchange.following, *later.preceding_messages]
            for action in later.actions:
                extended = Exchange(exchange.turn, following)
                decision = decide_next_step(extended, find_plan_executions(extended, plans), context)
                if not isinstance(decision, Substitute):
                    return PlanOutcome(decision[0].reason if decision else stop_reason, plans, exchange, served_count)
                step_id = next(step_ids)
                following.append(Turn("", [replace(action.call, id=step_id)]))
                following += [] if action.output is None else [replace(action.result, call_id=step_id)]
            exchange = Exchange(exchange.turn, following)
        return PlanOutcome(stop_reason, plans, exchange, len(later_turns))

    def _accepts_plan_argument(self, action: Action) -> bool:
        arguments, tool = action.call.arguments, self.tools.get(action.call.tool)
        return isinstance(arguments, dict) and bool(arguments and tool and self.plan_prompt.is_extended(tool))

    def _predict_steps(
        self, root: Action, later_turns: Sequence[RecordedTurn]
    ) -> tuple[list[Json], tuple[Step, ...], str | None]:
        """Return the steps as written and as parsed, and why the next turn is not among them."""
        source: list[Json] = []
        steps: tuple[Step, ...] = ()
        previous = root
        for turn in later_turns:
            predecessors = [previous, *turn.actions[:-1]]
            pairs = enumerate(zip(predecessors, turn.actions, strict=True), len(source))
            extended = source + [_build_step(*pair, after) for after, pair in pairs]
            parsed = read_steps(extended, root.call, self.tools, self.plan_prompt.max_steps)
            if isinstance(parsed, Rejection):
                return source, steps, parsed.reason
            if stop_reason := self._check_guards(parsed[len(source) :], predecessors):
                return source, steps, stop_reason
            source, steps, previous = extended, parsed, turn.actions[-1]
        return source, steps, None

    def _check_guards(self, steps: Sequence[Step], predecessors: list[Action]) -> str | None:
        for step, previous in zip(steps, predecessors, strict=True):
            receipt = self.profile.read(previous.call, previous.result, self.tools.get(previous.call.tool))
            if (verdict := step.guard.check(receipt)) is not Verdict.PASS:
                return receipt.doubt or (Deferral.GUARD_FAILED if verdict is Verdict.FAIL else Deferral.GUARD_UNKNOWN)
        return None


def _build_step(previous: Action, action: Action, after: int) -> Json:
    step = {"tool": action.call.tool, "args": action.call.arguments}
    return step | {"after": after, "if": {"return_code": previous.exit_code}} if previous.exit_code else step
