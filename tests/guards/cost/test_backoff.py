"""Back-off in a seeded simulation that computes prices per call, independently of the rule's own estimate."""

import random
from datetime import UTC, datetime

import pytest

from guards.cost.backoff import WINDOW, compute_backoff_state
from guards.cost.prices import Prices
from guards.cost.usage import ConversationUsage

PRICES = Prices()
PROMPT_TOKENS, STEP_TOKENS, REPLY_TOKENS = 250, 100, 100
SHAPES = {
    "one call": (1500, 1, 1),
    "short": (1500, 2, 4),
    "chat": (2000, 5, 20),
    "coding": (8000, 20, 80),
}
"""The first request's token count, and the minimum and maximum turn counts."""


def simulate_conversation(
    number,
    initial_tokens,
    turns,
    is_planning,
    writes_plans=False,
    has_cache=True,
    reports_usage=True,
    answers=1,
    batches=False,
):
    """Return the usage totals and the exact price.

    Every third turn is served as a step if `writes_plans`. Otherwise it joins the previous reply if `batches`.
    """
    has_steps = is_planning and writes_plans
    provider_turns = [turn for turn in range(turns) if not ((has_steps or batches) and turn % 3 == 1)]
    sizes = [initial_tokens + 500 * turn + PROMPT_TOKENS * is_planning for turn in provider_turns]
    steps = (turns - len(provider_turns)) * has_steps
    usage = sum(sizes), sum(sizes[:-1]) * has_cache, 0, REPLY_TOKENS * (turns - steps) + STEP_TOKENS * steps
    timestamp = datetime.fromtimestamp(10 * number, UTC).isoformat()
    totals = ConversationUsage(
        *(f"conv-{number}", "planning" if is_planning else "backoff", timestamp, timestamp),
        *(len(provider_turns), 0, len(provider_turns) * reports_usage, answers),
        *(amount * reports_usage for amount in usage),
        *(4 * sum(sizes), 4 * PROMPT_TOKENS * is_planning * len(provider_turns), 4 * STEP_TOKENS * steps, steps),
        tool_calls=turns - steps,
        tool_replies=len(provider_turns),
        planned_steps=steps,
    )
    return totals, PRICES.compute_price(*usage)


def run_simulation(count, shape, seed=0, plans_from=None, plans_until=None, **provider):
    """For each conversation: whether it was asked for plans, its price, and its price going direct."""
    rng, (initial_tokens, *turns), history, outcomes = random.Random(seed), SHAPES[shape], [], []
    for number in range(count):
        state = compute_backoff_state(history[:WINDOW], PRICES, 10 * number)
        is_planning = not state.needs_baseline and (state.decision != "backed-off" or state.trial_follows is not None)
        writes_plans = plans_from is not None and plans_from <= number < (plans_until or count)
        task = number, int(initial_tokens * rng.uniform(0.7, 1.5)), rng.randint(*turns)
        totals, price = simulate_conversation(*task, is_planning, writes_plans, **provider)
        history.insert(0, totals)
        outcomes.append((is_planning, price, simulate_conversation(*task, False, **provider)[1]))
    return outcomes


def compute_overhead(outcomes):
    return sum(price for _, price, _ in outcomes) / sum(direct for _, _, direct in outcomes) - 1


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "provider", [{}, {"has_cache": False}, {"reports_usage": False}], ids=["default", "no cache", "no usage"]
)
def test_a_model_that_never_plans_costs_under_1_percent_more_in_any_100_conversations(shape, provider):
    for seed in range(2):
        outcomes = run_simulation(220, shape, seed, **provider)

        assert 0 < max(compute_overhead(outcomes[start : start + 100]) for start in range(121)) < 0.01
        assert any(is_planning for is_planning, _, _ in outcomes[20:])


@pytest.mark.parametrize("shape", ["short", "chat", "coding"])
def test_the_bound_holds_where_a_conversation_ends_without_an_answer(shape):
    assert compute_overhead(run_simulation(100, shape, answers=0)) < 0.01


@pytest.mark.parametrize(("shape", "max_delay"), [("coding", 10), ("chat", 40)])
def test_a_model_that_starts_to_plan_is_detected(shape, max_delay):
    outcomes = run_simulation(160, shape, plans_from=100)

    assert sum(is_planning for is_planning, _, _ in outcomes[:100]) <= 20
    assert all(is_planning for is_planning, _, _ in outcomes[100 + max_delay :])
    assert compute_overhead(outcomes[100 + max_delay :]) < -0.05


def test_a_model_that_stops_planning_is_detected():
    outcomes = run_simulation(150, "coding", plans_from=0, plans_until=50)

    # Conversation 20 passes through, to measure how many calls the model batches.
    assert [number for number, (is_planning, _, _) in enumerate(outcomes[:50]) if not is_planning] == [20]
    assert sum(is_planning for is_planning, _, _ in outcomes[70:]) <= 9


@pytest.mark.parametrize("shape", ["chat", "coding"])
def test_a_model_that_writes_plans_instead_of_batches_is_backed_off(shape):
    outcomes = run_simulation(200, shape, plans_from=0, batches=True)

    assert sum(is_planning for is_planning, _, _ in outcomes[30:]) <= 17
    assert 0 < compute_overhead(outcomes) < 0.01


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ({}, "paying"),
        ({"lost_cache_tokens": 20_000}, "backed-off"),
        ({"step_renewal_tokens": 150_000}, "backed-off"),
        ({"planned_steps": 40, "plan_bytes": 4 * STEP_TOKENS * 40}, "backed-off"),
    ],
    ids=["no loss", "lost cache", "renewals before steps", "steps that never ran"],
)
def test_served_steps_pay_only_if_they_cover_their_losses(losses, expected):
    usage = simulate_conversation(0, 8000, 24, is_planning=True, writes_plans=True)[0]._replace(**losses)

    assert compute_backoff_state([usage] * 20, PRICES, now=0).decision == expected


def test_a_trial_waits_until_its_budget_covers_the_shared_prefix():
    trial, _ = simulate_conversation(0, 30_000, 5, is_planning=True)
    direct, direct_price = simulate_conversation(0, 30_000, 5, is_planning=False)

    def count_conversations_before_trial(shared_tokens):
        usage = direct._replace(shared_prefix_tokens=shared_tokens)
        states = (compute_backoff_state([usage] * count + [trial] * 10, PRICES, 0) for count in range(WINDOW))
        return next(count for count, state in enumerate(states) if state.trial_follows)

    assert count_conversations_before_trial(0) == 9
    assert count_conversations_before_trial(28_000) == pytest.approx(0.9 * 28_000 / (0.004 * direct_price), abs=3)


def test_in_progress_and_refused_conversations_are_not_failures():
    in_progress = [simulate_conversation(0, 1500, 5, is_planning=True, answers=0)[0]] * 200
    refused = [usage._replace(failed_calls=usage.calls, measured_calls=0) for usage in in_progress]

    assert compute_backoff_state(in_progress, PRICES, now=30).decision == "trying"
    assert compute_backoff_state(in_progress, PRICES, now=3600).decision == "backed-off"
    assert compute_backoff_state(refused, PRICES, now=3600).decision == "trying"
