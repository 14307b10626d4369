import random

import pytest

from guards.cost.comparison import compute_saving, find_holdout_period


@pytest.mark.parametrize(("controls", "treated"), [(20, 20), (20, 180), (100, 900)])
def test_the_interval_contains_the_true_saving_of_skewed_costs_about_95_times_in_100(controls, treated):
    rng = random.Random(1)

    def sample_costs(count, scale):
        return [scale * rng.lognormvariate(0, 0.8) for _ in range(count)]

    result = [compute_saving(sample_costs(treated, 0.8), sample_costs(controls, 1)) for _ in range(600)]

    assert 0.91 <= sum(saving.low <= 0.2 <= saving.high for saving in result) / len(result) <= 0.98


def test_the_interval_uses_the_t_distribution():
    result = compute_saving([1] * 20, [1, 3] * 10)

    # The control's mean is 2 with a relative error of 0.5 / sqrt(19), and t(0.975, 19) is 2.093.
    assert (result.value, result.low, result.high) == pytest.approx((0.5, 0.3643, 0.6067), abs=1e-4)


@pytest.mark.parametrize(("treated", "control"), [([1] * 500, [2] * 19), ([], [2] * 50), ([1] * 50, [0] * 50)])
def test_too_little_data_returns_none(treated, control):
    assert compute_saving(treated, control) is None


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5])
def test_a_continuous_holdout_rarely_excludes_a_conversation(share):
    rng = random.Random(1)
    assignments = [[rng.random() < share for _ in range(1000)] for _ in range(200)]

    assert sum(assignment[find_holdout_period(assignment)] != assignment for assignment in assignments) <= 2
