import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bench.gate import Effect, simulate_outcomes
from proxy.improve.rules.gate import Gate, GateParameters, compute_level
from proxy.improve.rules.split import compute_min_tasks, select_test_tasks, split_tasks
from proxy.improve.rules.statistics import PairedComparison, compute_lower_bound, compute_min_pairs, compute_p_value
from proxy.improve.rules.trials import AttemptMetrics, Trial


def make_metrics(completion=True, price=1000, source="measured"):
    return AttemptMetrics(completion, 0, 1, price, source, 0, 0, price)


SAME, CHEAPER, COSTLIER = ((make_metrics(), make_metrics(price=price)) for price in (1000, 700, 1500))
LOST, GAINED = (make_metrics(), make_metrics(False, 100)), (make_metrics(False), make_metrics(price=1500))
ESTIMATED = make_metrics(source="estimated"), make_metrics(price=200, source="estimated")


def make_trials(pairs, part="test", name="a"):
    return [
        Trial(name, "domain", "memory", "add", "h", True, part, f"{part}{n}", new, old)
        for n, (old, new) in enumerate(pairs)
    ]


def make_gate(test, validation=(SAME,) * 10, **parameters):
    return Gate(
        make_trials(validation, "validation") + make_trials(test),
        GateParameters(**{"margin": 0.1, "observe_only": False} | parameters),
    )


@pytest.mark.parametrize(
    ("gate", "outcome", "why"),
    [
        (make_gate([CHEAPER] * 29, observe_only=True), "observe-only", "lower-cost"),
        (make_gate([LOST] * 29, token_budget=5, tokens_spent=5), "cost-limit", "out-of-tokens"),
        (make_gate([], []), "low-evidence", "no-pairs"),
        (
            make_gate([LOST] * 29 + [(make_metrics(), make_metrics(source="estimated"))]),
            "low-evidence",
            "mixed-token-sources",
        ),
        (make_gate([CHEAPER] * 28), "low-evidence", "too-few-pairs"),
        (make_gate([CHEAPER] * 29, earlier_uses=1), "low-evidence", "too-few-pairs"),
        (make_gate([CHEAPER] * 29, parent_is_active=False), "low-evidence", "parent-changed"),
        (make_gate([CHEAPER] * 60, [LOST] * 5), "regression", "harm"),
        (make_gate([CHEAPER] * 500 + [LOST] * 5), "regression", "harm"),
        (make_gate([(make_metrics(False), make_metrics(False, 100))] * 29), "low-evidence", "no-success"),
        (make_gate([CHEAPER] * 29), "apply", "lower-cost"),
        (make_gate([ESTIMATED] * 60 + [(ESTIMATED[0], make_metrics(False, 0))], [ESTIMATED]), "apply", "lower-cost"),
        (make_gate([COSTLIER] * 29 + [GAINED] * 6), "apply", "higher-success"),
        (make_gate([COSTLIER] * 29 + [GAINED] * 5), "low-evidence", "no-gain-shown"),
        (make_gate([SAME] * 60), "low-evidence", "no-gain-shown"),
        (make_gate([CHEAPER] * 28 + [LOST]), "low-evidence", "margin-not-shown"),
        (make_gate([CHEAPER] * 59 + [(make_metrics(), make_metrics(price=30_000))]), "low-evidence", "total-cost-rose"),
    ],
)
def test_the_first_matching_rule_decides(gate, outcome, why):
    assert (gate.outcome, gate.why) == (outcome, why)


def test_validation_selects_by_success_then_price_and_lists_harmful_candidates():
    def select_candidate(a, b):
        gate = Gate(make_trials(a, "validation", "a") + make_trials(b, "validation", "b"), GateParameters(0.1))
        return gate.picked, gate.harmful

    assert select_candidate([SAME] * 5, [CHEAPER] * 5) == ("b", [])
    assert select_candidate([COSTLIER] * 5, [CHEAPER] * 4 + [LOST]) == ("a", [])
    assert select_candidate([LOST] * 5, [COSTLIER] * 5) == ("b", ["a"])


def test_break_even_is_the_cycles_price_over_the_saving_of_a_task():
    assert make_gate([CHEAPER] * 29, price_spent=30_000).report()["breakEvenTasks"] == 100


