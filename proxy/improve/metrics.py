"""Probe and compose counters for `/metrics`, read from the store because `improve` runs in another process."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily

from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.improve.store.queries import count_events

_OUTCOMES = ("applied", "observe-only", "cost-limit", "low-evidence", "regression")


@dataclass(frozen=True)
class _CountCollector:
    counts: dict[str, int]

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily("foregone_probes", "Probes in the store.", self.counts["probe/completed"])
        yield CounterMetricFamily("foregone_failed_proposals", "Failed proposals.", self.counts["propose/failed"])
        composes = CounterMetricFamily("foregone_composes", "Compose decisions in the store.", labels=["outcome"])
        for outcome in _OUTCOMES:
            composes.add_metric([outcome], self.counts[outcome])
        yield composes


async def render_metrics(ledger: Ledger) -> bytes:
    """Return no metrics while the store is unavailable, so that the other metrics can report the cause."""
    try:
        return b"" if ledger.problem else generate_latest(_CountCollector(await ledger.read(count_events)))
    except StoreUnavailable:
        return b""
