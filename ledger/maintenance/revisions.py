"""Applied revisions, which the pipeline reads and the improvement loop writes."""

from typing import NamedTuple

from guards.plans.revision import Revision
from ledger.changes import Event
from ledger.keys import Keys
from ledger.records import Record
from ledger.storage.sealed import seal, unseal
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from ledger.storage.transaction import Transaction

IN_SCOPE = "project = ? AND harness = ? AND model = ?"


class Scope(NamedTuple):
    """The context in which evidence is valid. A revision or an experience applies only within its scope."""

    project: str
    harness: str
    model: str


def get_active_revision(session: Session, keys: Keys, scope: Scope) -> Revision:
    query = (
        f"SELECT id, sealed FROM revisions WHERE {IN_SCOPE} AND rolled_back_at IS NULL ORDER BY position DESC LIMIT 1"
    )
    rows = session.execute(query, scope)
    return Revision(**unseal(keys, *rows[0])) if rows else Revision()


def find_revision(session: Session, keys: Keys, revision_id: str) -> Revision | None:
    """Return the revision with `revision_id`, where `default` is the unedited revision."""
    if revision_id in ("default", Revision().id):
        return Revision()
    rows = session.execute("SELECT id, sealed FROM revisions WHERE id = ? LIMIT 1", [revision_id])
    return Revision(**unseal(keys, *rows[0])) if rows else None


def push_revision(transaction: Transaction, keys: Keys, scope: Scope, revision: Revision, applied: Record) -> None:
    """Make `revision` the active one in `scope`. `applied` is the `compose/applied` record of this transaction."""
    sealed = seal(keys, revision.id, revision.model_dump(exclude_defaults=True))
    origin = applied.payload["parentRevision"], *scope, applied.payload["cycleId"], applied.recorded_at
    row = [get_last_position(transaction), revision.id, *origin, sealed]
    transaction.execute("INSERT INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?)", row)


def roll_back(transaction: Transaction, revision_id: str) -> list[Record]:
    """Roll back the revision in every scope, with all later revisions, since their evidence depends on it."""
    query = "SELECT position, parent, project, harness, model FROM revisions WHERE id = ? AND rolled_back_at IS NULL"
    newest = {Scope(*row[2:]): row[:2] for row in transaction.execute(f"{query} ORDER BY position", [revision_id])}
    records = []
    for scope, (position, parent) in newest.items():
        condition = f"{IN_SCOPE} AND position >= ? AND rolled_back_at IS NULL"
        rows = transaction.execute(f"SELECT id FROM revisions WHERE {condition} ORDER BY position", [*scope, position])
        payload = scope._asdict() | {"rolledBack": [row_id for (row_id,) in rows], "revision": parent}
        records.append(record := transaction.apply(Event("revision/rolled-back", payload)))
        update = f"UPDATE revisions SET rolled_back_at = ? WHERE {condition}"
        transaction.execute(update, [record.recorded_at, *scope, position])
    return records
