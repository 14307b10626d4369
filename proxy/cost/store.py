"""Reading the records of a time range from the store."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime, timedelta

from guards.exact_json import Json
from ledger.queries.records import StoredRecord, list_records_after
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from proxy.cost.records import EVENTS
from proxy.pipeline.lru_cache import LruCache

# Positions are in commit order, which differs from `recordedAt` by clock skew and by the length of a store outage.
_MAX_DISORDER = timedelta(hours=1)
_PAGE_SIZE = 2000
_PRECEDING_RECORD_COUNT = 64
_SEEN_CONVERSATION_COUNT = 50_000


def iter_cost_records(session: Session, since: str | None, until: str | None) -> Iterator[Json]:
    """Yield a superset of the range. A conversation that began before it is preceded by its last earlier records."""
    positions = range(get_last_position(session) + 1)

    def find_position(timestamp: str, offset: timedelta) -> int:
        moment = datetime.fromisoformat(timestamp)
        return bisect_left(positions, offset, 1, key=lambda position: _get_record_time(session, position) - moment)

    start = find_position(since, -_MAX_DISORDER) if since else 1
    end = find_position(until, _MAX_DISORDER) if until else len(positions)
    seen: LruCache[str, bool] = LruCache(_SEEN_CONVERSATION_COUNT)
    for stored in _iter_range(session, start, end):
        record = stored.record
        if start > 1 and (conversation := record["payload"].get("conversation")):
            if conversation not in seen:
                yield from _list_preceding_records(session, conversation, start)
            seen.put(conversation, True)
        yield record


def _iter_range(session: Session, start: int, end: int) -> Iterator[StoredRecord]:
    cursor = start - 1
    while cursor < end - 1 and (page := list_records_after(session, cursor, _PAGE_SIZE, events=EVENTS)):
        yield from (stored for stored in page if stored.position < end)
        cursor = page[-1].position


def _get_record_time(session: Session, position: int) -> datetime:
    return datetime.fromisoformat(list_records_after(session, position - 1, 1)[0].record["recordedAt"])


def _list_preceding_records(session: Session, conversation: str, end: int) -> list[Json]:
    # The concatenation keeps the planner on the conversation's index.
    query = (
        "SELECT position, line FROM records WHERE conversation = ? AND position < ?"
        f" AND event || '' IN ({','.join('?' * len(EVENTS))}) ORDER BY position DESC LIMIT ?"
    )
    rows = session.execute(query, [conversation, end, *EVENTS, _PRECEDING_RECORD_COUNT])
    return [StoredRecord(*row).record for row in reversed(rows)]
