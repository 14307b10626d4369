"""The state changes that follow each effect's result. Each function mutates a chain inside one transaction."""

from collections.abc import Callable, Sequence

from proxy.attempts.models import ExitStatus
from proxy.runs.rules.gate import CANDIDATE_CHANGED, Reason, Review
from proxy.runs.rules.run import (
    ATTEMPT_STATES,
    AttemptEnding,
    AttemptEntry,
    FrozenCandidate,
    MeteredUsage,
    Run,
    RunChain,
    RunState,
)

type RunUpdate[T] = Callable[[RunChain, Run], T]

MAX_FAILURES = 5
PAUSED_BY_COMMAND = Reason("paused", "the operator paused the run")

_MAX_RETRY_DELAY_SECONDS = 300
_EXIT_UNPROVEN = Reason("exit-unproven", "Foregone was killed during an attempt, so its exit status is unknown")


def record_baseline(chain: RunChain, run: Run, digest: str) -> None:
    run.baseline = digest
    chain.add_event(run, "baseline-taken", baseline=digest, edition=run.edition)


def reserve_attempt(chain: RunChain, run: Run, attempt_id: str) -> bool:
    """Charge an attempt before it is launched. If the budget is exhausted, pause the run and return False."""
    if chain.budget.exhaustion_reason:
        _pause_for_budget(chain, run)
        return False
    entry = AttemptEntry(id=attempt_id, role="work" if run.state is RunState.QUEUED else "review", edition=run.edition)
    run.attempts.append(entry)
    chain.budget.spent_attempts += 1
    chain.apply_transition(run, "launch")
    chain.add_event(run, "attempt-started", attempt=entry.id, role=entry.role, number=chain.budget.spent_attempts)
    return True


def record_usage(chain: RunChain, run: Run, attempt_id: str, total: MeteredUsage) -> None:
    """Idempotent, because `total` is the attempt's cumulative usage."""
    entry = run.get_attempt(attempt_id)
    if total.calls > entry.metered.calls:
        chain.budget.spent_tokens += total.charged_tokens - entry.metered.charged_tokens
        entry.metered = total


def end_work(chain: RunChain, run: Run, ending: AttemptEnding, status: ExitStatus, duration_ms: float) -> None:
    _close_attempt(chain, run, ending, status.code, duration_ms)
    run.agent_exit = status
    chain.apply_transition(run, "exit")


def end_review(
    chain: RunChain, run: Run, ending: AttemptEnding, exit_code: int, duration_ms: float, review: Review | None
) -> None:
    _close_attempt(chain, run, ending, exit_code, duration_ms)
    run.review = review
    if review:
        met = [verdict.met for verdict in review.verdicts]
        chain.add_event(run, "reviewed", candidate=review.candidate, passed=met.count(True), failed=met.count(False))
    _advance_or_pause(chain, run, "exit")


def record_candidate(chain: RunChain, run: Run, candidate: FrozenCandidate) -> None:
    run.candidate, run.review = candidate, None
    run.get_attempt(candidate.attempt).candidate = candidate.digest
    chain.add_event(run, "frozen", attempt=candidate.attempt, candidate=candidate.digest, changes=candidate.changes)
    is_reviewable = candidate.digest and run.agent_exit and not run.agent_exit.failure
    _advance_or_pause(chain, run, "submit" if run.spec.review and is_reviewable else "check")


def record_gate_result(chain: RunChain, run: Run, reasons: Sequence[Reason]) -> None:
    assert run.candidate
    run.feedback = list(reasons)
    run.get_attempt(run.candidate.attempt).refused_for = codes = [reason.code for reason in reasons]
    chain.add_event(run, "judged", attempt=run.candidate.attempt, candidate=run.candidate.digest, reasons=codes)
    if not reasons:
        chain.apply_transition(run, "verify")
        if run.spec.integrate:
            chain.apply_transition(run, "integrate")
    elif run.spec.allows_repair(run.repairs):
        run.repairs += 1
        if CANDIDATE_CHANGED.code in codes:
            run.baseline = run.candidate = None
        chain.apply_transition(run, "repair", reasons)
    else:
        chain.apply_transition(run, "reject", reasons)


