"""Run paired attempts in parallel under a budget. Finished attempts are stored and never repeated."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from guards import exact_json
from guards.cost.prices import Prices
from guards.cost.tokens import Usage
from ledger.changes import Content, Event, RetentionUpdate
from ledger.events import CallCompleted
from ledger.records import Record
from ledger.storage import tables
from ledger.storage.store import Session, StoreUnavailable
from ledger.storage.transaction import Transaction
from ledger.writer.ledger import Ledger
from proxy.improve.measuring import ExperimentArm, InvalidAttemptError, compute_price, get_usage, measure_attempt
from proxy.improve.rules.trials import AttemptMetrics, TaskPart, Trial, compute_means
from proxy.improve.spec import ExperimentSpec
from proxy.improve.store import cycles
from proxy.improve.store.cycles import Cycle, FinishedAttempt
from proxy.improve.tasks import Task
from proxy.state.prices import PriceBook
from proxy.state.settings import Settings
from proxy.system.errors import CommandError, UsageError

ProgressCallback = Callable[[str], None]

STORE_TIMEOUT_SECONDS = 60
"""Long, because no agent is blocked on these writes and a failed write loses a billed attempt."""

TRAINING = "training"
NOTHING_PLANNED = (
    "no request of the agent was in planning mode, so no setting or revision affects it. The agent must offer a shell,"
    " edit or write tool of its profile (`harness` in the spec); `foregone status` shows the passthrough reason"
)
_MAX_CONSECUTIVE_INVALID = 5
_HASHED_SETTINGS = {"upstream", "harness", "project_label", "enabled", "channel", "max_steps", "trim"}
_HASHED_UNSET_RATIOS = {"price_cached": 0.1, "price_cache_write": 1, "price_output": 5}
"""Stored digests contain these values for settings that are not set."""
_UNHASHED_SPEC_KEYS = {"tasks", "budget", "parallel", "observe_only", "cooldown_hours", "reflect"}


def compute_setup_digest(
    ledger: Ledger, settings: Settings, spec: ExperimentSpec, tasks: Sequence[Task], supplied: str | None = None
) -> str:
    """Hash every input that must be unchanged for finished attempts to be reused."""
    prices = settings.model_dump(include={"prices", *_HASHED_UNSET_RATIOS}, exclude_defaults=True)
    hashed_settings = settings.model_dump(include=_HASHED_SETTINGS) | _HASHED_UNSET_RATIOS | prices
    task_rows = sorted(task.model_dump_json() for task in tasks)
    inputs = [hashed_settings, spec.model_dump(mode="json", exclude=_UNHASHED_SPEC_KEYS), task_rows, supplied]
    # The digest is stored, so the serialization must remain that of `json.dumps`.
    return ledger.keys.compute_digest("cycle", json.dumps(inputs, sort_keys=True).encode())


@contextmanager
def hold_lock(settings: Settings, name: str) -> Iterator[None]:
    try:
        lock = FileLock(settings.state_dir / f"{name}.lock", thread_local=False).acquire(blocking=False)
    except Timeout:
        raise CommandError(f"another `{name.partition('-')[0]}` is running in {settings.state_dir}") from None
    with lock:
        yield


class Prober:
    def __init__(
        self,
        ledger: Ledger,
        spec: ExperimentSpec,
        cycle: Cycle,
        finished: dict[str, FinishedAttempt],
        report_progress: ProgressCallback,
    ) -> None:
        self.ledger = ledger
        self.cycle = cycle
        self.finished = finished
        self.report_progress = report_progress
        self._spec = spec
        self._consecutive_invalid = 0

    def check_attempts(self, attempt_count: int) -> None:
        required = self.cycle.spent.attempts + attempt_count - len(self.finished)
        if (allowed := self._spec.budget.attempts) and allowed < required:
            raise UsageError(f"up to {required:,} attempts are required, but budget.attempts={allowed}; increase it")

    def has_tokens(self) -> bool:
        return self._spec.budget.tokens is None or self.cycle.spent.tokens < self._spec.budget.tokens

    def add_usage(self, usage: Usage, prices: Prices) -> None:
        self.cycle.spent.tokens += usage["input"] + usage["output"]
        self.cycle.spent.price = round(self.cycle.spent.price + compute_price(usage, prices), 2)

    async def transact[T](self, operation: Callable[[Transaction], T]) -> T:
        return await self.ledger.transact(operation, STORE_TIMEOUT_SECONDS)

    async def read[T](self, operation: Callable[[Session], T]) -> T:
        return await self.ledger.read(operation, STORE_TIMEOUT_SECONDS)

    async def load_content(self, digest: str | None) -> Any:
        """Return the value that `create_content` stored under `digest`, or None if it is missing."""
        contents = await self.read(
            lambda session: tables.load_contents(session, self.ledger.keys, filter(None, [digest]))
        )
        return exact_json.loads(contents.get(digest or "", "null"))

    async def save_cycle(self) -> None:
        await self.transact(partial(cycles.save_cycle, cycle=self.cycle))

    async def abandon_cycle(self) -> None:
        """Close the cycle, so that the next run starts a new one with the corrected configuration."""
        self.cycle.state = "closed"
        await self.save_cycle()

    def create_content(self, value: Any) -> Content:
        # Records contain the digest of these bytes, so the serialization must remain that of `json.dumps`.
        return Content.create(self.ledger.keys, json.dumps(value).encode(), self.cycle.id)

    async def run_attempt(
        self, arm: ExperimentArm, task: Task, is_frozen: bool = False
    ) -> FinishedAttempt | InvalidAttemptError:
        name = f"{arm.name}/{task.compute_digest(self.ledger.keys)}"
        if name not in self.finished and is_frozen:
            return InvalidAttemptError("not-finished", "the attempt was invalid before the cycle resumed")
        if name not in self.finished:
            try:
                self.finished[name] = await self._launch_attempt(name, arm, task)
                self._consecutive_invalid = 0
            except InvalidAttemptError as error:
                self._consecutive_invalid += self.has_tokens()
                if self._consecutive_invalid >= _MAX_CONSECUTIVE_INVALID:
                    raise CommandError(f"stopped: {error}. Run the same command to resume {self.cycle.id}") from None
                return error
        return self.finished[name]

    async def compare_arms(
        self, part: TaskPart, control: ExperimentArm, arms: Mapping[Trial, ExperimentArm], tasks: Sequence[Task]
    ) -> list[Trial]:
        """Run all arms on each task. `arms` is keyed by a trial template; all candidates share the control attempt."""
        # After the test starts, retrying an invalid pair on resume could change the selected candidate.
        is_frozen = part == "validation" and self.cycle.earlier_uses is not None

        async def compare_on_task(task: Task) -> list[Trial]:
            order = random.sample([control, *arms.values()], len(arms) + 1)
            results = {arm.name: self._check_scope(await self.run_attempt(arm, task, is_frozen)) for arm in order}
            identity = {"part": part, "task": task.compute_digest(self.ledger.keys)}
            return [
                msgspec.structs.replace(
                    template, **identity, **_get_pair_fields(results[control.name], results[arm.name])
                )
                for template, arm in arms.items()
            ]

        return [trial for trials in await self.map_tasks(part, tasks, compare_on_task) for trial in trials]

    async def map_tasks[T](
        self, stage: str, tasks: Sequence[Task], run_task: Callable[[Task], Awaitable[T]]
    ) -> list[T]:
        """Return the results in task order, omitting tasks that were not started within the token budget."""
        results: dict[str, T] = {}
        pending_tasks = iter(tasks)

        async def run_worker() -> None:
            while self.has_tokens() and (task := next(pending_tasks, None)):
                results[task.id] = await run_task(task)
                spent = self.cycle.spent
                self.report_progress(
                    f"{stage} {len(results)}/{len(tasks)}: {spent.tokens:,} tokens, price {spent.price:,.0f}"
                )

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._spec.parallel):
                    group.create_task(run_worker())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[task.id] for task in tasks if task.id in results]

    def record_probe(
        self, transaction: Transaction, trials: Sequence[Trial], summary: str, **extra_fields: Any
    ) -> Record:
        controls = {(trial.part, trial.task): trial.control_metrics for trial in trials if trial.control_metrics}
        transaction.apply(content := self.create_content(summary))
        payload = self.get_record_fields() | {
            "baselineMetrics": compute_means(list(controls.values())),
            "trials": trials,
        }
        record = transaction.apply(
            Event("probe/completed", payload | {"evidenceSummary": content.digest} | extra_fields)
        )
        self.cycle.probe_record = record.id
        return record

    def get_record_fields(self) -> dict[str, Any]:
        """Return the fields common to all records of a cycle. `taskId` identifies the task set and its settings."""
        cycle, route = self.cycle, self.cycle.route
        names = {"project": cycle.project, "harness": route and route.harness, "model": route and route.model}
        return {"taskId": f"tasks-{cycle.setup[:16]}", "cycleId": cycle.id, "parentRevision": cycle.parent} | names

    def close_cycle(self, transaction: Transaction, last_record: Record, state: cycles.CycleState = "closed") -> None:
        payload = {name: value for name, value in last_record.payload.items() if name != "trials"}
        self.cycle.state, self.cycle.ending = state, {"record": last_record.id, "event": last_record.event} | payload
        transaction.apply(RetentionUpdate(self.cycle.id))
        cycles.save_cycle(transaction, self.cycle)

    def _check_scope(self, result: FinishedAttempt | InvalidAttemptError) -> FinishedAttempt | InvalidAttemptError:
        """Invalidate an attempt that passed through, or whose harness or model differs from the cycle's route."""
        if isinstance(result, FinishedAttempt) and result.metrics.step_count and (expected := self.cycle.route):
            actual = result.route
            if actual is None or (actual.harness, actual.model) != (expected.harness, expected.model):
                return InvalidAttemptError(
                    "out-of-scope", "the attempt was not planned with the cycle's harness and model"
                )
        return result

    def _charge_call(self, call: CallCompleted, price_book: PriceBook) -> None:
        prices = price_book.find_ratios(call["model"], call["provider"])
        self.add_usage(get_usage(call, estimate=not call["usage"]), prices)

    async def _launch_attempt(self, name: str, arm: ExperimentArm, task: Task) -> FinishedAttempt:
        if not self.has_tokens():
            raise InvalidAttemptError("out-of-tokens", "the token budget is spent")
        save_spent = partial(cycles.save_spent, cycle=self.cycle)
        self.cycle.spent.attempts += 1
        await self.transact(save_spent)
        try:
            measurement = await measure_attempt(
                arm, task, self.has_tokens, partial(self._charge_call, price_book=arm.price_book)
            )
        except InvalidAttemptError, asyncio.CancelledError:
            with suppress(StoreUnavailable):
                await self.ledger.transact(save_spent)
            raise
        output = self.create_content(measurement.output) if arm.name == TRAINING else None
        finished = FinishedAttempt(measurement.metrics, measurement.route, output.digest if output else None)

        def save_result(transaction: Transaction) -> None:
            if output:
                transaction.apply(output)
            cycles.save_attempt(transaction, self.cycle, name, finished)
            save_spent(transaction)

        await self.transact(save_result)
        return finished


def _get_pair_fields(
    control: FinishedAttempt | InvalidAttemptError, candidate: FinishedAttempt | InvalidAttemptError
) -> dict[str, bool | str | AttemptMetrics]:
    if isinstance(control, FinishedAttempt) and isinstance(candidate, FinishedAttempt):
        return {"valid": True, "metrics": candidate.metrics, "control_metrics": control.metrics}
    return {
        "valid": False,
        "error": next(result.name for result in (control, candidate) if isinstance(result, InvalidAttemptError)),
    }
