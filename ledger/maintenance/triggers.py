"""Triggers: requests for background work, deduplicated by key."""

import time
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ledger.changes import Event
from ledger.keys import Keys
from ledger.storage.sealed import seal, unseal
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from ledger.storage.transaction import Transaction

if TYPE_CHECKING:
    from ledger.writer.ledger import Ledger


@dataclass(frozen=True, slots=True)
class Trigger:
    """`source` and `kind` are recorded in plaintext. `key` and `detail` are encrypted."""

    key: str
    source: str
    kind: str
    detail: dict[str, Any] = field(default_factory=dict)


def store_trigger(transaction: Transaction, keys: Keys, trigger: Trigger) -> bool:
    """Return False if a trigger with the same key was already stored."""
    key = _compute_key_digest(keys, trigger)
    row = [key, get_last_position(transaction), time.time(), seal(keys, key, asdict(trigger))]
    if not transaction.execute("INSERT INTO triggers VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1", row):
        return False
    transaction.apply(Event("trigger/stored", {"key": key, "source": trigger.source, "kind": trigger.kind}))
    return True


def list_pending_triggers(session: Session, keys: Keys, limit: int = 100) -> list[Trigger]:
    """Return up to `limit` unconsumed triggers, oldest first."""
    rows = session.execute(
        "SELECT key, sealed FROM triggers WHERE sealed IS NOT NULL ORDER BY position LIMIT ?", [limit]
    )
    return [Trigger(**unseal(keys, key, sealed)) for key, sealed in rows]


def consume_trigger(transaction: Transaction, keys: Keys, trigger: Trigger) -> bool:
    """Consume `trigger`. Return False if it was already consumed."""
    query = "UPDATE triggers SET sealed = NULL WHERE key = ? AND sealed IS NOT NULL RETURNING 1"
    return bool(transaction.execute(query, [_compute_key_digest(keys, trigger)]))


async def prune_triggers(ledger: Ledger, cutoff: float) -> None:
    if await ledger.read(lambda store: store.execute("SELECT 1 FROM triggers WHERE stored_at < ? LIMIT 1", [cutoff])):
        await ledger.transact(lambda store: store.execute("DELETE FROM triggers WHERE stored_at < ?", [cutoff]))


def _compute_key_digest(keys: Keys, trigger: Trigger) -> str:
    return keys.compute_digest("trigger", trigger.key.encode(errors="surrogatepass"))
