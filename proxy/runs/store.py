"""SQL for runs. A state change, its records and the due time of its next effect are written in one transaction."""

import time
from collections.abc import Callable, Sequence

from guards.exact_json import Json
from ledger.changes import Event
from ledger.keys import Keys
from ledger.queries.records import StoredRecord
from ledger.storage.sealed import seal, unseal
from ledger.storage.store import Session, execute_in
from ledger.storage.tables import get_last_position
from ledger.storage.transaction import Transaction
from proxy.runs.rules.run import CommandRejectedError, Run, RunChain, get_root_id
from proxy.system.errors import CommandError


class NotFoundError(CommandError):
    """The run, candidate or artifact does not exist."""


def load_run(session: Session, keys: Keys, run_id: str) -> tuple[RunChain, Run]:
    root = get_root_id(run_id)
    for (sealed,) in session.execute("SELECT sealed FROM runs WHERE root = ?", [root]):
        chain = RunChain.model_validate(unseal(keys, root, sealed))
        if run := chain.find_run(run_id):
            return chain, run
    raise NotFoundError(f"there is no run {run_id}")


def list_chains(session: Session, keys: Keys, before: int | None, limit: int) -> list[tuple[int, RunChain]]:
    """Return (cursor, chain) pairs, newest first."""
    query = "SELECT position, root, sealed FROM runs WHERE position < ? ORDER BY position DESC LIMIT ?"
    rows = session.execute(query, [2**63 - 1 if before is None else before, limit])
    return [(position, RunChain.model_validate(unseal(keys, root, sealed))) for position, root, sealed in rows]


def insert_chain(transaction: Transaction, keys: Keys, chain: RunChain, directory_id: str) -> None:
    upstream_digest = hash_upstream(keys, chain.runs[0].spec.upstream)
    row = [get_last_position(transaction) + 1, chain.root, directory_id, upstream_digest, b""]
    transaction.execute("INSERT INTO runs VALUES (?, ?, ?, ?, NULL, NULL, ?)", row)
    save_chain(transaction, keys, chain)


def save_chain(transaction: Transaction, keys: Keys, chain: RunChain) -> None:
    due_at = run.retry_at if (run := chain.next_run) else None
    row = [due_at, time.time() if chain.is_decided else None, seal(keys, chain.root, chain.model_dump()), chain.root]
    transaction.execute("UPDATE runs SET due_at = ?, ended_at = ?, sealed = ? WHERE root = ?", row)
    for event, payload in chain.pending_events:
        transaction.apply(Event(event, payload))
        transaction.execute("INSERT INTO run_records VALUES (?, ?)", [get_last_position(transaction), chain.root])
    chain.pending_events.clear()


def run_idempotently(
    transaction: Transaction, keys: Keys, command_id: str, request: str, execute: Callable[[], Json]
) -> Json:
    """Return the result of `execute`, which must contain `root`. A repeated `command_id` returns the stored result."""
    id_digest, request_digest = (
        keys.compute_digest("run-command", text.encode(errors="surrogatepass")) for text in (command_id, request)
    )
    query = "SELECT request, sealed FROM run_commands WHERE id = ?"
    for stored_digest, sealed in transaction.execute(query, [id_digest]):
        if stored_digest != request_digest:
            raise CommandRejectedError(f"command id {command_id!r} was already used for another command; use a new id")
        return dict(unseal(keys, id_digest, sealed))
    result = execute()
    row = [id_digest, result["root"], request_digest, seal(keys, id_digest, result)]
    transaction.execute("INSERT INTO run_commands VALUES (?, ?, ?, ?)", row)
    return result


def hash_upstream(keys: Keys, upstream: str | None) -> str:
    return keys.compute_digest("upstream", (upstream or "").rstrip("/").encode())


def list_due_chains(session: Session, directory_id: str) -> dict[str, str]:
    """Map the root id of each chain with a due effect to the digest of its upstream."""
    query = "SELECT root, upstream FROM runs WHERE due_at <= ? AND home = ?"
    return dict(session.execute(query, [time.time(), directory_id]))


def get_directory_id(session: Session, root: str) -> str | None:
    """Return the id of the run directory that contains the chain's files."""
    rows = session.execute("SELECT home FROM runs WHERE root = ?", [root])
    return rows[0][0] if rows else None


def list_records(session: Session, root: str, cursor: int, limit: int = 200) -> list[StoredRecord]:
    query = """SELECT position, line FROM run_records JOIN records USING (position)
               WHERE root = ? AND position > ? ORDER BY position LIMIT ?"""
    return [StoredRecord(*row) for row in session.execute(query, [root, cursor, limit])]


def list_conversations(session: Session, attempt_ids: Sequence[str]) -> dict[str, list[str]]:
    """Map each attempt's id to the ids of its conversations."""
    rows = execute_in(session, "SELECT attempt, id FROM conversations WHERE attempt IN", attempt_ids)
    return {attempt_id: [row[1] for row in rows if row[0] == attempt_id] for attempt_id in attempt_ids}


def list_expired_chains(session: Session, directory_id: str, cutoff: float) -> list[str]:
    rows = session.execute("SELECT root FROM runs WHERE ended_at < ? AND home = ?", [cutoff, directory_id])
    return [root for (root,) in rows]


def delete_chain(transaction: Transaction, root: str, cutoff: float) -> bool:
    """Delete the chain but keep its records. Return False if it has been updated since `cutoff`."""
    if not transaction.execute("DELETE FROM runs WHERE root = ? AND ended_at < ? RETURNING 1", [root, cutoff]):
        return False
    for table in ("run_commands", "run_records"):
        transaction.execute(f"DELETE FROM {table} WHERE root = ?", [root])
    transaction.apply(Event("run/pruned", {"root": root}))
    return True
