"""The effects that launch a work attempt or a review attempt."""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from guards.cost.prices import BYTES_PER_TOKEN
from ledger.events import CallCompleted
from ledger.storage.store import StoreUnavailable
from proxy.attempts.attempt import (
    AGENT_LOG_NAME,
    Attempt,
    AttemptResult,
    AttemptRunner,
    count_tokens,
    generate_attempt_id,
)
from proxy.attempts.trees import run_in_thread
from proxy.runs.effect import Effect, StaleEffectError
from proxy.runs.python_environments import relocate_environments
from proxy.runs.rules import progress
from proxy.runs.rules.gate import Review, parse_verdicts
from proxy.runs.rules.prompts import build_review_prompt, build_work_prompt
from proxy.runs.rules.run import AttemptEnding, MeteredUsage, Run, RunChain
from proxy.runs.rules.spec import RunSpec
from proxy.runs.specs import check_commands
from proxy.runs.workspace import RunWorkspace, is_escaping_link

_REVIEW_TAIL_BYTES = 1 << 20


async def run_work_attempt(effect: Effect, runner: AttemptRunner) -> None:
    if effect.run.baseline is None:
        digest = await run_in_thread(effect.workspace.create_baseline)
        await effect.commit(lambda chain, run: progress.record_baseline(chain, run, digest))
    spec, attempt = effect.run.spec, _MeteredAttempt(effect)
    has_previous_changes = await run_in_thread(_prepare_work_copy, effect, attempt.copy)
    result = await attempt.launch(runner, spec, build_work_prompt(spec, effect.run.feedback, has_previous_changes))
    status = result.exit.status
    if status.failure and result.calls and (http_status := result.calls[-1]["status"]) in (401, 403):
        hint = f"The provider returned HTTP {http_status}; check FOREGONE_UPSTREAM_KEY."
        status = replace(status, output=f"{status.output}\n{hint}")
    ending, duration_ms = _get_ending(result), result.exit.duration_ms
    await attempt.commit_result(lambda chain, run: progress.end_work(chain, run, ending, status, duration_ms))


def _prepare_work_copy(effect: Effect, copy: Path) -> bool:
    """Apply the last candidate's permitted changes to the baseline, and return whether there were any."""
    workspace, candidate = effect.workspace, effect.run.candidate
    candidate_directory = workspace.get_candidate_directory(candidate.attempt if candidate else "")
    changes = [
        change
        for change in workspace.load_verified_changes() or []
        if effect.run.spec.is_in_scope(change.path) and not is_escaping_link(candidate_directory, change)
    ]
    workspace.assemble_copy(copy, changes)
    return bool(changes)


async def run_review_attempt(effect: Effect, runner: AttemptRunner) -> None:
    spec, candidate, workspace = effect.run.spec, effect.run.candidate, effect.workspace
    assert candidate and candidate.digest
    if (changes := await run_in_thread(workspace.load_verified_changes)) is None:
        await effect.commit(lambda chain, run: chain.apply_transition(run, "check"))
        return
    attempt = _MeteredAttempt(effect)
    await run_in_thread(workspace.assemble_copy, attempt.copy, changes)
    prompt = build_review_prompt(spec, candidate.digest, [change.path for change in changes])
    result = await attempt.launch(runner, spec.model_copy(update={"agent": spec.review}), prompt)
    review = await run_in_thread(_read_review, workspace, attempt.copy) if result.exit.ok else None
    ending, code, duration_ms = _get_ending(result), result.exit.code, result.exit.duration_ms
    await attempt.commit_result(lambda chain, run: progress.end_review(chain, run, ending, code, duration_ms, review))


def _read_review(workspace: RunWorkspace, copy: Path) -> Review:
    scan = workspace.scan_copy(copy)
    with copy.with_name(AGENT_LOG_NAME).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _REVIEW_TAIL_BYTES))
        return Review(scan.digest if scan else None, parse_verdicts(log.read().decode(errors="replace")))


def _get_ending(result: AttemptResult) -> AttemptEnding:
    return "out-of-tokens" if result.out_of_tokens else "timed-out" if result.exit.timed_out else "exited"


class _MeteredAttempt:
    """Reserves an attempt, launches it, and charges the budget after each model call."""

    def __init__(self, effect: Effect) -> None:
        self._effect = effect
        self._id = generate_attempt_id()
        self._usage = MeteredUsage()
        self._artifacts: dict[str, str] = {}
        self.copy = effect.workspace.get_work_directory(self._id)

    async def launch(self, runner: AttemptRunner, spec: RunSpec, task: str) -> AttemptResult:
        effect = self._effect
        check_commands(effect.run.spec)
        spec = await run_in_thread(relocate_environments, self.copy, spec)
        if not await effect.commit(lambda chain, run: progress.reserve_attempt(chain, run, self._id)):
            raise StaleEffectError
        try:
            return await runner.run(Attempt(self._id, spec, task, self.copy, None, self._has_tokens, self._meter_call))
        except asyncio.CancelledError:
            await self._hash_log()
            with suppress(StoreUnavailable):
                await effect.controller.update_run(effect.run.id, self._record_usage)
            raise

    async def commit_result(self, update: progress.RunUpdate[None]) -> None:
        """The usage is stored even if the effect is stale."""

        def record_usage_and_update(chain: RunChain, run: Run) -> None:
            self._record_usage(chain, run)
            update(chain, run)

        await self._hash_log()
        try:
            await self._effect.commit(record_usage_and_update)
        except StaleEffectError:
            await self._effect.commit_unconditionally(self._record_usage)

    async def _hash_log(self) -> None:
        self._artifacts = await run_in_thread(self._effect.workspace.hash_artifacts, self._id, [AGENT_LOG_NAME])

    def _record_usage(self, chain: RunChain, run: Run) -> None:
        progress.record_usage(chain, run, self._id, self._usage)
        run.get_attempt(self._id).artifacts |= self._artifacts

    def _has_tokens(self) -> bool:
        chain = self._effect.chain
        committed_tokens = sum(
            entry.metered.charged_tokens for run in chain.runs for entry in run.attempts if entry.id == self._id
        )
        return chain.budget.has_tokens(self._usage.charged_tokens - committed_tokens)

    def _meter_call(self, call: CallCompleted) -> None:
        # A provider also bills a call whose client disconnected before the response started.
        is_unreported = call["usage"] is None and (call["status"] == 200 or call["error"] == "client-left")
        estimated_tokens = call["requestBytes"] // BYTES_PER_TOKEN if is_unreported else 0
        self._usage = MeteredUsage(
            calls=self._usage.calls + 1,
            tokens=self._usage.tokens + count_tokens(call),
            estimated_tokens=self._usage.estimated_tokens + estimated_tokens,
        )
        self._effect.schedule_update(self._record_usage)
