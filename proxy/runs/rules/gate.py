"""The gate: every reason to reject a candidate. Missing evidence is such a reason.

Runs store `Reason`, `Review` and `ReviewVerdict`, so their field names are a format.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxy.attempts.models import ExitStatus
from proxy.runs.rules.spec import RunSpec, decode_path

_MAX_LISTED_PATHS = 20
_MARK_LENGTH = 12
_VERDICT_LINE = re.compile(r"VERDICT (\w+) (\d{1,3}) (pass|fail)\b[ :*]*([^\n]{0,300})", re.IGNORECASE)


@dataclass(frozen=True)
class Reason:
    code: str
    detail: str
    """Can contain paths and command output, so it is never written to a record."""


@dataclass(frozen=True)
class ReviewVerdict:
    mark: str
    """Identifies the reviewed candidate."""
    requirement: int
    met: bool
    why: str


@dataclass(frozen=True)
class Review:
    candidate: str | None
    """The digest of the reviewer's copy after the reviewer exited."""
    verdicts: list[ReviewVerdict]


@dataclass(frozen=True)
class GateEvidence:
    agent_exit: ExitStatus
    frozen_digest: str | None
    """The candidate's digest when it was frozen, or None if it was unreadable."""
    checked_digest: str | None
    """The digest of the copy in which the commands ran, or None if the stored candidate was modified."""
    changed_paths: Sequence[str]
    escaping_links: Sequence[str]
    review: Review | None
    command_exits: Sequence[ExitStatus]


CANDIDATE_CHANGED = Reason("candidate-changed", "the stored candidate or its baseline no longer matches its digest")


def get_candidate_mark(digest: str) -> str:
    """The digest is keyed, so a file in the candidate cannot contain a forged verdict with this mark."""
    return digest[:_MARK_LENGTH]


def parse_verdicts(output: str) -> list[ReviewVerdict]:
    # An agent that prints JSON escapes its newlines.
    matches = _VERDICT_LINE.findall(output.replace("\\n", "\n").replace("\0", ""))
    verdicts = [
        ReviewVerdict(mark, int(number), result.lower() == "pass", explanation.strip())
        for mark, number, result, explanation in matches
    ]
    return list({(verdict.mark, verdict.requirement, verdict.met): verdict for verdict in verdicts}.values())


def evaluate_gate(spec: RunSpec, evidence: GateEvidence) -> list[Reason]:
    """Return the reasons to reject the candidate. An empty list means that it is verified."""
    return [
        *_check_candidate(spec, evidence),
        *(_check_review(spec.requirements, evidence.review, evidence.frozen_digest) if spec.review else ()),
        *check_command_exits(spec.accept, evidence.command_exits),
    ]


def _check_candidate(spec: RunSpec, evidence: GateEvidence) -> Iterator[Reason]:
    if failure := evidence.agent_exit.failure:
        yield Reason("agent-failed", f"the agent {failure}")
    if evidence.frozen_digest is None:
        yield Reason("candidate-missing", "the agent's copy was missing, unreadable or over the size limit")
    elif evidence.checked_digest != evidence.frozen_digest:
        yield CANDIDATE_CHANGED
    if paths := [path for path in evidence.changed_paths if not spec.is_in_scope(path)]:
        yield Reason("out-of-scope", f"changed {format_paths(paths)}, but may change only {format_paths(spec.scope)}")
    if evidence.escaping_links:
        yield Reason("link-escapes", f"new links point outside the project: {format_paths(evidence.escaping_links)}")


def _check_review(requirements: Sequence[str], review: Review | None, frozen_digest: str | None) -> Iterator[Reason]:
    if review is None or frozen_digest is None:
        yield Reason("review-missing", "no review was completed")
        return
    verdicts = [verdict for verdict in review.verdicts if verdict.mark == get_candidate_mark(frozen_digest)]
    if review.candidate != frozen_digest or (review.verdicts and not verdicts):
        yield Reason("review-stale", "the reviewer modified its copy, or its verdicts refer to another candidate")
        return
    for number, requirement in enumerate(requirements, 1):
        matching = [verdict for verdict in verdicts if verdict.requirement == number]
        if not matching:
            yield Reason("review-missing", f"requirement {number} has no verdict: {requirement}")
        elif failed := next((verdict for verdict in matching if not verdict.met), None):
            yield Reason("requirement-unmet", f"requirement {number} is not met: {requirement}\n{failed.why}".rstrip())


def check_command_exits(commands: Sequence[Sequence[str]], exits: Sequence[ExitStatus]) -> Iterator[Reason]:
    for command, status in zip(commands, exits, strict=False):
        if failure := status.failure:
            yield Reason("command-failed", f"`{shlex.join(command)}` {failure}")
    for command in commands[len(exits) :]:
        yield Reason("command-not-run", f"`{shlex.join(command)}` was not run")


def format_paths(paths: Sequence[str]) -> str:
    suffix = f" and {len(paths) - _MAX_LISTED_PATHS:,} more" if len(paths) > _MAX_LISTED_PATHS else ""
    return decode_path(", ".join(paths[:_MAX_LISTED_PATHS])).encode(errors="backslashreplace").decode() + suffix
