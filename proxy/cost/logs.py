"""Adding the records of logs and exports to a report. Nothing is verified, so no secret or key is needed."""

import heapq
from collections.abc import Callable, Iterable, Iterator

from guards.exact_json import Json
from ledger.verification.sources import Corruption, ScanResult
from proxy.cost.records import EVENTS
from proxy.cost.report import CostAccumulator
from proxy.pipeline.lru_cache import LruCache
from proxy.system.errors import CommandError

_RECENT_ID_COUNT = 50_000


def add_logs(accumulator: CostAccumulator, logs: Iterable[Iterable[ScanResult]], warn: Callable[[str], None]) -> None:
    """Merge `logs` by time, because a conversation can move between replicas. Where they overlap, count once."""
    recent_ids: LruCache[str, bool] = LruCache(_RECENT_ID_COUNT)
    record_count = 0
    for _, location, record in heapq.merge(*(_iter_timed_records(log, warn) for log in logs), key=lambda each: each[0]):
        record_count += 1
        if record.get("event") not in EVENTS or (record_id := str(record.get("id"))) in recent_ids:
            continue
        try:
            accumulator.add_record(record)
        except ValueError as error:
            warn(f"{location}: skipped, as the record is invalid: {error}")
        else:
            recent_ids.put(record_id, True)
    if not record_count:
        raise CommandError("no records were found; expected one JSON record per line")


def _iter_timed_records(log: Iterable[ScanResult], warn: Callable[[str], None]) -> Iterator[tuple[str, str, Json]]:
    for location, value in log:
        if isinstance(value, Corruption):
            warn(f"{location}: skipped, as {value.value}")
        else:
            yield str(value.get("recordedAt", "")), location, value
