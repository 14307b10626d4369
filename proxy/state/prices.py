"""Each model's prices: the `prices` setting, or else the list price."""

import asyncio
import importlib
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from types import ModuleType

from guards.cost.prices import UNPRICED_RATIOS, ModelPrices, Prices
from ledger.events import MAX_MODEL_NAME_LENGTH
from proxy.state.settings import PriceTable, Settings

_CONTEXT_SUFFIX = re.compile(r"\[\d+[km]\]$")
_UNIFORM_PRICES = ModelPrices(input=1, cache_read=1, cache_write=1, cache_write_1h=1, output=1)


class PriceBook:
    """All instances share one catalog and its lookup cache."""

    def __init__(self, settings: Settings) -> None:
        self._tables = {model.lower(): table for model, table in settings.prices.items()}
        ratios = {
            "cached": settings.price_cached,
            "cache_write": settings.price_cache_write,
            "output": settings.price_output,
        }
        self._ratio_overrides = {name: ratio for name, ratio in ratios.items() if ratio is not None}

    @property
    def has_ratio_overrides(self) -> bool:
        return bool(self._ratio_overrides)

    async def load(self) -> None:
        """Wait for the catalog without blocking the event loop."""
        await asyncio.shield(asyncio.wrap_future(start_catalog_import()))

    def find_prices(
        self, model: str, provider_host: str = "", at: datetime | None = None, input_tokens: int = 0
    ) -> ModelPrices | None:
        """Return the prices in force at `at` for a call with `input_tokens`, or None if `model` is unpriced.

        The first call blocks on the catalog import, unless `load` has returned.
        """
        start_catalog_import().result()
        from proxy.state.price_catalog import find_model, get_list_prices

        entry = find_model(_normalize_name(model), provider_host)
        listed = get_list_prices(entry, at or datetime.now(UTC), input_tokens) if entry else None
        table = self._find_table(model) or (self._tables.get(entry.id.lower()) if entry else None)
        return _apply_table(table, listed) if table else listed

    def find_ratios(self, model: str, provider_host: str = "") -> Prices:
        """Return today's ratios, with the `price_*` settings applied. Blocks like `find_prices`."""
        return self._to_ratios(self.find_prices(model, provider_host))

    def get_ratios(self, model: str, provider_host: str = "") -> Prices:
        """Like `find_ratios`, but never blocks: until the catalog is imported, only the settings apply."""
        if start_catalog_import().done():
            return self.find_ratios(model, provider_host)
        table = self._find_table(model)
        return self._to_ratios(_apply_table(table, None) if table and table.cache_read is not None else None)

    def get_unpriced_ratios(self) -> Prices:
        return self._to_ratios(None)

    def _find_table(self, model: str) -> PriceTable | None:
        name = _normalize_name(model)
        return self._tables.get(model.lower()) or self._tables.get(name) or self._tables.get(name.rpartition("/")[2])

    def _to_ratios(self, prices: ModelPrices | None) -> Prices:
        return replace(prices.to_ratios() if prices else UNPRICED_RATIOS, **self._ratio_overrides)


def get_price_book(settings: Settings) -> PriceBook:
    return PriceBook(settings)


@cache
def start_catalog_import() -> Future[ModuleType]:
    """Import the catalog in a background thread, once per process."""
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prices")
    future = executor.submit(importlib.import_module, "proxy.state.price_catalog")
    executor.shutdown(wait=False)
    return future


def _normalize_name(model: str) -> str:
    """Remove a context window suffix, such as Claude Code's `[1m]`."""
    return _CONTEXT_SUFFIX.sub("", model[:MAX_MODEL_NAME_LENGTH].lower())


def _apply_table(table: PriceTable, listed: ModelPrices | None) -> ModelPrices:
    """An omitted cache price keeps its ratio in `listed`, or the ratio 1 if the model has no list price."""
    base = listed if listed and listed.input else _UNIFORM_PRICES
    scale = table.input / base.input
    cache_write = base.cache_write * scale if table.cache_write is None else table.cache_write
    long_write = max(cache_write, base.cache_write_1h * scale)
    return ModelPrices(
        input=table.input,
        cache_read=base.cache_read * scale if table.cache_read is None else table.cache_read,
        cache_write=cache_write,
        cache_write_1h=long_write if table.cache_write_1h is None else table.cache_write_1h,
        output=table.output,
    )
