"""`foregone probe`: compare two arms on every task, without applying a revision."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from guards.plans.revision import Revision
from ledger.keys import Keys
from ledger.maintenance import revisions
from ledger.storage.transaction import Transaction
from ledger.writer.ledger import Ledger
from proxy.attempts.attempt import open_attempt_runner
from proxy.improve.measuring import ExperimentArm, InvalidAttemptError, find_dominant_route
from proxy.improve.prober import (
    NOTHING_PLANNED,
    STORE_TIMEOUT_SECONDS,
    Prober,
    ProgressCallback,
    compute_setup_digest,
    hold_lock,
)
from proxy.improve.rules.statistics import LEVEL, PairedComparison, compute_min_pairs
from proxy.improve.rules.trials import Trial, compute_means, get_token_source, get_valid_pairs
from proxy.improve.spec import ArmSpec, ProbeSpec
from proxy.improve.store import cycles
from proxy.improve.store.cycles import Cycle
from proxy.improve.tasks import Task, read_tasks
from proxy.state.settings import Settings
from proxy.system.errors import CommandError, UsageError


async def run_probe(settings: Settings, ledger: Ledger, spec: ProbeSpec, report_progress: ProgressCallback) -> Cycle:
    settings, arm_specs = spec.resolve_settings(settings), {"control": spec.control, "candidate": spec.candidate}
    agents = [_apply_agent_overrides(spec, arm_spec) for arm_spec in arm_specs.values()]
    tasks = await asyncio.to_thread(read_tasks, spec.tasks, agents, settings)
    if len(tasks) < (min_tasks := compute_min_pairs(spec.margin, LEVEL)):
        raise UsageError(
            f"too few tasks: margin={spec.margin:g} requires {min_tasks}, but the task file has {len(tasks)}."
            " Add tasks, or increase margin"
        )
    setup = compute_setup_digest(ledger, settings, spec, tasks)
    async with AsyncExitStack() as stack:
        stack.enter_context(hold_lock(settings, f"probe-{setup[:16]}"))
        control, candidate = [await _open_arm(stack, ledger, settings, spec, *item) for item in arm_specs.items()]
        cycle = await ledger.read(
            lambda session: cycles.find_newest_cycle(session, "setup", setup), STORE_TIMEOUT_SECONDS
        )
        if cycle is None or cycle.state != "open":
            cycle = Cycle("probe", setup, "command", settings.project_label)
        prober = Prober(
            ledger, spec, cycle, await ledger.read(partial(cycles.load_finished_attempts, cycle=cycle)), report_progress
        )
        prober.check_attempts(2 * len(tasks))
        await prober.save_cycle()
        report_progress(f"{cycle.id}: {len(tasks)} pairs of attempts; {len(prober.finished)} attempts are finished")
        if agents[0] == agents[1]:
            await _check_planning_mode(prober, candidate if candidate.settings.enabled else control, tasks)
        trials = await prober.compare_arms(
            "test", control, {_create_trial(spec.candidate, ledger.keys): candidate}, tasks
        )
        if not prober.has_tokens() and len(get_valid_pairs(trials)) < len(tasks):
            raise CommandError(
                f"the token budget is spent. Increase budget.tokens and run the same command to resume {cycle.id}"
            )
        await _record_result(prober, spec, trials)
    return cycle


def _apply_agent_overrides(spec: ProbeSpec, arm_spec: ArmSpec) -> ProbeSpec:
    return spec.model_copy(update={"agent": arm_spec.agent or spec.agent, "env": spec.env | (arm_spec.env or {})})


async def _open_arm(
    stack: AsyncExitStack, ledger: Ledger, base_settings: Settings, spec: ProbeSpec, name: str, arm_spec: ArmSpec
) -> ExperimentArm:
    revision: Revision | None = None
    if revision_id := arm_spec.revision:
        revision = await ledger.read(
            lambda session: revisions.find_revision(session, ledger.keys, revision_id), STORE_TIMEOUT_SECONDS
        )
        if revision is None:
            raise UsageError(f"{name}.revision: there is no revision {revision_id}")
    settings = base_settings.model_copy(
        update=arm_spec.model_dump(include=set(Settings.model_fields), exclude_none=True)
    )
    attempts = await stack.enter_async_context(open_attempt_runner(settings, ledger))
    return ExperimentArm(name, attempts, settings, _apply_agent_overrides(spec, arm_spec), revision)


async def _check_planning_mode(prober: Prober, arm: ExperimentArm, tasks: Sequence[Task]) -> None:
    """Run one attempt first, so that the budget is not spent on two arms that both pass through."""
    result = await prober.run_attempt(arm, tasks[0])
    if isinstance(result, InvalidAttemptError):
        prober.check_attempts(2 * len(tasks))
    elif arm.settings.enabled and result.metrics.step_count and result.route is None:
        await prober.abandon_cycle()
        raise UsageError(NOTHING_PLANNED)


def _create_trial(arm_spec: ArmSpec, keys: Keys) -> Trial:
    """The digest is keyed, because an arm's `env` may contain a secret."""
    digest = keys.compute_digest("arm", arm_spec.model_dump_json().encode())
    return Trial("candidate", "invariant", "plugins", "replace", digest, valid=False)


async def _record_result(prober: Prober, spec: ProbeSpec, trials: Sequence[Trial]) -> None:
    control = find_dominant_route(
        attempt.route for name, attempt in prober.finished.items() if name.startswith("control/")
    )
    prober.cycle.route = route = control or find_dominant_route(attempt.route for attempt in prober.finished.values())
    prober.cycle.parent = route.revision if route else None
    comparison_fields = await asyncio.to_thread(_compare_arms, trials, spec.margin)
    summary = spec.model_dump_json(include={"control", "candidate"}, exclude_none=True)

    def commit(transaction: Transaction) -> None:
        prober.close_cycle(transaction, prober.record_probe(transaction, trials, summary, **comparison_fields))

    await prober.transact(commit)


def _compare_arms(trials: Sequence[Trial], margin: float) -> dict[str, Any]:
    pairs = get_valid_pairs(trials)
    has_one_source = get_token_source([attempt for pair in pairs for attempt in pair]) is not None
    comparison = PairedComparison(pairs, margin, LEVEL)
    return {
        "candidateMetrics": compute_means([new for _, new in pairs]),
        "comparison": {
            "margin": margin,
            "level": LEVEL,
            "voidPairs": len(trials) - len(pairs),
            "why": _get_inconclusive_reason(comparison, has_one_source),
            "test": comparison.report() if has_one_source else None,
        },
    }


def _get_inconclusive_reason(comparison: PairedComparison, has_one_source: bool) -> str | None:
    if not has_one_source:
        return "mixed-token-sources" if comparison.pairs else "no-pairs"
    return None if comparison.candidate_successes else "no-success"
