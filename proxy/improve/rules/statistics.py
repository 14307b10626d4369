"""One-sided tests on paired attempts, for a sample size that is fixed in advance."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from proxy.improve.rules.trials import Pair

LEVEL = 0.05

_GRID_POINTS = 201
_EPSILON = 1e-12
_ALMOST_ONE = 1 - 1e-6
_LOOKAHEAD_PAIRS = 16
_DIGITS = 4


class PairedComparison:
    """`level` is each test's significance level. Higher success and lower cost are each tested at half of it."""

    def __init__(self, pairs: Sequence[Pair], margin: float, level: float) -> None:
        self.pairs = len(pairs)
        self.gains = sum(new.completion and not old.completion for old, new in pairs)
        self.losses = sum(old.completion and not new.completion for old, new in pairs)
        self.candidate_successes = sum(new.completion for _, new in pairs)
        self.control_price = math.fsum(old.price for old, _ in pairs)
        self.candidate_price = math.fsum(new.price for _, new in pairs)
        self._log_ratios = [math.log1p(new.price) - math.log1p(old.price) for old, new in pairs]
        self._margin = margin
        self._level = level

    @property
    def is_within_margin(self) -> bool:
        return self.pairs > 0 and compute_p_value(-self._margin, self.gains, self.losses, self.pairs) <= self._level

    @property
    def shows_harm(self) -> bool:
        """Tested at the constant LEVEL, because a finding of harm applies no edit."""
        return _compute_mcnemar_p_value(self.losses, self.gains) <= LEVEL

    @property
    def succeeds_more(self) -> bool:
        return _compute_mcnemar_p_value(self.gains, self.losses) <= self._level / 2

    @property
    def is_cheaper(self) -> bool:
        return self._cost_interval is not None and self._cost_interval[1] < 0

    def report(self) -> dict[str, Any] | None:
        if not self.pairs:
            return None
        success = self._estimate_success_change()
        return {
            "pairs": self.pairs,
            "gains": self.gains,
            "losses": self.losses,
            "success": success,
            "marginAchieved": max(0.0, -success["low"]),
            "cost": self._estimate_cost_change(),
            "controlPrice": round(self.control_price, 1),
            "candidatePrice": round(self.candidate_price, 1),
            "withinMargin": self.is_within_margin,
            "cheaper": self.is_cheaper,
            "succeedsMore": self.succeeds_more,
            "harmful": self.shows_harm,
        }

    def _estimate_success_change(self) -> dict[str, float]:
        """The change in the success rate. Each bound is one-sided at the level."""
        low = compute_lower_bound(self.gains, self.losses, self.pairs, self._level, self._margin)
        high = -compute_lower_bound(self.losses, self.gains, self.pairs, self._level, self._margin)
        return _round_interval((self.gains - self.losses) / self.pairs, low, high)

    def _estimate_cost_change(self) -> dict[str, float] | None:
        """The change in the price of a typical task (a geometric mean). Each bound is one-sided at half the level."""
        if self._cost_interval is None:
            return None
        # With two or three widely spread pairs, a bound can overflow a float.
        logs = np.minimum([float(np.mean(self._log_ratios)), *self._cost_interval], math.log(1000))
        return _round_interval(*np.expm1(logs))

    @cached_property
    def _cost_interval(self) -> tuple[float, float] | None:
        """The confidence interval of the paired t-test on log prices."""
        if self.pairs < 2:
            return None
        if np.ptp(self._log_ratios) < _EPSILON:
            return self._log_ratios[0], self._log_ratios[0]
        low, high = stats.ttest_1samp(self._log_ratios, 0).confidence_interval(1 - self._level)
        return float(low), float(high)


def _round_interval(estimate: float, low: float, high: float) -> dict[str, float]:
    values = {"estimate": estimate, "low": low, "high": high}
    return {name: round(float(value), _DIGITS) + 0.0 for name, value in values.items()}


@lru_cache(maxsize=4096)
def _compute_mcnemar_p_value(successes: int, failures: int) -> float:
    return float(stats.binomtest(successes, successes + failures, alternative="greater").pvalue) if successes else 1.0


@lru_cache(maxsize=4096)
def compute_p_value(change: float, gains: int, losses: int, pairs: int) -> float:
    """The p-value for "the success rate changed by more than `change`", which SciPy and statsmodels lack for pairs.

    This is the exact unconditional test: outcomes are ranked by Tango's score, and the chance of one at least as good
    is summed, at the worst of the loss rates that `change` allows. The score's usual normal approximation passes a
    harmful edit too often on a few dozen tasks.
    """
    loss_counts = np.arange(pairs + 1)
    required = _find_min_gains(float(_compute_tango_score(change, gains, losses, pairs)), change, pairs)
    loss_rates = np.linspace(max(0, -change), (1 - change) / 2, _GRID_POINTS)
    probabilities = np.asarray(stats.binom.pmf(loss_counts, pairs, loss_rates[:, None]))
    rate, count = np.nonzero(probabilities > _EPSILON)
    gain_rates = np.clip((loss_rates + change) / (1 - loss_rates), 0, 1)
    tail_probabilities = stats.binom.sf(required[count] - 1, pairs - count, gain_rates[rate])
    return float(np.bincount(rate, probabilities[rate, count] * tail_probabilities).max())


def _compute_tango_score(change: float, gains: Any, losses: Any, pairs: int) -> Any:
    linear = (2 * pairs - gains + losses) * change - gains - losses
    root = np.sqrt(np.maximum(linear**2 + 8 * pairs * losses * change * (1 - change), 0))
    variance = pairs * ((root - linear) / (2 * pairs) + change * (1 - change))
    return (gains - losses - pairs * change) / np.sqrt(np.maximum(variance, _EPSILON))


def _find_min_gains(score: float, change: float, pairs: int) -> NDArray[np.int64]:
    """For each number of losses, find the minimum number of gains that reaches `score`, by bisection."""
    losses = np.arange(pairs + 1)
    low, high = np.zeros_like(losses), pairs - losses + 1
    while (undecided := low < high).any():
        middle = (low + high) // 2
        reaches = _compute_tango_score(change, middle, losses, pairs) >= score - 1e-9
        low, high = np.where(undecided & ~reaches, middle + 1, low), np.where(undecided & reaches, middle, high)
    return low


def compute_lower_bound(gains: int, losses: int, pairs: int, level: float, margin: float) -> float:
    """The p-value is not monotonic, so search only on the side of `margin` that the test decided."""

    def compute_excess(change: float) -> float:
        return compute_p_value(change, gains, losses, pairs) - level

    observed = min((gains - losses) / pairs, _ALMOST_ONE)
    low, high = (-margin, observed) if compute_excess(-margin) <= 0 else (-_ALMOST_ONE, -margin)
    return -1.0 if compute_excess(low) > 0 else float(optimize.brentq(compute_excess, low, high, xtol=1e-5))


@lru_cache(maxsize=64)
def compute_min_pairs(margin: float, level: float) -> int:
    """Return the sample size from which the margin is ruled out if both arms have equal outcomes on every task."""
    required = pairs = math.ceil(math.log(level) / math.log1p(-margin))
    while pairs < required + _LOOKAHEAD_PAIRS:
        pairs += 1
        if compute_p_value(-margin, 0, 0, pairs - 1) > level:
            required = pairs
    return required
