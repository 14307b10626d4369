"""Run one attempt at one task and compute its metrics."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from guards.cost.prices import BYTES_PER_TOKEN, Prices
from guards.cost.tokens import Usage
from guards.plans.revision import Revision
from guards.reasons import Mode
from ledger.events import CallCompleted
from proxy.attempts.attempt import (
    Attempt,
    AttemptResult,
    AttemptRunner,
    create_temporary_copy,
    generate_attempt_id,
    run_acceptance_commands,
)
from proxy.attempts.models import AgentSpec
from proxy.attempts.processes import ProcessResult
from proxy.attempts.trees import remove_tree, run_in_thread
from proxy.improve.rules.candidates import MAX_TEXT
from proxy.improve.rules.trials import AttemptMetrics
from proxy.improve.spec import ExperimentSpec
from proxy.improve.store.cycles import AgentRoute
from proxy.improve.tasks import Task
from proxy.runs.python_environments import relocate_environments
from proxy.runs.rules.spec import RunSpec
from proxy.state.prices import PriceBook, get_price_book
from proxy.state.settings import Settings

_PROVIDER_FAILURE_STATUSES = (401, 402, 403, 408, 429)


class InvalidAttemptError(Exception):
    """The attempt is not evidence about its arm. `name` is recorded as the trial's `error`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class ExperimentArm:
    name: str
    attempts: AttemptRunner
    settings: Settings
    spec: ExperimentSpec
    revision: Revision | None
    """None selects the active revision."""

    @property
    def price_book(self) -> PriceBook:
        return get_price_book(self.settings)


@dataclass(frozen=True)
class Measurement:
    metrics: AttemptMetrics
    route: AgentRoute | None
    output: str
    """The tail of the output of the agent and of the first failed acceptance command."""


