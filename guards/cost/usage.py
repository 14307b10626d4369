"""The token usage and price of one conversation, from the ledger's totals."""

from datetime import datetime
from typing import NamedTuple

from guards.cost.prices import BYTES_PER_TOKEN, ModelPrices, Prices
from guards.cost.tokens import Usage
from guards.reasons import Mode

COMPARED_MODES = (Mode.PLANNING, Mode.HOLDOUT, Mode.BACKOFF, Mode.REFUSED)
"""The modes of conversations that were eligible for plans. Back-off and the holdout report ignore all others.

A `refused` conversation is a planning conversation whose plan prompt the provider rejected.
"""

_MAX_IN_PROGRESS_CALLS = 40
_MIN_IDLE_SECONDS, _MAX_IDLE_SECONDS = 60, 600


class ConversationUsage(NamedTuple):
    """The fields are columns of the store's `conversations` table."""

    id: str
    mode: str | None
    started_at: str
    last_at: str
    calls: int
    failed_calls: int
    measured_calls: int
    answers: int
    input_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int
    request_bytes: int
    added_bytes: int
    plan_bytes: int
    substitutions: int
    provider: str | None = None
    long_write_tokens: int = 0
    """The part of `cache_write_tokens` with the extended lifetime."""
    tool_calls: int = 0
    tool_replies: int = 0
    """The number of provider replies that contain those `tool_calls`."""
    planned_steps: int = 0
    renewal_tokens: int = 0
    """The part of `input_tokens` that cache renewals sent."""
    step_renewal_tokens: int = 0
    """The part of `renewal_tokens` that served steps made necessary."""
    shared_prefix_tokens: int = 0
    lost_cache_tokens: int = 0

    @property
    def paid_calls(self) -> int:
        return self.calls - self.failed_calls

    @property
    def is_measured(self) -> bool:
        return self.input_tokens > 0 and self.measured_calls >= max(1, self.paid_calls)

    def is_in_progress(self, now: float) -> bool:
        """Return whether it is too early to evaluate the conversation. Plans usually follow several read-only turns."""
        if self.answers or self.calls >= _MAX_IN_PROGRESS_CALLS:
            return False
        start, last = (datetime.fromisoformat(timestamp).timestamp() for timestamp in (self.started_at, self.last_at))
        return now - last < min(max(2 * (last - start), _MIN_IDLE_SECONDS), _MAX_IDLE_SECONDS)

    def compute_price(self, prices: Prices) -> float:
        return prices.compute_price(self.input_tokens, self.cached_tokens, self.cache_write_tokens, self.output_tokens)

    def compute_usd(self, prices: ModelPrices) -> float:
        usage = Usage(
            input=self.input_tokens,
            cached=self.cached_tokens,
            cacheWrite=self.cache_write_tokens,
            cacheWriteLong=self.long_write_tokens,
            output=self.output_tokens,
        )
        return prices.compute_cost(usage).total

    def with_estimated_usage(self) -> ConversationUsage:
        """Fill in unreported token counts, assuming linear history growth and an ideal prompt cache."""
        if self.is_measured:
            return self
        input_tokens = self.request_bytes * self.paid_calls // (self.calls * BYTES_PER_TOKEN) + 1
        cached = input_tokens - 2 * input_tokens // (self.paid_calls + 1)
        output = self.plan_bytes // BYTES_PER_TOKEN
        return self._replace(
            input_tokens=input_tokens,
            cached_tokens=cached,
            cache_write_tokens=0,
            output_tokens=output,
            renewal_tokens=0,
        )

    def estimate_gain(self, prices: Prices, skipped_share: float) -> float:
        """Estimate what served steps saved, minus the price of the plan prompt, the plans and the cache they lost.

        `skipped_share` is the fraction of served steps that replaced a provider call. Such a call is priced at one
        read of the history plus its output, because the next call reads its new input anyway.
        """
        read_price = prices.cached if self.cached_tokens else 1
        plan_tokens = self.plan_bytes / BYTES_PER_TOKEN
        history_tokens = (self.input_tokens - self.renewal_tokens) / self.paid_calls
        reply_tokens = max(0, self.output_tokens - plan_tokens) / self.paid_calls
        step_tokens = plan_tokens / max(self.planned_steps, self.substitutions, 1)
        skipped_call_price = history_tokens * read_price + reply_tokens * prices.output
        batched_call_price = min(step_tokens, reply_tokens) * prices.output
        saving = self.substitutions * (skipped_share * skipped_call_price + (1 - skipped_share) * batched_call_price)

        input_rate = (self.compute_price(prices) - self.output_tokens * prices.output) / self.input_tokens
        # The instruction follows the shared prefix, so each conversation writes it, however low its mean rate is.
        min_prompt_rate = (prices.cache_write if self.cache_write_tokens else 1) + read_price * (self.paid_calls - 1)
        prompt_rate = max(min_prompt_rate, input_rate * self.paid_calls)
        prompt_price = self.added_bytes / BYTES_PER_TOKEN / self.calls * prompt_rate
        # A step that never ran stays in the history, on average for half of the calls.
        unserved_tokens = plan_tokens - step_tokens * self.substitutions
        plan_price = plan_tokens * prices.output + unserved_tokens * input_rate * self.paid_calls / 2
        cache_price = prices.compute_miss_price(self.lost_cache_tokens) + self.step_renewal_tokens * prices.cached
        return saving - prompt_price - plan_price - cache_price
