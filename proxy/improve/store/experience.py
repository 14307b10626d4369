"""The experience library: a projection of compose records, written in the same transaction as each of them."""

from typing import Any

import msgspec

from ledger.keys import Keys
from ledger.maintenance.revisions import IN_SCOPE, Scope
from ledger.storage.sealed import seal, unseal
from ledger.storage.store import Session, insert
from ledger.storage.tables import get_last_position
from ledger.storage.transaction import Transaction
from proxy.improve.rules.experience import MAX_EXPERIENCES, Experience

_BEST_FIRST = "ORDER BY confidence DESC, position DESC, id"


def save_experience(transaction: Transaction, keys: Keys, scope: Scope, experience: Experience) -> None:
    """Insert or merge `experience`. Above MAX_EXPERIENCES, delete the least confident entries, oldest first."""
    delete_query = f"DELETE FROM experiences WHERE {IN_SCOPE} AND id = ?"
    earlier = transaction.execute(f"{delete_query} RETURNING id, sealed", [*scope, experience.id])
    new = experience.merge_with(_unseal_experience(keys, *earlier[0]) if earlier else None)
    columns = get_last_position(transaction), new.confidence, new.adoption, new.component
    insert(transaction, "experiences", [(new.id, *scope, *columns, seal(keys, new.id, msgspec.to_builtins(new)))])
    best_first = transaction.execute(f"SELECT project, harness, model, id FROM experiences {_BEST_FIRST}")
    for surplus in best_first[MAX_EXPERIENCES:]:
        transaction.execute(delete_query, surplus)


def list_in_scope(session: Session, keys: Keys, scope: Scope) -> list[Experience]:
    rows = session.execute(f"SELECT id, sealed FROM experiences WHERE {IN_SCOPE} {_BEST_FIRST}", scope)
    return [_unseal_experience(keys, *row) for row in rows]


def load_library(session: Session, keys: Keys) -> list[dict[str, Any]]:
    rows = session.execute(f"SELECT id, sealed, project, harness, model FROM experiences {_BEST_FIRST}")
    return [_unseal_experience(keys, *row[:2]).as_json() | Scope(*row[2:])._asdict() for row in rows]


def _unseal_experience(keys: Keys, experience_id: str, sealed: bytes) -> Experience:
    return msgspec.convert(unseal(keys, experience_id, sealed), Experience)
