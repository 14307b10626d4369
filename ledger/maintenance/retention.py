"""Deleting content and claims. Records hold only the digests of content, so every chain still verifies."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from ledger.changes import Event
from ledger.records import format_timestamp
from ledger.storage.store import Session, execute_in, insert
from ledger.storage.transaction import Transaction

if TYPE_CHECKING:
    from ledger.writer.ledger import Ledger

DAY = 24 * 3600

# A running proxy may still cache the plan of a pruned conversation. Only its claims prevent a second substitution.
_MIN_CLAIM_RETENTION_SECONDS = DAY
_CONVERSATIONS_PER_TRANSACTION = 10
# The key range selects the prefix `pruned/` through the primary key: "0" is the character after "/".
_EXPIRED_CLAIMS_QUERY = """
    SELECT conversation FROM claims WHERE key > 'pruned/' AND key < 'pruned0' AND value < ?
    AND NOT EXISTS (SELECT 1 FROM retention WHERE retention.conversation = claims.conversation) LIMIT ?
"""


async def prune(ledger: Ledger, retention_days: float) -> int:
    """Delete the content of conversations that were unused for `retention_days`, and return their count.

    Claims are kept for at least a day after the last use. When nothing has expired, this costs two indexed reads.
    """
    cutoff = time.time() - retention_days * DAY
    pruned_count = 0
    while await ledger.read(lambda session: _list_expired(session, cutoff)):
        pruned_count += await ledger.transact(lambda transaction: _prune_batch(transaction, cutoff))
    while await ledger.read(_list_expired_claim_owners):
        await ledger.transact(lambda transaction: _delete_claims(transaction, _list_expired_claim_owners(transaction)))
    return pruned_count


def _list_expired(session: Session, cutoff: float) -> dict[str, float]:
    """Return the time of last use of one batch of expired conversations."""
    query = "SELECT conversation, used_at FROM retention WHERE used_at < ? LIMIT ?"
    return dict(session.execute(query, [cutoff, _CONVERSATIONS_PER_TRANSACTION]))


def _prune_batch(transaction: Transaction, cutoff: float) -> int:
    if expired := _list_expired(transaction, cutoff):
        # The retention row is deleted with the content, so a marker among the claims keeps the time of last use.
        markers = [(f"pruned/{name}", _format_time(used_at), name) for name, used_at in expired.items()]
        insert(transaction, "claims", markers, "ON CONFLICT (key) DO UPDATE SET value = excluded.value")
        conversations = list(expired)
        for table in ("contents", "awaiting", "retention"):
            execute_in(transaction, f"DELETE FROM {table} WHERE conversation IN", conversations)
        _delete_claims(transaction, [name for name in conversations if expired[name] < _get_claim_cutoff()])
        transaction.apply(Event("content/pruned", {"conversations": conversations}))
    return len(expired)


def _list_expired_claim_owners(session: Session) -> list[str]:
    """Return one batch of pruned conversations that were not resumed, and whose claims have now expired too."""
    rows = session.execute(_EXPIRED_CLAIMS_QUERY, [_format_time(_get_claim_cutoff()), _CONVERSATIONS_PER_TRANSACTION])
    return [conversation for (conversation,) in rows]


def _delete_claims(transaction: Transaction, conversations: Sequence[str]) -> None:
    execute_in(transaction, "DELETE FROM claims WHERE conversation IN", conversations)


def _get_claim_cutoff() -> float:
    return time.time() - _MIN_CLAIM_RETENTION_SECONDS


def _format_time(seconds: float) -> str:
    return format_timestamp(datetime.fromtimestamp(seconds, UTC))


def erase(transaction: Transaction, conversation: str) -> int:
    """Delete one conversation's content, and return the row count. Its claims stay, as a proxy may cache its plans."""
    row_count = len(transaction.execute("DELETE FROM contents WHERE conversation = ? RETURNING 1", [conversation]))
    transaction.apply(Event("content/erased", {"conversation": conversation, "contents": row_count}))
    return row_count
