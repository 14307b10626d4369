"""A probe's measurements, in the format of its record."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

MIN_MARGIN, MAX_MARGIN = 0.01, 0.5

TaskPart = Literal["training", "validation", "test"]
TokenSource = Literal["measured", "estimated"]


class AttemptMetrics(msgspec.Struct, frozen=True, rename="camel"):
    """The metrics of one attempt."""

    completion: bool
    tool_failures: int
    step_count: int
    """Calls that the provider answered."""
    token_cost: int
    token_cost_source: TokenSource
    duration_ms: int
    cached_tokens: int
    price: float
    """In units of one fresh input token."""
    usd: float | None = None
    """None if a model is unpriced or the tokens are estimated. The gate does not use it."""


class Trial(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """One pair of attempts on one task, or the error that invalidated it."""

    candidate_id: str
    candidate_type: str
    component: str
    operation: str
    edit_content_hash: str
    valid: bool
    part: TaskPart | None = None
    task: str | None = None
    """A keyed digest."""
    metrics: AttemptMetrics | None = None
    control_metrics: AttemptMetrics | None = None
    error: str | None = None
    """A fixed name, never free text."""

    @property
    def edit(self) -> dict[str, str]:
        """The edit in the format of `appliedEdits`."""
        return {
            "candidateId": self.candidate_id,
            "contentHash": self.edit_content_hash,
            "component": self.component,
            "operation": self.operation,
        }


Pair = tuple[AttemptMetrics, AttemptMetrics]
"""The control's attempt and the candidate's."""


def get_valid_pairs(trials: Sequence[Trial]) -> list[Pair]:
    return [
        (trial.control_metrics, trial.metrics)
        for trial in trials
        if trial.valid and trial.control_metrics and trial.metrics
    ]


def get_token_source(attempts: Sequence[AttemptMetrics]) -> TokenSource | None:
    """Return the common token source, or None. An attempt with no tokens is compatible with either source."""
    counted = [attempt for attempt in attempts if attempt.token_cost] or attempts
    sources = {attempt.token_cost_source for attempt in counted}
    return sources.pop() if len(sources) == 1 else None


def compute_means(attempts: Sequence[AttemptMetrics]) -> dict[str, Any] | None:
    """Return the mean of each metric (`completion` becomes a rate). Token means are None for mixed sources."""
    if not attempts:
        return None
    rows, source = msgspec.to_builtins(attempts), get_token_source(attempts)
    other_metrics = ["completion", "toolFailures", "stepCount", "durationMs"]
    token_metrics = ["tokenCost", "cachedTokens", "price"]
    averages = {name: round(sum(row[name] for row in rows) / len(rows), 4) for name in other_metrics + token_metrics}
    amounts = [attempt.usd for attempt in attempts if attempt.usd is not None]
    usd = {"usd": round(sum(amounts) / len(rows), 6) if len(amounts) == len(rows) else None}
    return (
        averages
        | usd
        | ({} if source else dict.fromkeys(token_metrics))
        | {"tokenCostSource": source, "pairs": len(rows)}
    )
