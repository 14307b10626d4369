"""Writing changes to the store's tables, and reading them back."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from ledger.changes import Change, Claim, Content, RetentionUpdate, TurnRow
from ledger.keys import Keys
from ledger.records import ID_PREFIX, Head, Record
from ledger.storage.store import Session, escape_text, execute_in, insert
from ledger.storage.totals import update_totals

SHORT_ID_DIGITS = 8
RECORDS_PER_PARTITION = 2048

_MAX_REFERENCED_HEADS = 64


def compute_short_id(record_id: str, position: int) -> int:
    """Return the index key of a record: its partition number, then the first digits of its id.

    With the id alone as the key, each new record would dirty a different index page.
    """
    digits = record_id.removeprefix(ID_PREFIX)[:SHORT_ID_DIGITS]
    return int(f"{position // RECORDS_PER_PARTITION:x}{digits}", 16)


def acquire_claims(session: Session, batches: Sequence[Sequence[Change]]) -> list[bool]:
    """Acquire all or none of each batch's claims, in order. Writers are serialized, so the check cannot race."""
    requested = [
        {escape_text(claim.key): claim.value for claim in batch if isinstance(claim, Claim)} for batch in batches
    ]
    keys = [key for claims in requested for key in claims]
    existing = {key for (key,) in execute_in(session, "SELECT key FROM claims WHERE key IN", keys)}
    outcomes, rows = [], []
    for batch, claims in zip(batches, requested, strict=True):
        outcomes.append(is_acquired := existing.isdisjoint(claims))
        if is_acquired:
            existing.update(claims)
            conversation = _get_conversation(batch)
            rows += [(key, value, conversation) for key, value in claims.items()]
    insert(session, "claims", rows)
    return outcomes


def _get_conversation(batch: Sequence[Change]) -> str | None:
    return next(filter(None, (change.conversation for change in batch if not isinstance(change, Claim))), None)


def store_rows(session: Session, keys: Keys, changes: Sequence[Change]) -> None:
    """Store content, turn rows and retention updates. This is idempotent."""
    turns = {row.key: (row.key, row.conversation, row.pin, row.plan) for row in changes if isinstance(row, TurnRow)}
    assignments = "conversation = excluded.conversation, pin = excluded.pin, plan = excluded.plan"
    insert(session, "turns", list(turns.values()), f"ON CONFLICT (key) DO UPDATE SET {assignments}")

    contents = [change for change in changes if isinstance(change, Content)]
    sealed = [
        (content.digest, content.conversation, keys.encrypt(content.digest, content.data)) for content in contents
    ]
    insert(session, "contents", sealed, "ON CONFLICT DO NOTHING")

    used = {change.conversation for change in changes if isinstance(change, (Content, RetentionUpdate))} - {None}
    rows = [(conversation, time.time()) for conversation in used]
    insert(session, "retention", rows, "ON CONFLICT (conversation) DO UPDATE SET used_at = excluded.used_at")


def store_records(session: Session, records: Sequence[Record]) -> None:
    if not records:
        return
    positioned = list(enumerate(records, get_last_position(session) + 1))
    rows = [
        (
            position,
            compute_short_id(record.id, position),
            record.event,
            *get_index_columns(record.payload),
            record.line,
        )
        for position, record in positioned
    ]
    insert(session, "records", rows)
    heads = {record.chain: (record.chain, record.seq, record.id, 0) for record in records}
    assignments = "seq = excluded.seq, id = excluded.id"
    insert(session, "chains", list(heads.values()), f"ON CONFLICT (chain) DO UPDATE SET {assignments}")
    for record in records:
        if record.seq == 1:
            for head in record.payload.get("heads") or []:
                session.execute("UPDATE chains SET named_seq = ? WHERE chain = ?", [head["seq"], head["chain"]])
    update_totals(session, positioned)


def get_index_columns(payload: dict[str, Any]) -> list[str | None]:
    """Return the values of a record's `conversation` and `plan` columns."""
    return [escape_text(name) if isinstance(name, str) else None for name in map(payload.get, ("conversation", "plan"))]


def filter_unstored(session: Session, records: Sequence[Record]) -> list[Record]:
    """Return the `records` that the store lacks. A commit that raised an error may still have succeeded."""
    chains = list({record.chain for record in records})
    stored: dict[str, int] = dict(execute_in(session, "SELECT chain, seq FROM chains WHERE chain IN", chains))
    return [record for record in records if record.seq > stored.get(record.chain, 0)]


def get_last_position(session: Session) -> int:
    return int(session.execute("SELECT coalesce(max(position), 0) FROM records")[0][0])


def list_unreferenced_heads(session: Session) -> list[Head]:
    """Return the chain heads that no later chain references. The other chains are reachable from them."""
    rows = session.execute("SELECT chain, seq, id FROM chains WHERE seq > named_seq LIMIT ?", [_MAX_REFERENCED_HEADS])
    return [Head(chain=chain, seq=seq, id=record_id) for chain, seq, record_id in rows]


def get_key_generation(session: Session) -> int:
    rows = session.execute("SELECT value FROM meta WHERE name = 'key-generation'")
    return int(rows[0][0]) if rows else 0


def load_turns(session: Session, keys: Sequence[str]) -> dict[str, TurnRow]:
    rows = execute_in(session, "SELECT key, conversation, pin, plan FROM turns WHERE key IN", keys)
    return {row[0]: TurnRow(*row) for row in rows}


def load_contents(session: Session, keys: Keys, digests: Iterable[str]) -> dict[str, bytes]:
    """Return plaintext by digest, omitting content that was pruned, erased or corrupted."""
    return {digest: data for digest, data in decrypt_contents(session, keys, digests).items() if data is not None}


def decrypt_contents(session: Session, keys: Keys, digests: Iterable[str]) -> dict[str, bytes | None]:
    """Return plaintext by digest, with None for corrupt content."""
    rows = execute_in(session, "SELECT digest, sealed FROM contents WHERE digest IN", list(digests))
    return {digest: keys.decrypt(digest, sealed) for digest, sealed in rows}


def get_claim(session: Session, key: str) -> str | None:
    rows = session.execute("SELECT value FROM claims WHERE key = ?", [key])
    return rows[0][0] if rows else None
