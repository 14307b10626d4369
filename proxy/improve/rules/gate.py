"""The gate: compute a cycle's decision from its trials. `verify` runs the same code on the recorded trials."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from proxy.improve.rules.statistics import LEVEL, PairedComparison, compute_min_pairs
from proxy.improve.rules.trials import MAX_MARGIN, MIN_MARGIN, TaskPart, Trial, get_token_source, get_valid_pairs

VERSIONS = ("foregone-gate/v1", "foregone-gate/v2")
"""Recorded decisions must remain derivable, so changing any rule requires adding a version."""

MAX_USES = 10

GateOutcome = Literal["apply", "observe-only", "cost-limit", "low-evidence", "regression"]


class GateParameters(msgspec.Struct, frozen=True, rename="camel"):
    """All inputs of a decision other than the trials."""

    margin: Annotated[float, msgspec.Meta(ge=MIN_MARGIN, le=MAX_MARGIN)]
    earlier_uses: Annotated[int, msgspec.Meta(ge=0, le=2 * MAX_USES)] = 0
    """The highest number of earlier cycles that used any one of the test tasks."""
    observe_only: bool = True
    token_budget: int | None = None
    tokens_spent: int = 0
    price_spent: float = 0
    parent_is_active: bool = True

    @property
    def level(self) -> float:
        return compute_level(self.earlier_uses)


def compute_level(earlier_uses: int) -> float:
    """Halve the level per use, so that the false-pass probability over all cycles is below 2 * LEVEL."""
    return math.ldexp(LEVEL, -earlier_uses)


class Gate:
    def __init__(self, trials: Sequence[Trial], parameters: GateParameters, version: str = VERSIONS[-1]) -> None:
        self.parameters = parameters
        self._version = version
        self.candidates = list(dict.fromkeys(trial.candidate_id for trial in trials))
        self._trials = trials
        self._validation = {name: self._compare(name, "validation", LEVEL) for name in self.candidates}
        self.picked = self._select_candidate()
        self._test = self._compare(self.picked, "test", parameters.level)
        self._has_one_source = (
            get_token_source([attempt for pair in get_valid_pairs(trials) for attempt in pair]) is not None
        )
        self.verdict, self.why = self._decide_verdict()
        """The outcome when `observe_only` is off, and the name of the rule that matched."""

    @property
    def outcome(self) -> GateOutcome:
        return "observe-only" if self.parameters.observe_only else self.verdict

    @property
    def harmful(self) -> list[str]:
        if self.why in ("out-of-tokens", "mixed-token-sources"):
            return []
        in_validation = [name for name, comparison in self._validation.items() if comparison.shows_harm]
        return in_validation + ([self.picked] if self.picked and self._test.shows_harm else [])

    def report(self) -> dict[str, Any]:
        test, parameters = self._test, self.parameters
        saving = (test.control_price - test.candidate_price) / test.pairs if test.pairs else 0
        has_statistics = self._has_one_source
        return {
            "version": self._version,
            **msgspec.to_builtins(parameters),
            "level": parameters.level,
            "verdict": self.verdict,
            "why": self.why,
            "picked": self.picked,
            "harmful": self.harmful,
            "pairs": test.pairs,
            "voidPairs": sum(not trial.valid and trial.task is not None for trial in self._trials),
            "validation": {
                name: comparison.report() for name, comparison in self._validation.items() if has_statistics
            },
            "test": test.report() if has_statistics else None,
            "breakEvenTasks": math.ceil(parameters.price_spent / saving) if has_statistics and saving > 0 else None,
        }

    def _compare(self, candidate: str | None, part: TaskPart, level: float) -> PairedComparison:
        selected = [trial for trial in self._trials if (trial.candidate_id, trial.part) == (candidate, part)]
        return PairedComparison(get_valid_pairs(selected), self.parameters.margin, level)

    def _select_candidate(self) -> str | None:
        """Select the candidate with the highest success in validation, then the lowest price."""

        def get_sort_key(name: str) -> tuple[float, float, str]:
            comparison = self._validation[name]
            return (
                (comparison.losses - comparison.gains) / comparison.pairs,
                (comparison.candidate_price + 1) / (comparison.control_price + 1),
                name,
            )

        harmless = [
            name for name, comparison in self._validation.items() if comparison.pairs and not comparison.shows_harm
        ]
        return min(harmless, key=get_sort_key, default=None)

    def _decide_verdict(self) -> tuple[GateOutcome, str]:
        parameters, test = self.parameters, self._test
        if parameters.token_budget is not None and parameters.tokens_spent >= parameters.token_budget:
            return "cost-limit", "out-of-tokens"
        if not get_valid_pairs(self._trials):
            return "low-evidence", "no-pairs"
        if not self._has_one_source:
            return "low-evidence", "mixed-token-sources"
        if test.shows_harm or (
            self.picked is None and any(comparison.pairs for comparison in self._validation.values())
        ):
            return "regression", "harm"
        if not parameters.parent_is_active:
            return "low-evidence", "parent-changed"
        if test.pairs < compute_min_pairs(parameters.margin, parameters.level):
            return "low-evidence", "too-few-pairs"
        # If no task can succeed, an edit that stops immediately loses nothing and has the lowest cost.
        if not test.candidate_successes and self._version != "foregone-gate/v1":
            return "low-evidence", "no-success"
        if not test.is_within_margin:
            return "low-evidence", "margin-not-shown"
        if test.succeeds_more:
            return "apply", "higher-success"
        if not test.is_cheaper:
            return "low-evidence", "no-gain-shown"
        if test.candidate_price > test.control_price:
            return "low-evidence", "total-cost-rose"
        return "apply", "lower-cost"
