"""The operator's commands, and the state changes that they cause."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from proxy.runs.rules.gate import Reason
from proxy.runs.rules.progress import PAUSED_BY_COMMAND, interrupt_effect
from proxy.runs.rules.run import ATTEMPT_STATES, TRANSITIONS, CommandRejectedError, Run, RunChain, RunState
from proxy.runs.rules.spec import AttemptLimit, BudgetLimits, RunSpec, TokenLimit

_RESUME_TRANSITIONS = {
    RunState.SUBMITTED: "resume-review",
    RunState.REVIEWING: "resume-review",
    RunState.INTEGRATING: "resume-integration",
}
_ACTION_BY_KEY = {"mode": "pause", "spec": "revise", "attempts": "budget", "tokens": "budget"}


class RunCommand(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    id: str = Field(min_length=1, max_length=200)
    action: Literal["pause", "resume", "cancel", "revise", "budget", "resolve", "integrate"]
    expect_revision: StrictInt | None = None
    chain: StrictBool = False
    """Apply the action to every run of the chain whose state allows it."""
    mode: Literal["drain", "interrupt"] | None = None
    spec: RunSpec | None = None
    attempts: AttemptLimit | None = None
    tokens: TokenLimit | None = None

    @model_validator(mode="after")
    def _validate_action_keys(self) -> Self:
        for key, action in _ACTION_BY_KEY.items():
            if getattr(self, key) is not None and self.action != action:
                raise ValueError(f"{key} is valid only with action {action}, not {self.action}")
        if self.action == "revise" and self.spec is None:
            raise ValueError("action revise requires spec")
        if self.action == "budget" and self.attempts is None and self.tokens is None:
            raise ValueError("action budget requires attempts or tokens")
        return self


def apply_command(chain: RunChain, run: Run, command: RunCommand) -> None:
    """If this raises CommandRejectedError, `chain` may be partly modified and must not be saved."""
    if command.expect_revision not in (None, run.revision):
        raise CommandRejectedError(f"the run is at revision {run.revision}, not {command.expect_revision}")
    if command.action == "budget":
        _raise_budget(chain, run, command)
        return
    eligible = [member for member in chain.runs if member.state in TRANSITIONS[command.action]] if command.chain else []
    for target in eligible or [run]:
        _apply_to_run(chain, target, command)


def _apply_to_run(chain: RunChain, run: Run, command: RunCommand) -> None:
    match command.action:
        case "pause" if command.mode != "interrupt" and run.state in (*ATTEMPT_STATES, RunState.FREEZING):
            run.draining = True
            chain.add_event(run, "draining")
        case "pause":
            interrupt_effect(chain, run, "pause", PAUSED_BY_COMMAND)
        case "cancel":
            interrupt_effect(chain, run, "cancel", Reason("cancelled", "the operator cancelled the run"))
        case "resume" if run.state is RunState.PAUSED and run.stopped_in in _RESUME_TRANSITIONS:
            chain.apply_transition(run, _RESUME_TRANSITIONS[run.stopped_in])
        case "resolve":
            chain.apply_transition(run, "resolve", [Reason("resolved", "the operator discarded the blocked attempt")])
        case "revise":
            assert command.spec
            _revise_spec(chain, run, command.spec)
        case _:
            chain.apply_transition(run, command.action)


def _revise_spec(chain: RunChain, run: Run, spec: RunSpec) -> None:
    """Keep the attempts and their artifacts, and reset all state derived from them."""
    for key in ("upstream", "project"):
        if getattr(spec, key) != getattr(run.spec, key):
            raise CommandRejectedError(f"revise cannot change {key}; start a new run")
    current_limits = BudgetLimits(attempts=chain.budget.attempts, tokens=chain.budget.tokens)
    if "budget" in spec.model_fields_set and spec.budget not in (run.spec.budget, current_limits):
        raise CommandRejectedError("revise cannot change budget; raise it with the budget command")
    interrupt_effect(chain, run, "revise", Reason("revised", "the operator replaced the spec"))
    run.spec, run.edition, run.repairs, run.feedback = spec, run.edition + 1, 0, []
    run.baseline = run.agent_exit = run.candidate = run.review = run.stopped_in = None


def _raise_budget(chain: RunChain, run: Run, command: RunCommand) -> None:
    budget = chain.budget
    for key in ("attempts", "tokens"):
        if (requested := getattr(command, key)) is not None:
            if (limit := getattr(budget, key)) is None or requested < limit:
                raise CommandRejectedError(
                    f"cannot lower budget.{key} from {limit or 'unlimited'} to {requested}; it can only be raised"
                )
            setattr(budget, key, requested)
    chain.add_event(run, "budget-raised", budget=budget.model_dump())
