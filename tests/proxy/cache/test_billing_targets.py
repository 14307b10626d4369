"""The price through Foregone as a share of the direct price, under the providers' published cache rules."""

import pytest

from tests.support.billing_scenarios import Scenario, Turn, play_both_arms

STEP = Turn(is_plannable=True)


def test_planned_commands_that_together_outlast_the_cache(tmp_path):
    slow_step = Turn(seconds=110, is_plannable=True)
    scenario = Scenario([Turn(), Turn(seconds=110), slow_step, slow_step], context_tokens=150_000)
    direct, proxied = play_both_arms(scenario, tmp_path)
    assert all(charge.usage.cached > 150_000 for charge in direct.charges[1:])
    assert proxied.step_count == 2
    assert proxied.warm_usd / direct.warm_usd <= 1.02


def test_a_step_after_12_parallel_calls_with_markers_on_the_last_two_messages(tmp_path):
    scenario = Scenario([Turn(), Turn(call_count=12), STEP], markers="last-two", context_tokens=150_000)
    direct, proxied = play_both_arms(scenario, tmp_path)
    assert all(charge.usage.cached > 150_000 for charge in direct.charges[1:])
    assert proxied.step_count == 1
    assert proxied.warm_usd / direct.warm_usd <= 1.02


@pytest.mark.parametrize("dialect", ["chat", "responses"])
def test_folded_results_with_explicit_openai_breakpoints(tmp_path, dialect):
    scenario = Scenario([Turn(), Turn(), STEP, STEP, Turn(), STEP], dialect, "explicit", context_tokens=50_000)
    direct, proxied = play_both_arms(scenario, tmp_path)
    assert all(charge.usage.cached > 50_000 for charge in direct.charges[1:])
    assert proxied.step_count == 3
    assert proxied.warm_usd / direct.warm_usd <= 1.02


def test_a_tool_that_runs_for_11_minutes(tmp_path):
    direct, proxied = play_both_arms(Scenario([Turn(), Turn(seconds=660)], context_tokens=100_000), tmp_path)
    assert direct.charges[-1].usage.cached == 0
    assert proxied.model_calls[-1].usage.cached > 100_000
    assert proxied.warm_usd / direct.warm_usd <= 0.45


def test_20_turns_without_breakpoints(tmp_path):
    scenario = Scenario([Turn(result_tokens=1000)] * 19, markers="none", context_tokens=10_000)
    direct, proxied = play_both_arms(scenario, tmp_path)
    assert [charge.usage.cached for charge in direct.charges] == [0] * 20
    assert proxied.total_usd / direct.total_usd <= 0.3


@pytest.mark.timeout(900)
def test_a_model_that_never_plans(tmp_path):
    """Back-off writes the shared tools a second time, so the share depends on the price of the conversations."""
    scenario = Scenario([Turn(result_tokens=8000)] * 3, context_tokens=200, tool_tokens=28_000, conversation_count=100)
    direct, proxied = play_both_arms(scenario, tmp_path)
    assert all(charge.usage.cached > 28_000 for charge in direct.charges[1:])
    assert proxied.total_usd / direct.total_usd <= 1.02
