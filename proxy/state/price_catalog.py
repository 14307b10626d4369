"""List prices from the data that `genai-prices` bundles. Import this module lazily: it takes 0.3 s."""

import re
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

from genai_prices.data import providers
from genai_prices.data_snapshot import find_provider_by_id
from genai_prices.types import ModelInfo, Provider, TieredPrices

from guards.cost.prices import ModelPrices

_BEDROCK_ID = re.compile(r"(?:[a-z-]+\.)?(?:anthropic|amazon|openai|meta|mistral|deepseek|qwen|moonshotai)\.")


@lru_cache(maxsize=1024)
def find_model(name: str, provider_host: str) -> ModelInfo | None:
    """Return the entry of the provider at `provider_host`, or else of the one that the lowercase `name` implies."""
    url = f"https://{provider_host}/"
    provider = next((provider for provider in providers if re.match(provider.api_pattern, url)), None)
    # A vendor that accepts another vendor's model name maps it to a model of its own, at an unknown price.
    is_alias = provider and provider.model_match and "@" not in name and _find_vendor(name) not in (None, provider)
    return _find_in_provider(provider, name) or (None if is_alias else _find_by_name(name))


def _find_by_name(name: str) -> ModelInfo | None:
    if "/" in name:
        prefix, _, remainder = name.partition("/")
        if provider := find_provider_by_id(providers, prefix):
            return _find_in_provider(provider, remainder) or _find_by_name(remainder)
        return _find_by_name(remainder) or _find_in_provider(_find_vendor(name), name)
    if _BEDROCK_ID.match(name):
        return _find_in_provider(find_provider_by_id(providers, "aws"), name)
    if "@" in name:
        vertex = find_provider_by_id(providers, "google")
        return _find_in_provider(vertex, name) or _find_in_provider(vertex, name.replace("@", "-"))
    # A tag, such as `:free` or Ollama's `:7b`, selects a variant that the vendor's price does not apply to.
    return None if ":" in name else _find_in_provider(_find_vendor(name), name)


def _find_vendor(name: str) -> Provider | None:
    return next((each for each in providers if each.model_match and each.model_match.is_match(name)), None)


def _find_in_provider(provider: Provider | None, name: str) -> ModelInfo | None:
    return provider.find_model(name, all_providers=providers) if provider else None


def get_list_prices(model: ModelInfo, at: datetime, input_tokens: int) -> ModelPrices | None:
    """Return None for an entry without token prices. Cache tokens without a price of their own are billed as input."""
    prices = model.get_prices(at)
    if not prices.input_mtok or not prices.output_mtok:
        return None
    cache_read = prices.input_mtok if prices.cache_read_mtok is None else prices.cache_read_mtok
    cache_write = prices.cache_write_mtok or prices.input_mtok
    return ModelPrices(
        input=_select_tier(prices.input_mtok, input_tokens),
        cache_read=_select_tier(cache_read, input_tokens),
        cache_write=_select_tier(cache_write, input_tokens),
        cache_write_1h=_select_tier(prices.cache_write_1h_mtok or cache_write, input_tokens),
        output=_select_tier(prices.output_mtok, input_tokens),
    )


def _select_tier(price: Decimal | TieredPrices, input_tokens: int) -> float:
    if isinstance(price, TieredPrices):
        return float(next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base))
    return float(price)