def get_usage(call: CallCompleted, estimate: bool) -> Usage:
    """Return the reported usage, or an estimate from the request size. A call that the client cancels is billed."""
    if call["usage"] and not estimate:
        return call["usage"]
    is_billed = call["usage"] or _was_answered(call) or call["error"] == "client-left"
    size = call["requestBytes"] if estimate and is_billed else 0
    return Usage(input=size // BYTES_PER_TOKEN, cached=0, cacheWrite=0, output=0)


def compute_price(usage: Usage, prices: Prices) -> float:
    return prices.compute_price(usage["input"], usage["cached"], usage["cacheWrite"], usage["output"])


async def measure_attempt(
    arm: ExperimentArm, task: Task, has_tokens: Callable[[], bool], on_call: Callable[[CallCompleted], None]
) -> Measurement:
    """Raises InvalidAttemptError. An agent that fails or times out is a valid measurement."""
    await arm.price_book.load()
    temporary_directory = Path(tempfile.mkdtemp(prefix="foregone-probe-")).resolve()
    try:
        async with create_temporary_copy(task.project, temporary_directory / "work", arm.settings.state_dir) as copy:
            _remove_task_file(copy, task.project, arm.spec.tasks)
            spec = await run_in_thread(relocate_environments, copy, _build_run_spec(arm.spec, task))
            attempt = Attempt(generate_attempt_id(), spec, task.task, copy, arm.revision, has_tokens, on_call)
            outcome = await arm.attempts.run(attempt)
            _raise_if_invalid(outcome)
            failure = outcome.exit if outcome.exit.timed_out else await _find_failed_check(copy, task, spec)
    except OSError as error:
        raise InvalidAttemptError("attempt-not-run", f"cannot run an attempt: {error}") from None
    finally:
        await run_in_thread(remove_tree, temporary_directory)
    outputs = {"agent": outcome.exit.output} | ({"check": failure.output} if failure else {})
    output = "\n".join(f"[{name}] {text[-MAX_TEXT // 2 + 10 :]}" for name, text in outputs.items())
    return Measurement(_compute_metrics(outcome, failure is None, arm.price_book), _detect_route(outcome.calls), output)


def _build_run_spec(spec: ExperimentSpec, task: Task) -> RunSpec:
    """Skip validation: `spec` and `task` are validated, and a task has higher limits than a run."""
    agent_fields = spec.model_dump(include=set(AgentSpec.model_fields))
    return RunSpec.model_construct(project=str(task.project), task=task.task, accept=task.accept, **agent_fields)


def _remove_task_file(copy: Path, project: Path, task_file: Path) -> None:
    """The task file contains the test tasks and all checks, and the agent's output can reach the proposer."""
    if task_file.is_relative_to(project):
        (copy / task_file.relative_to(project)).unlink(missing_ok=True)


async def _find_failed_check(copy: Path, task: Task, spec: AgentSpec) -> ProcessResult | None:
    try:
        return next(
            (result for result in await run_acceptance_commands(copy, task.accept, spec, task.hidden) if not result.ok),
            None,
        )
    except OSError as error:
        # An agent that damages its copy must count as a failure, not as an invalid attempt.
        return ProcessResult(1, False, 0, f"the acceptance commands could not run: {error}")


def _raise_if_invalid(outcome: AttemptResult) -> None:
    if outcome.out_of_tokens:
        raise InvalidAttemptError("out-of-tokens", "the token budget is spent")
    if outcome.calls and not outcome.exit.timed_out:
        status, error = outcome.calls[-1]["status"] or 0, outcome.calls[-1]["error"]
        if status in _PROVIDER_FAILURE_STATUSES or status >= 500 or error in ("unreachable", "broken-reply"):
            hint = "; set FOREGONE_UPSTREAM_KEY to its key" if status in (401, 403) else ""
            raise InvalidAttemptError("provider-failed", f"the provider failed ({error or status}){hint}")


def _was_answered(call: CallCompleted) -> bool:
    return call["error"] is None and (call["status"] or 500) < 300


def _compute_metrics(outcome: AttemptResult, completion: bool, price_book: PriceBook) -> AttemptMetrics:
    answered = list(filter(_was_answered, outcome.calls))
    estimate = not all(call["usage"] for call in answered)
    usages = [get_usage(call, estimate) for call in outcome.calls]
    ratios = [price_book.find_ratios(call["model"], call["provider"]) for call in outcome.calls]
    return AttemptMetrics(
        completion=completion,
        tool_failures=sum(call["failedTool"] is not None for call in answered),
        step_count=len(answered),
        token_cost=sum(usage["input"] + usage["output"] for usage in usages),
        token_cost_source="estimated" if estimate else "measured",
        duration_ms=round(outcome.exit.duration_ms),
        cached_tokens=sum(usage["cached"] for usage in usages),
        price=round(sum(map(compute_price, usages, ratios, strict=True)), 2),
        usd=None if estimate else _compute_usd(outcome.calls, price_book),
    )


def _compute_usd(calls: Sequence[CallCompleted], price_book: PriceBook) -> float | None:
    """Return None if any call with usage is unpriced."""
    total = 0.0
    for call in calls:
        if usage := call["usage"]:
            if (prices := price_book.find_prices(call["model"], call["provider"], input_tokens=usage["input"])) is None:
                return None
            total += prices.compute_cost(usage).total
    return round(total, 6)


def _detect_route(calls: Sequence[CallCompleted]) -> AgentRoute | None:
    """Return the most frequent route, because an agent may also call an auxiliary model."""
    planning_calls = (call for call in calls if call["mode"] == Mode.PLANNING and _was_answered(call))
    return find_dominant_route(
        AgentRoute(call["harness"] or "", call["model"], call["dialect"], call["revision"]) for call in planning_calls
    )


def find_dominant_route(routes: Iterable[AgentRoute | None]) -> AgentRoute | None:
    counts = Counter(filter(None, routes))
    return max(counts, key=counts.__getitem__, default=None)
