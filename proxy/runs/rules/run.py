"""A run's states and data, and the chain that it forms with its child runs. A chain is stored as one row."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from guards.exact_json import Json
from proxy.attempts.models import ExitStatus
from proxy.runs.rules.gate import Reason, Review
from proxy.runs.rules.spec import RunSpec


class CommandRejectedError(Exception):
    """The command is not valid for the run's current state."""


class RunState(StrEnum):
    QUEUED = "queued"
    WORKING = "working"
    FREEZING = "freezing"
    SUBMITTED = "submitted"
    REVIEWING = "reviewing"
    CHECKING = "checking"
    INTEGRATING = "integrating"

    VERIFIED = "verified"
    INTEGRATED = "integrated"
    REJECTED = "rejected"
    PAUSED = "paused"
    CONFLICT = "conflict"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"


ATTEMPT_STATES = (RunState.WORKING, RunState.REVIEWING)
"""An attempt has been launched, and its exit is not yet recorded."""
ACTIVE_STATES = (
    *ATTEMPT_STATES,
    RunState.QUEUED,
    RunState.FREEZING,
    RunState.SUBMITTED,
    RunState.CHECKING,
    RunState.INTEGRATING,
)
"""Each of these has an effect to execute. A run in any other state is idle until the operator sends a command."""
DECIDED_STATES = (RunState.VERIFIED, RunState.INTEGRATED, RunState.REJECTED, RunState.CONFLICT, RunState.CANCELLED)

_REVISABLE_IDLE_STATES = (RunState.PAUSED, RunState.VERIFIED, RunState.REJECTED, RunState.CONFLICT)

TRANSITIONS: dict[str, dict[RunState, RunState]] = {
    "launch": {RunState.QUEUED: RunState.WORKING, RunState.SUBMITTED: RunState.REVIEWING},
    "exit": {RunState.WORKING: RunState.FREEZING, RunState.REVIEWING: RunState.CHECKING},
    "submit": {RunState.FREEZING: RunState.SUBMITTED},
    "check": {RunState.FREEZING: RunState.CHECKING, RunState.SUBMITTED: RunState.CHECKING},
    "verify": {RunState.CHECKING: RunState.VERIFIED},
    "repair": {RunState.CHECKING: RunState.QUEUED},
    "reject": {RunState.CHECKING: RunState.REJECTED, RunState.INTEGRATING: RunState.REJECTED},
    "integrate": {RunState.VERIFIED: RunState.INTEGRATING, RunState.CONFLICT: RunState.INTEGRATING},
    "confirm": {RunState.INTEGRATING: RunState.INTEGRATED},
    "conflict": {RunState.INTEGRATING: RunState.CONFLICT},
    "block": dict.fromkeys(ATTEMPT_STATES, RunState.BLOCKED),
    "resolve": {RunState.BLOCKED: RunState.PAUSED},
    "pause": dict.fromkeys(ACTIVE_STATES, RunState.PAUSED),
    "resume": {RunState.PAUSED: RunState.QUEUED},
    "resume-review": {RunState.PAUSED: RunState.SUBMITTED},
    "resume-integration": {RunState.PAUSED: RunState.INTEGRATING},
    "revise": dict.fromkeys(ACTIVE_STATES, RunState.QUEUED) | dict.fromkeys(_REVISABLE_IDLE_STATES, RunState.PAUSED),
    "cancel": dict.fromkeys((*ACTIVE_STATES, *_REVISABLE_IDLE_STATES, RunState.BLOCKED), RunState.CANCELLED),
}
"""Maps each transition to its valid source states and their target states."""

AttemptEnding = Literal["exited", "timed-out", "out-of-tokens", "interrupted", "unproven"]


class _StoredModel(BaseModel):
    """The field names of a subclass are a stored format, and most also appear in the API."""

    model_config = ConfigDict(defer_build=True)


class RunBudget(_StoredModel):
    """The limits and the usage of a chain. Usage is never refunded."""

    attempts: int
    tokens: int | None
    spent_attempts: int = 0
    spent_tokens: int = 0

    def has_tokens(self, uncommitted_tokens: int = 0) -> bool:
        return self.tokens is None or self.spent_tokens + uncommitted_tokens < self.tokens

    @property
    def exhaustion_reason(self) -> str | None:
        """None if another attempt can be reserved."""
        if self.spent_attempts >= self.attempts:
            return f"{self.spent_attempts} of {self.attempts} attempts are spent"
        return None if self.has_tokens() else f"{self.spent_tokens:,} of {self.tokens:,} tokens are spent"


