"""Finding records. A record's position is its index in commit order, over all chains."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from guards import exact_json
from guards.exact_json import Json
from ledger.records import ID_PREFIX
from ledger.storage.store import Session, execute_in
from ledger.storage.tables import RECORDS_PER_PARTITION, SHORT_ID_DIGITS, compute_short_id, get_last_position

_ID_OR_PREFIX = re.compile(f"(?:{ID_PREFIX})?([0-9a-f]{{{SHORT_ID_DIGITS},64}})")
_PAGE_SIZE = 2000


class StoredRecord(NamedTuple):
    position: int
    line: str

    @property
    def record(self) -> Json:
        record: Json = exact_json.loads(self.line)
        return record


class AmbiguousId(LookupError):
    def __init__(self, prefix: str) -> None:
        super().__init__(f"more than one id starts with {prefix}; use a longer prefix")


def list_records_after(
    session: Session, cursor: int, limit: int = 200, *, conversation: str | None = None, events: Sequence[str] = ()
) -> list[StoredRecord]:
    """Return records after `cursor`, oldest first. Positions only increase, so a cursor never misses a record."""
    if len(events) > 1 and conversation is None:
        # One ordered scan of the index for each event, since neither database merges them by itself.
        pages = [list_records_after(session, cursor, limit, events=[event]) for event in events]
        return sorted(stored for page in pages for stored in page)[:limit]
    conditions = ["position > ?"]
    params: list[Any] = [cursor]
    if conversation is not None:
        conditions.append("conversation = ?")
        params.append(conversation)
    if events:
        # The cast keeps the planner on the conversation's index.
        column = "event" if conversation is None else "event || ''"
        conditions.append(f"{column} IN ({','.join('?' * len(events))})")
        params += events
    query = f"SELECT position, line FROM records WHERE {' AND '.join(conditions)} ORDER BY position LIMIT ?"
    return [StoredRecord(*row) for row in session.execute(query, [*params, limit])]


def iter_records(
    session: Session, *, conversation: str | None = None, events: Sequence[str] = ()
) -> Iterator[StoredRecord]:
    cursor = 0
    while page := list_records_after(session, cursor, _PAGE_SIZE, conversation=conversation, events=events):
        yield from page
        cursor = page[-1].position


def find_record(session: Session, id_or_prefix: str) -> StoredRecord | None:
    """Find a record by at least eight digits of its id. Raise AmbiguousId if several ids match."""
    if not (match := _ID_OR_PREFIX.fullmatch(id_or_prefix)):
        return None
    prefix = ID_PREFIX + match[1]
    short_ids = [
        compute_short_id(prefix, start) for start in range(0, get_last_position(session) + 1, RECORDS_PER_PARTITION)
    ]
    rows = execute_in(session, "SELECT position, line FROM records WHERE short_id IN", short_ids)
    matches = [stored for stored in map(StoredRecord._make, rows) if stored.record["id"].startswith(prefix)]
    if len(matches) > 1:
        raise AmbiguousId(id_or_prefix)
    return matches[0] if matches else None


class Filter(NamedTuple):
    event_prefixes: tuple[str, ...] = ()
    conversation: str | None = None


class Feed(NamedTuple):
    records: list[StoredRecord]
    cursor: int
    """The position to resume from. It also skips the records that the filter excluded."""


def read_feed(session: Session, cursor: int, limit: int, record_filter: Filter) -> Feed:
    if (last_position := get_last_position(session)) <= cursor:
        return Feed([], cursor)
    prefixes = record_filter.event_prefixes
    events = [event for event in _iter_event_names(session) if event.startswith(prefixes)] if prefixes else []
    if prefixes and not events:
        return Feed([], last_position)
    records = list_records_after(session, cursor, limit, conversation=record_filter.conversation, events=events)
    return Feed(records, records[-1].position if len(records) == limit else last_position)


def _iter_event_names(session: Session) -> Iterator[str]:
    """Yield the distinct event names with one index seek each, where DISTINCT would scan the index."""
    event = ""
    while event := session.execute("SELECT min(event) FROM records WHERE event > ?", [event])[0][0]:
        yield event
