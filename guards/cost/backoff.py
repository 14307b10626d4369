"""Back-off decides whether new conversations of one harness and model get the plan prompt.

The prompt adds tokens to every call. If plans do not recover that cost, the loss is limited to 0.4% of the price of
100 conversations for the initial sample, and 0.4% of all later conversations for trials.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median_low
from typing import Literal

from guards.cost.prices import Prices
from guards.cost.usage import ConversationUsage
from guards.reasons import Mode

WINDOW = 500
"""The number of most recent conversations that the decision uses."""

_LOSS_BUDGET = 0.004
_INITIAL_CONVERSATIONS = 100
_MIN_SAMPLE_SIZE = 3
_MAX_SAMPLE_SIZE_WITHOUT_STEPS = 10
_MAX_SAMPLE_SIZE = 20
_MIN_TRIAL_INTERVAL = 9
_BASELINE_REPLIES = 30
_MAX_BASELINE_CONVERSATIONS = 5


@dataclass(frozen=True, slots=True)
class BackoffState:
    decision: Literal["trying", "paying", "backed-off"]
    reason: str
    trial_follows: str | None = None
    """If a trial is due, the conversation id of the previous trial."""
    needs_baseline: bool = False
    """Plans appear to pay, but too few conversations without plans show how many calls the model batches."""


UNTRIED = BackoffState("trying", "No conversation that was asked for plans has finished yet.")


def compute_backoff_state(newest_first: Sequence[ConversationUsage], prices: Prices, now: float) -> BackoffState:
    billed = [usage.with_estimated_usage() for usage in newest_first if usage.paid_calls > 0]
    baseline = [usage for usage in billed if usage.mode != Mode.PLANNING]
    skipped_share = _estimate_skipped_share([usage for usage in billed if usage.mode == Mode.PLANNING], baseline)
    planning = [(usage, usage.estimate_gain(prices, skipped_share)) for usage in billed if usage.mode == Mode.PLANNING]
    sample = [(usage, gain) for usage, gain in planning if gain > 0 or not usage.is_in_progress(now)][:_MAX_SAMPLE_SIZE]
    if not sample:
        return UNTRIED
    gains, step_count = [gain for _, gain in sample], sum(usage.substitutions for usage, _ in sample)
    summary = f"Conversations evaluated: {len(sample)}; steps served in them: {step_count:,}."
    # Prefix sums start at the newest, so one profitable trial outweighs any number of earlier losses.
    if max(accumulate(gains)) > 0:
        needs_baseline = len(sample) == _MAX_SAMPLE_SIZE and _is_baseline_too_small(baseline)
        reason = f"Recent plans are estimated to pay for the instruction. {summary}"
        return BackoffState("paying", reason, needs_baseline=needs_baseline)
    allowance = (
        _LOSS_BUDGET * _INITIAL_CONVERSATIONS * median_low(usage.compute_price(prices) + gain for usage, gain in sample)
    )
    if _is_sample_too_small(gains, step_count, allowance):
        return BackoffState("trying", f"The sample is too small to decide. {summary}")
    is_due = _is_trial_due(billed, -fmean(gains), -sum(gain for _, gain in planning), prices)
    reason = f"Plans have not paid for the instruction, so only trial conversations are asked for plans. {summary}"
    return BackoffState("backed-off", reason, planning[0][0].id if is_due else None)


def _estimate_skipped_share(planning: list[ConversationUsage], baseline: list[ConversationUsage]) -> float:
    """Return the fraction of served steps that saved a reply, given the calls per reply in `baseline`.

    It is 1 for a model that never batches calls, and 0 for one that writes plans instead of batches.
    """
    sample = [usage for usage in planning if usage.substitutions > 0 and usage.tool_replies][:_MAX_SAMPLE_SIZE]
    baseline_replies = sum(usage.tool_replies for usage in baseline)
    if not sample or not baseline_replies:
        return 1
    batch_size = sum(usage.tool_calls for usage in baseline) / baseline_replies
    step_count = sum(usage.substitutions for usage in sample)
    direct_replies = (sum(usage.tool_calls for usage in sample) + step_count) / batch_size
    return min(1, max(0, (direct_replies - sum(usage.tool_replies for usage in sample)) / step_count))


def _is_baseline_too_small(baseline: list[ConversationUsage]) -> bool:
    return (
        len(baseline) < _MAX_BASELINE_CONVERSATIONS
        and sum(usage.tool_replies for usage in baseline) < _BASELINE_REPLIES
    )


def _is_sample_too_small(gains: list[float], step_count: int, allowance: float) -> bool:
    """A model with served steps gets a larger sample before back-off."""
    if step_count:
        return len(gains) < _MAX_SAMPLE_SIZE
    return len(gains) < _MIN_SAMPLE_SIZE or (
        len(gains) < _MAX_SAMPLE_SIZE_WITHOUT_STEPS and -sum(gains) - fmean(gains) <= allowance
    )


def _is_trial_due(billed: list[ConversationUsage], mean_loss: float, total_loss: float, prices: Prices) -> bool:
    """The budget since the last trial must cover the next one, and the window's budget must cover all trials.

    The plan prompt changes the start of a request, so a trial writes the prefix that other conversations read from the
    cache. That price is no part of a gain, because consecutive planning conversations share their own prefix.
    """
    trial_index = next(index for index, usage in enumerate(billed) if usage.mode == Mode.PLANNING)
    if trial_index < _MIN_TRIAL_INTERVAL:
        return False
    shared_tokens = fmean(usage.shared_prefix_tokens for usage in billed[:trial_index])
    trial_price = mean_loss + prices.compute_miss_price(shared_tokens)
    costs = [usage.compute_price(prices) for usage in billed]
    interval_budget = _LOSS_BUDGET * sum(costs[:trial_index])
    window_budget = 2 * _LOSS_BUDGET * (sum(costs) - total_loss)
    return trial_price <= interval_budget and total_loss + trial_price <= window_budget