class MeteredUsage(_StoredModel):
    calls: int = 0
    tokens: int = 0
    """Reported by the provider."""
    estimated_tokens: int = 0
    """For completed or abandoned calls without reported usage, which must still be charged."""

    @property
    def charged_tokens(self) -> int:
        return self.tokens + self.estimated_tokens


class AttemptEntry(_StoredModel):
    id: str
    role: Literal["work", "review"]
    edition: int
    ending: AttemptEnding | None = None
    exit_code: int | None = None
    duration_ms: float | None = None
    metered: MeteredUsage = Field(default_factory=MeteredUsage)
    candidate: str | None = None
    refused_for: list[str] | None = None
    artifacts: dict[str, str] = {}
    """The fingerprint of each file that is retained as evidence."""


class FrozenCandidate(_StoredModel):
    attempt: str
    digest: str | None
    """None if the agent's copy was unreadable."""
    changes: int = 0
    ignored: int = 0
    escaping_links: list[str] = []


class Run(_StoredModel):
    id: str
    parent: str | None = None
    created_at: str
    spec: RunSpec
    state: RunState = RunState.QUEUED
    reasons: list[Reason] = []

    revision: int = 0
    """The number of the run's records, which a command's `expect_revision` must equal."""
    edition: int = 1
    """The version number of `spec`."""
    epoch: int = 0
    """Incremented to invalidate the effect in progress."""

    attempts: list[AttemptEntry] = []
    baseline: str | None = None
    agent_exit: ExitStatus | None = None
    candidate: FrozenCandidate | None = None
    review: Review | None = None
    repairs: int = 0
    feedback: list[Reason] = []
    """Appended to the next attempt's prompt."""

    draining: bool = False
    stopped_in: RunState | None = None
    failures: int = 0
    retry_at: float = 0
    write_backs: int = 0
    is_writing: bool = False
    """The project may contain files of a write-back that is neither confirmed nor rolled back."""

    @property
    def has_effect(self) -> bool:
        return self.is_writing or self.state in ACTIVE_STATES

    def get_attempt(self, attempt_id: str) -> AttemptEntry:
        return next(entry for entry in self.attempts if entry.id == attempt_id)


class RunChain(_StoredModel):
    runs: list[Run]
    budget: RunBudget
    detached: bool
    pending_events: list[tuple[str, Json]] = Field(default=[], exclude=True)
    """Recorded in the transaction that saves the chain."""

    @property
    def root(self) -> str:
        return self.runs[0].id

    @property
    def next_run(self) -> Run | None:
        """The run whose effect executes next. An unfinished write-back has priority."""
        return min((run for run in self.runs if run.has_effect), key=lambda run: not run.is_writing, default=None)

    @property
    def is_decided(self) -> bool:
        return all(run.state in DECIDED_STATES and not run.is_writing for run in self.runs)

    @property
    def has_running_attempt(self) -> bool:
        return any(run.state in ATTEMPT_STATES for run in self.runs)

    def find_run(self, run_id: str) -> Run | None:
        return next((run for run in self.runs if run.id == run_id), None)

    def add_run(self, run: Run) -> None:
        self.runs.append(run)
        self.add_event(run, "created", parent=run.parent, budget=self.budget.model_dump())

    def add_event(self, run: Run, event: str, **fields: Any) -> None:
        run.revision += 1
        payload = {"run": run.id, "root": self.root, "revision": run.revision, **fields}
        self.pending_events.append((f"run/{event}", payload))

    def apply_transition(self, run: Run, transition: str, reasons: Sequence[Reason] = ()) -> None:
        previous, targets = run.state, TRANSITIONS[transition]
        if previous not in targets:
            raise CommandRejectedError(
                f"cannot {transition} a run that is {previous}; it must be {' or '.join(targets)}"
            )
        run.state, run.reasons, run.failures, run.retry_at = targets[previous], list(reasons), 0, 0
        if transition in ("pause", "block"):
            run.stopped_in = previous
        run.draining = run.draining and transition == "exit"
        codes = [reason.code for reason in reasons]
        self.add_event(run, run.state.value, was=previous.value, move=transition, reasons=codes)


def get_root_id(run_id: str) -> str:
    """A child's id is the root's id with a suffix, as in `run-1a2b.2`."""
    return run_id.partition(".")[0]
