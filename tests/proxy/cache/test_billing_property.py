"""Foregone adds at most its plan prompt, the text of plans and its renewals to the bill of a random conversation.

The bound does not hold in two cases, which the generator omits. Each can cost one cache miss:
- A step is served without a renewal, and its command ends in the last tenth of the cache's lifetime.
- The proxy is killed during a step that relies on a renewal, whose request is held only in memory.
"""

import random
from itertools import pairwise

import pytest

from tests.support.billing_scenarios import Scenario, Turn, play_both_arms

HARNESSES = [
    ("messages", "last"),
    ("messages", "last-two"),
    ("messages", "last-1h"),
    ("messages", "top-level"),
    ("messages", "none"),
    ("chat", "none"),
    ("chat", "explicit"),
    ("responses", "none"),
    ("responses", "explicit"),
]
MANUAL_THINKING = {"type": "enabled", "budget_tokens": 1024}
THINKING_OPTIONS = [None, {"type": "adaptive"}, MANUAL_THINKING]
STOPPED_PLAN_NOTE_TOKENS = 20


def generate_scenario(rng, dialect, markers):
    thinking = rng.choice(THINKING_OPTIONS) if dialect == "messages" else None
    # Durations are for a lifetime of 300 s, and are scaled to the harness's own.
    scale = 12 if markers == "last-1h" else 1 if dialect == "messages" else 6
    turns = [Turn()]
    for _ in range(11):
        is_step = turns[-1].call_count > 0 and rng.random() < 0.5
        turns.append(
            Turn(
                call_count=1 if is_step else rng.choice([0, 1, 1, 3, 12]),
                seconds=scale * rng.choice([1, 1, 20, 110, 110, 200, 260 if is_step else 280, 400]),
                result_tokens=rng.choice([10, 100, 1000]),
                is_plannable=is_step,
                restarts_proxy=rng.random() < 0.1,
            )
        )
    return Scenario(turns, dialect, markers, context_tokens=40_000, thinking=thinking)


def compute_allowance(scenario, direct, proxied):
    """Return the dollars that Foregone may add.

    The added text is read on each call, and written at the start and wherever the direct arm lost its cache too. A
    renewal's cache writes are not allowed for: they must replace writes that the direct arm made.
    """
    rates = scenario.rates
    write_rate = rates.cache_write_1h if scenario.markers == "last-1h" else rates.cache_write
    prompt_tokens = proxied.charges[0].usage.input - direct.charges[0].usage.input
    added_tokens = prompt_tokens + proxied.plan_tokens + proxied.plan_count * STOPPED_PLAN_NOTE_TOKENS
    miss_count = sum(later.usage.cached < earlier.usage.input for earlier, later in pairwise(direct.charges))
    text_price = added_tokens * (rates.cache_read * len(proxied.model_calls) + write_rate * (1 + miss_count))
    renewal_price = sum(
        charge.usage.input * rates.cache_read + charge.usage.output * rates.output for charge in proxied.renewals
    )
    return (text_price + proxied.plan_tokens * rates.output + renewal_price) / 1e6


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("dialect", "markers"), HARNESSES)
def test_added_cost_is_bounded(tmp_path, dialect, markers, seed):
    scenario = generate_scenario(random.Random(f"{dialect} {markers} {seed}"), dialect, markers)
    direct, proxied = play_both_arms(scenario, tmp_path)
    assert len(proxied.model_calls) + proxied.step_count == len(direct.charges)
    assert len(proxied.renewal_records) == len(proxied.renewals)
    assert proxied.total_usd - direct.total_usd <= compute_allowance(scenario, direct, proxied)
