"""The cost counters of `/metrics`.

They are read from the store at each scrape. That keeps pricing off the request path, and a cache miss can only be
classified from all of a conversation's calls, which several replicas may have served.
"""

import asyncio
from collections.abc import Iterator

import structlog
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily

from guards.exact_json import Json
from ledger.storage.store import StoreUnavailable, escape_text
from proxy.admin.cost_api import IncrementalCostReport
from proxy.admin.replies import ApiError, Backend

_UPDATE_TIMEOUT_SECONDS = 5
_DOLLAR_COUNTERS = {
    "parts": ("foregone_cost_usd", "Dollars at list prices, without unpriced calls.", "part"),
    "misses": ("foregone_cache_miss_usd", "The part cache_miss of foregone_cost_usd_total.", "cause"),
    "foregone": ("foregone_overhead_usd", "Foregone's own spending, included in foregone_cost_usd_total.", "kind"),
}
_CALL_COUNTERS = {
    "renewal_calls": ("foregone_cache_renewals", "Requests that Foregone sent to renew the provider's cache."),
    "unpriced_calls": ("foregone_unpriced_calls", "Calls to a model with no price, which no dollar counter includes."),
}

log = structlog.get_logger()


class CostMetrics:
    def __init__(self, service: Backend, since: str) -> None:
        self._ledger = service.ledger
        self._report = IncrementalCostReport(service, "harness", since, None)
        self._update_task: asyncio.Task[None] | None = None
        self._rows: list[Json] = []
        self._maxima: dict[tuple[str, str, str], float] = {}

    async def render(self) -> bytes:
        """Repeat the previous values while the store is slow or unavailable. A slow update continues."""
        if not self._ledger.problem:
            if self._update_task is None or self._update_task.done():
                self._update_task = asyncio.create_task(self._update_rows())
            await asyncio.wait([self._update_task], timeout=_UPDATE_TIMEOUT_SECONDS)
        return generate_latest(self)

    async def _update_rows(self) -> None:
        try:
            self._rows = (await self._report.load())["rows"]
        except (StoreUnavailable, ApiError) as error:
            log.warning("the cost metrics were not updated", problem=str(error))

    def collect(self) -> Iterator[CounterMetricFamily]:
        rows = {escape_text(row["key"] or ""): row for row in self._rows}
        for section, (name, description, label) in _DOLLAR_COUNTERS.items():
            family = CounterMetricFamily(name, description, labels=["harness", label])
            for harness, row in rows.items():
                for part, usd in row[section].items():
                    family.add_metric([harness, part], self._clamp_to_maximum((section, harness, part), usd))
            yield family
        for field, (name, description) in _CALL_COUNTERS.items():
            family = CounterMetricFamily(name, description, labels=["harness"])
            for harness, row in rows.items():
                family.add_metric([harness], row[field])
            yield family

    def _clamp_to_maximum(self, series: tuple[str, str, str], usd: float) -> float:
        """A `view/trimmed` record moves dollars between causes, and Prometheus would read a decrease as a restart."""
        self._maxima[series] = max(usd, self._maxima.get(series, 0))
        return self._maxima[series]