def begin_write_back(chain: RunChain, run: Run, file_count: int) -> None:
    run.write_backs += 1
    run.is_writing = True
    chain.add_event(run, "write-back-started", number=run.write_backs, files=file_count)


def end_write_back(chain: RunChain, run: Run, is_kept: bool) -> None:
    run.is_writing = False
    chain.add_event(run, "write-back-kept" if is_kept else "write-back-undone", number=run.write_backs)


def confirm_write_back(chain: RunChain, run: Run) -> None:
    end_write_back(chain, run, is_kept=True)
    chain.apply_transition(run, "confirm")


def reject_write_back(chain: RunChain, run: Run, reasons: Sequence[Reason], timestamp: str) -> None:
    chain.apply_transition(run, "reject" if CANDIDATE_CHANGED in reasons else "conflict", reasons)
    if run.state is RunState.CONFLICT and run.spec.on_conflict == "child":
        spec = run.spec.model_copy(update={"integrate": True})
        child_id = f"{chain.root}.{len(chain.runs) + 1}"
        chain.add_run(Run(id=child_id, parent=run.id, created_at=timestamp, spec=spec, feedback=list(reasons)))


def record_failure(chain: RunChain, run: Run, reason: Reason, now: float) -> None:
    """Retry a failed effect with exponential back-off, and pause the run after MAX_FAILURES."""
    run.failures += 1
    if run.state in ATTEMPT_STATES or (run.failures >= MAX_FAILURES and not run.is_writing):
        interrupt_effect(chain, run, "pause", reason)
    else:
        delay = min(2 ** (run.failures - 1), _MAX_RETRY_DELAY_SECONDS)
        run.reasons, run.retry_at = [reason], now + delay
        chain.add_event(run, "delayed", failures=run.failures, seconds=delay, reasons=[reason.code])


def interrupt_effect(chain: RunChain, run: Run, transition: str, reason: Reason) -> None:
    """Invalidate the effect in progress. The process that executes it detects the new epoch and cancels it."""
    if run.state in ATTEMPT_STATES:
        _close_attempt(chain, run, "interrupted")
    chain.apply_transition(run, transition, [reason])
    run.epoch += 1


def block_run(chain: RunChain, run: Run, artifacts: dict[str, str]) -> None:
    run.attempts[-1].artifacts |= artifacts
    _close_attempt(chain, run, "unproven")
    chain.apply_transition(run, "block", [_EXIT_UNPROVEN])


def _close_attempt(
    chain: RunChain, run: Run, ending: AttemptEnding, exit_code: int | None = None, duration_ms: float | None = None
) -> None:
    entry = run.attempts[-1]
    entry.ending, entry.exit_code, entry.duration_ms = ending, exit_code, duration_ms
    chain.add_event(
        run,
        "attempt-ended",
        attempt=entry.id,
        ending=ending,
        exitCode=exit_code,
        durationMs=duration_ms,
        calls=entry.metered.calls,
        tokens=entry.metered.tokens,
        estimatedTokens=entry.metered.estimated_tokens,
    )


def _advance_or_pause(chain: RunChain, run: Run, transition: str) -> None:
    if run.attempts[-1].ending == "out-of-tokens":
        _pause_for_budget(chain, run)
    elif run.draining:
        chain.apply_transition(run, "pause", [PAUSED_BY_COMMAND])
    else:
        chain.apply_transition(run, transition)


def _pause_for_budget(chain: RunChain, run: Run) -> None:
    detail = chain.budget.exhaustion_reason or "the token budget was exhausted during an attempt"
    chain.apply_transition(run, "pause", [Reason("budget-empty", detail), *run.feedback])
