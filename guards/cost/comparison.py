"""Statistics for comparing the means of two groups of conversations."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, fsum, sqrt
from statistics import NormalDist, fmean

MIN_GROUP_SIZE = 20
CONFIDENCE = 0.95

_MAX_GAP_FACTOR = 7
"""A run without a control that is this many times the mean gap has a probability below 0.001."""


@dataclass(frozen=True, slots=True)
class Saving:
    """Fractions of the control mean; negative if the treated mean is higher."""

    value: float
    low: float
    high: float


def find_holdout_period(is_control: Sequence[bool]) -> slice:
    """Return the range in which the holdout was active: without a leading or trailing gap that is improbably long.

    If too few treated conversations lie between the controls, the mean gap is unknown and the full range is returned.
    """
    controls = [index for index, flag in enumerate(is_control) if flag]
    start, stop = controls[0], controls[-1] + 1
    if stop - start - len(controls) < MIN_GROUP_SIZE:
        return slice(None)
    max_gap = _MAX_GAP_FACTOR * (stop - start) / len(controls)
    return slice(start if start > max_gap else None, stop if len(is_control) - stop > max_gap else None)


def compute_saving(treated: Sequence[float], control: Sequence[float]) -> Saving | None:
    """Return the relative saving with its confidence interval, or None if a group is too small or all zero.

    Costs are skewed, so the interval is computed for the log of the ratio of the means, by the delta method.
    """
    min_size = min(len(treated), len(control))
    if min_size < MIN_GROUP_SIZE or not (any(treated) and any(control)):
        return None
    ratio = fmean(treated) / fmean(control)
    margin = exp(
        _compute_t_quantile(min_size - 1)
        * sqrt(_compute_relative_variance(treated) + _compute_relative_variance(control))
    )
    return Saving(1 - ratio, 1 - ratio * margin, 1 - ratio / margin)


def _compute_relative_variance(values: Sequence[float]) -> float:
    """Return the variance of the mean of `values`, divided by the squared mean."""
    mean = fmean(values)
    return fsum((value / mean - 1) ** 2 for value in values) / (len(values) - 1) / len(values)


def _compute_t_quantile(degrees: int) -> float:
    """Use Fisher's expansion, which is accurate to three decimals for `degrees` of freedom >= 19."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
