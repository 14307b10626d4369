"""A write transaction, in which changes and other statements commit atomically."""

from collections.abc import Sequence
from typing import Any, overload

from ledger.changes import Change, Claim, Content, Event, RetentionUpdate, TurnRow
from ledger.keys import Keys
from ledger.records import Chain, Record
from ledger.storage import tables
from ledger.storage.store import Row, Session


class Transaction:
    """Holds the write lock across all processes, so read-modify-write is safe. Keep it short."""

    def __init__(self, session: Session, keys: Keys, chain: Chain) -> None:
        self.records: list[Record] = []
        self._session = session
        self._keys = keys
        self._chain = chain

    def execute(self, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        return self._session.execute(sql, params)

    @overload
    def apply(self, change: Event) -> Record: ...
    @overload
    def apply(self, change: Claim) -> bool: ...
    @overload
    def apply(self, change: Content | TurnRow | RetentionUpdate) -> None: ...
    def apply(self, change: Change) -> Record | bool | None:
        """Apply `change`. Return the record for an event, and whether it was acquired for a claim."""
        if isinstance(change, Claim):
            return tables.acquire_claims(self, [[change]])[0]
        if isinstance(change, Event):
            record = self._chain.seal(change.name, change.payload, change.payload_json)
            self.records.append(record)
            tables.store_records(self, [record])
            return record
        tables.store_rows(self, self._keys, [change])
        return None
