"""Token prices: in dollars for reports, and as ratios to one uncached input token for decisions."""

from dataclasses import dataclass

from guards.cost.tokens import Usage

BYTES_PER_TOKEN = 4

_TOKENS_PER_PRICE = 1_000_000


@dataclass(frozen=True, slots=True)
class Prices:
    """In units of one uncached input token."""

    cached: float = 0.1
    cache_write: float = 1
    output: float = 5

    def compute_price(self, input_tokens: float, cached: float, written: float, output: float) -> float:
        """The token counts `cached` and `written` are included in `input_tokens`."""
        uncached = max(0, input_tokens - cached - written)
        return uncached + cached * self.cached + written * self.cache_write + output * self.output

    def compute_miss_price(self, tokens: float) -> float:
        """Return the extra price of writing `tokens` to the cache instead of reading them from it."""
        return tokens * max(0, self.cache_write - self.cached)


UNPRICED_RATIOS = Prices(cached=0.025, cache_write=1.25)
"""For a model with no price. Cheap reads and expensive writes bias every decision toward leaving requests unchanged."""


@dataclass(frozen=True, slots=True)
class CostParts:
    """In dollars. `input` is the uncached input, and `cache_write` covers both cache lifetimes."""

    cache_read: float
    cache_write: float
    input: float
    output: float

    @property
    def total(self) -> float:
        return self.cache_read + self.cache_write + self.input + self.output


@dataclass(frozen=True, slots=True)
class ModelPrices:
    """In dollars per million tokens."""

    input: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    output: float

    def compute_cost(self, usage: Usage) -> CostParts:
        long_writes = min(usage.get("cacheWriteLong", 0), usage["cacheWrite"])
        short_writes = usage["cacheWrite"] - long_writes
        return CostParts(
            cache_read=usage["cached"] * self.cache_read / _TOKENS_PER_PRICE,
            cache_write=(short_writes * self.cache_write + long_writes * self.cache_write_1h) / _TOKENS_PER_PRICE,
            input=max(0, usage["input"] - usage["cached"] - usage["cacheWrite"]) * self.input / _TOKENS_PER_PRICE,
            output=usage["output"] * self.output / _TOKENS_PER_PRICE,
        )

    def to_ratios(self) -> Prices:
        """Return `UNPRICED_RATIOS` if `input` is 0, where the ratios are undefined."""
        if not self.input:
            return UNPRICED_RATIOS
        return Prices(*(round(price / self.input, 9) for price in (self.cache_read, self.cache_write, self.output)))