def test_with_no_loss_a_margin_of_a_tenth_takes_29_pairs_and_half_of_it_59():
    assert (compute_min_pairs(0.1, 0.05), compute_min_pairs(0.05, 0.05), compute_min_tasks(0.1)) == (29, 59, 49)


@pytest.mark.parametrize("pairs", [29, 40])
def test_the_chance_of_passing_at_the_margin_is_at_most_the_level_whatever_the_loss_rate(pairs):
    """Enumerates every outcome, so the probability is exact, at loss rates that are not on the test's grid."""
    outcomes = [(gains, losses) for losses in range(pairs + 1) for gains in range(pairs - losses + 1)]
    passing = [
        (g, lost, pairs - g - lost)
        for g, lost in outcomes
        if g - lost > -5 and compute_p_value(-0.1, g, lost, pairs) <= 0.05
    ]
    rates = np.linspace(0.100001, 0.549, 77)
    worst = max(stats.multinomial.pmf(passing, pairs, [rate - 0.1, rate, 1.1 - 2 * rate]).sum() for rate in rates)
    assert 0.04 < worst <= 0.05


@given(st.integers(0, 12), st.integers(0, 12), st.integers(0, 40), st.sampled_from([0.05, 0.1, 0.5]))
def test_the_bound_agrees_with_the_test(gains, losses, ties, margin):
    pairs = gains + losses + ties + 1
    low = compute_lower_bound(gains, losses, pairs, 0.05, margin)
    assert -1 <= low <= (gains - losses) / pairs
    assert (low >= -margin) == (compute_p_value(-margin, gains, losses, pairs) <= 0.05)


def test_cost_is_the_paired_t_test_on_logarithms_at_half_the_level():
    old, new = [900, 5000, 70, 1200, 31_000], [800, 3000, 75, 700, 20_000]
    report = PairedComparison(
        [(make_metrics(price=a), make_metrics(price=b)) for a, b in zip(old, new, strict=True)], 0.1, 0.05
    ).report()
    expected = stats.ttest_rel(np.log1p(new), np.log1p(old)).confidence_interval(0.95)
    assert [report["cost"]["low"], report["cost"]["high"]] == pytest.approx(np.expm1(expected), abs=1e-4)


@pytest.mark.parametrize(
    "pairs", [[LOST], [GAINED], [LOST] * 30, [GAINED] * 30, [(make_metrics(price=0), make_metrics(price=10**9)), SAME]]
)
def test_extreme_samples_have_finite_intervals(pairs):
    report = PairedComparison(pairs, 0.1, 0.05).report()
    assert all(map(math.isfinite, [*report["success"].values(), *(report["cost"] or {}).values()]))


@pytest.mark.parametrize(
    "effect", [Effect(), Effect(success=-0.101, cost=-0.3)], ids=["no-op", "loses-more-than-the-margin"]
)
def test_in_2000_simulated_cycles_a_bad_edit_passes_at_most_5_percent(effect):
    assert simulate_outcomes(effect)["apply"] <= 0.05


def test_a_harmless_saving_can_pass():
    assert simulate_outcomes(Effect(cost=-0.3, agreement=0.9), cycles=200)["apply"] > 0.75


@given(st.sets(st.text(max_size=4), max_size=40), st.sets(st.text(max_size=4), max_size=40))
def test_a_task_keeps_its_part_when_tasks_are_added(first, added):
    before = split_tasks(first, {})
    after = split_tasks(first | added, before)
    assert before.items() <= after.items()
    assert abs(list(after.values()).count("test") - 0.6 * len(after)) <= 1.5


def test_levels_over_any_number_of_cycles_sum_to_a_tenth():
    assert sum(map(compute_level, range(40))) <= 0.1


def test_reused_tasks_are_selected_only_if_they_strengthen_the_test():
    def count_selected(*counts):
        return len(
            select_test_tasks({f"{uses}/{n}": uses for uses, count in enumerate(counts) for n in range(count)}, 0.1)
        )

    assert [
        count_selected(29),
        count_selected(28),
        count_selected(0, 37),
        count_selected(0, 38),
        count_selected(30, 2),
        count_selected(30, 60),
    ] == [
        29,
        0,
        0,
        38,
        30,
        90,
    ]
