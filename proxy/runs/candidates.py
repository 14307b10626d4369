"""The effects on a candidate: freezing it, checking it, writing it back and rolling that back."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from proxy.attempts.attempt import get_acceptance_log_path, run_acceptance_commands
from proxy.attempts.models import ExitStatus
from proxy.attempts.trees import run_in_thread
from proxy.runs.control import POLL_SECONDS, get_timestamp
from proxy.runs.directory import lock_directory
from proxy.runs.effect import Effect
from proxy.runs.python_environments import relocate_environments
from proxy.runs.rules import progress
from proxy.runs.rules.changes import FileChange
from proxy.runs.rules.gate import (
    CANDIDATE_CHANGED,
    GateEvidence,
    Reason,
    check_command_exits,
    evaluate_gate,
    format_paths,
)
from proxy.runs.rules.run import Run, RunChain
from proxy.runs.rules.spec import RunSpec
from proxy.runs.workspace import CHANGE_LIST_NAME, RunWorkspace
from proxy.runs.write_back import WriteBack


async def freeze_candidate(effect: Effect) -> None:
    attempt_id, workspace = effect.run.attempts[-1].id, effect.workspace
    candidate, artifacts = await run_in_thread(
        lambda: (workspace.freeze_candidate(attempt_id), workspace.hash_artifacts(attempt_id, [CHANGE_LIST_NAME]))
    )

    def record_result(chain: RunChain, run: Run) -> None:
        run.get_attempt(attempt_id).artifacts |= artifacts
        progress.record_candidate(chain, run, candidate)

    await effect.commit(record_result)


async def check_candidate(effect: Effect) -> None:
    run, workspace, candidate = effect.run, effect.workspace, effect.run.candidate
    assert candidate and run.agent_exit
    copy = workspace.get_acceptance_directory(candidate.attempt)
    changes, copy_digest = await run_in_thread(_assemble_candidate, workspace, copy)
    exits = [] if changes is None else await _run_acceptance(copy, run.spec)
    log_names = [get_acceptance_log_path(copy, number).name for number, _ in enumerate(exits, 1)]
    # Verified again, because an acceptance command can modify the stored candidate.
    is_intact, artifacts = await run_in_thread(
        lambda: (workspace.load_verified_changes() is not None, workspace.hash_artifacts(candidate.attempt, log_names))
    )
    evidence = GateEvidence(
        agent_exit=run.agent_exit,
        frozen_digest=candidate.digest,
        checked_digest=copy_digest if is_intact else None,
        changed_paths=[change.path for change in changes or []],
        escaping_links=candidate.escaping_links,
        review=run.review,
        command_exits=exits,
    )

    def record_result(chain: RunChain, run: Run) -> None:
        run.get_attempt(candidate.attempt).artifacts |= artifacts
        progress.record_gate_result(chain, run, evaluate_gate(run.spec, evidence))

    await effect.commit(record_result)


async def integrate_candidate(effect: Effect) -> None:
    async with _lock_project(effect.workspace.project):
        try:
            # After a crash, the user may have edited a complete write-back, so it is checked instead of rewritten.
            is_written = effect.run.is_writing and _get_write_back(effect.workspace, effect.run).is_complete
            reasons = ([] if is_written else await _write_candidate(effect)) or await _check_project(effect)
            if not reasons:
                await effect.commit(progress.confirm_write_back)
                return
        except Exception:
            await _roll_back_if_unconfirmed(effect)
            raise
        await _roll_back_if_unconfirmed(effect)
        await effect.commit(lambda chain, run: progress.reject_write_back(chain, run, reasons, get_timestamp()))


async def roll_back_candidate(effect: Effect) -> None:
    """Roll back a write-back that a pause, revise or cancel command interrupted."""
    if effect.workspace.project.is_dir():
        async with _lock_project(effect.workspace.project):
            await _roll_back_if_unconfirmed(effect)
    else:
        await _roll_back_if_unconfirmed(effect)


def _assemble_candidate(workspace: RunWorkspace, copy: Path) -> tuple[list[FileChange] | None, str | None]:
    if (changes := workspace.load_verified_changes()) is None:
        return None, None
    workspace.assemble_copy(copy, changes)
    return changes, workspace.hash_assembled_copy(copy)


async def _run_acceptance(copy: Path, spec: RunSpec) -> list[ExitStatus]:
    spec = await run_in_thread(relocate_environments, copy, spec)
    return [result.status for result in await run_acceptance_commands(copy, spec.accept, spec)]


async def _write_candidate(effect: Effect) -> list[Reason]:
    await _roll_back_if_unconfirmed(effect)
    workspace, candidate = effect.workspace, effect.run.candidate
    if candidate is None or (changes := await run_in_thread(workspace.load_verified_changes)) is None:
        return [CANDIDATE_CHANGED]
    actions = list(zip(changes, await run_in_thread(workspace.preview_write_back, changes), strict=True))
    if conflicts := [change.path for change, action in actions if action == "conflict"]:
        return _describe_conflicts(conflicts)
    pending = [change for change, action in actions if action != "same"]
    await effect.commit(lambda chain, run: progress.begin_write_back(chain, run, len(pending)))
    write_back, source = _get_write_back(workspace, effect.run), workspace.get_candidate_directory(candidate.attempt)
    return _describe_conflicts(await run_in_thread(write_back.write_changes, source, pending))


async def _check_project(effect: Effect) -> list[Reason]:
    """Run the acceptance commands on a copy of the project after the write-back."""
    run, workspace = effect.run, effect.workspace
    copy = workspace.get_write_back_directory(run.write_backs) / "accept"
    await run_in_thread(workspace.copy_project, copy)
    failures = check_command_exits(run.spec.accept, await _run_acceptance(copy, run.spec))
    reasons = [replace(reason, code="final-acceptance-failed") for reason in failures]
    return _describe_conflicts(await run_in_thread(_get_write_back(workspace, run).find_late_edits)) + reasons


async def _roll_back_if_unconfirmed(effect: Effect) -> None:
    # Reload the run: a commit that raised an error may still have stored the confirmation.
    _, stored_run = await effect.controller.load_run(effect.run.id)
    if stored_run.is_writing:
        await run_in_thread(_get_write_back(effect.workspace, stored_run).roll_back)
        await effect.commit_unconditionally(lambda chain, run: progress.end_write_back(chain, run, is_kept=False))


def _get_write_back(workspace: RunWorkspace, run: Run) -> WriteBack:
    return WriteBack(workspace.project, workspace.get_write_back_directory(run.write_backs))


def _describe_conflicts(paths: Sequence[str]) -> list[Reason]:
    if not paths:
        return []
    return [Reason("edited-meanwhile", f"changed in the project since the baseline: {format_paths(paths)}")]


@asynccontextmanager
async def _lock_project(project: Path) -> AsyncIterator[None]:
    while True:
        with lock_directory(project) as is_acquired:
            if is_acquired:
                yield
                return
        await asyncio.sleep(POLL_SECONDS)
