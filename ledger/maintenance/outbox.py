"""Webhook cursors. The records are the queue, so the `outbox` table holds only each receiver's last position."""

from collections.abc import Sequence

from ledger.queries.records import StoredRecord
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from ledger.storage.transaction import Transaction


def create_cursor(transaction: Transaction, receiver: str) -> None:
    """Start a new receiver at the last record. An existing cursor is unchanged."""
    row = [receiver, get_last_position(transaction)]
    transaction.execute("INSERT INTO outbox VALUES (?, ?) ON CONFLICT DO NOTHING", row)


def get_cursor(session: Session, receiver: str) -> int | None:
    rows = session.execute("SELECT delivered FROM outbox WHERE receiver = ?", [receiver])
    return rows[0][0] if rows else None


def advance_cursor(transaction: Transaction, receiver: str, position: int) -> None:
    query = "UPDATE outbox SET delivered = ? WHERE receiver = ? AND delivered < ?"
    transaction.execute(query, [position, receiver, position])


def list_matching_records(session: Session, cursor: int, patterns: Sequence[str], limit: int) -> list[StoredRecord]:
    """Return the records after `cursor` whose event matches one of `patterns`, in which `*` is a wildcard."""
    condition = " OR ".join(["event LIKE ?"] * len(patterns)) or "1 = 0"
    query = f"SELECT position, line FROM records WHERE position > ? AND ({condition}) ORDER BY position LIMIT ?"
    rows = session.execute(query, [cursor, *(pattern.replace("*", "%") for pattern in patterns), limit])
    return list(map(StoredRecord._make, rows))
