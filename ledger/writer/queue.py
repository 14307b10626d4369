"""One process's chain, and the batches that are not yet stored. This module does no I/O and no locking.

A batch is queued, then sealed, then stored. Sealing is final: the records are printed immediately and stored as soon as
possible, so the log and the store never hold different records for one sequence number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ledger.changes import Change, Claim, Content, Event
from ledger.keys import Signer
from ledger.records import Chain, Head, Record

MAX_BACKLOG_BYTES = 32 * 1024 * 1024
_BYTES_PER_CHANGE = 600

Echo = Callable[[Sequence[Record]], None]


@dataclass(slots=True, eq=False)
class Batch:
    changes: Sequence[Change]
    resolve: Callable[[bool | Exception], None] | None = None
    """Passes the outcome to a waiting `commit`."""
    if_late: Sequence[Change] = ()
    records: list[Record] = field(default_factory=list)
    is_sealed: bool = False
    is_in_backlog: bool = False
    has_claim: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_claim = Claim in map(type, self.changes)

    @property
    def size(self) -> int:
        size = _BYTES_PER_CHANGE * len(self.changes)
        for change in self.changes:
            if isinstance(change, Event):
                size += 2 * len(change.payload_json)
            elif isinstance(change, Content):
                size += len(change.data)
        return size

    def finish(self, outcome: bool | Exception) -> None:
        if self.resolve:
            self.resolve(outcome)
            self.resolve = None


class WriteQueue:
    def __init__(self, signer: Signer, echo: Echo) -> None:
        self.queued: list[Batch] = []
        self.sealed: list[Batch] = []
        self.pending_records: list[Record] = []
        self.dropped_count = 0
        """The number of records that were printed but will never be stored, since the backlog was last emptied."""
        self.generation = 0
        """Incremented when queued batches are removed, which invalidates the claims of a running transaction."""
        self._chain = Chain(signer)
        self._echo = echo
        self._backlog_bytes = 0
        self._last_retained_head: Head | None = None
        self._chain_copy: Chain | None = None

    def seal(self, *batches: Batch) -> None:
        self.invalidate_chain_copy()
        for batch in batches:
            events = [change for change in batch.changes if isinstance(change, Event)]
            batch.records = [self._chain.seal(event.name, event.payload, event.payload_json) for event in events]
            batch.is_sealed = True
        records = [record for batch in batches for record in batch.records]
        self.publish(records)
        if self.dropped_count:
            self.dropped_count += len(records)
        else:
            self.sealed += batches

    def publish(self, records: Sequence[Record]) -> None:
        if records:
            self._echo(records)
            self.pending_records += records

    def _add_to_backlog(self, batch: Batch) -> None:
        """Keep `batch` while the store is unavailable. A batch with a claim cannot be sealed until it recovers."""
        self._backlog_bytes += batch.size
        batch.is_in_backlog = True
        is_full = self._backlog_bytes > MAX_BACKLOG_BYTES
        if batch.has_claim:
            if not is_full:
                self.queued.append(batch)
        elif is_full and not self.dropped_count:
            self._last_retained_head, retained_count = self._chain.head, len(self.sealed)
            self.seal(batch)
            self.dropped_count = len(batch.records)
            del self.sealed[retained_count:]
        else:
            self.seal(batch)

    def fail_waiters(self, error: Exception) -> None:
        """Pass `error` to every waiting commit, and seal the queued batches that have no claim."""
        new_batches = [batch for batch in self.queued if not batch.is_in_backlog]
        self.queued = [batch for batch in self.queued if batch.is_in_backlog]
        self.generation += bool(new_batches)
        for batch in [batch for batch in self.sealed if batch.resolve]:
            self.abandon(batch, error)
        for batch in new_batches:
            self.reject_batch(batch, error)

    def reject_batch(self, batch: Batch, error: Exception) -> None:
        if not (batch.has_claim and batch.resolve):
            self._add_to_backlog(batch)
        batch.finish(error)

    def abandon(self, batch: Batch, error: Exception) -> None:
        """Stop waiting for `batch`. If it has a claim, drop it or, if it is sealed, append its `if_late` changes."""
        batch.finish(error)
        if not batch.has_claim:
            return
        if batch in self.queued:
            self.queued.remove(batch)
            self.generation += 1
        elif batch.is_sealed and batch.if_late:
            late_batch, batch.if_late = Batch(batch.if_late), ()
            if late_batch.has_claim:
                self.queued.append(late_batch)
            else:
                self.seal(late_batch)

    def mark_stored(self, batches: Sequence[Batch]) -> None:
        """Remove `batches`, a prefix of `sealed`, after their transaction has committed."""
        del self.sealed[: len(batches)]
        for batch in batches:
            batch.finish(True)

    def resume(self) -> None:
        """Reset the backlog after an outage. If records were dropped, start a new chain, so that no chain has a gap."""
        self._backlog_bytes = 0
        if self.dropped_count:
            unstored_count, self.dropped_count = self.dropped_count, 0
            self._continue_on_new_chain("overflow", self._last_retained_head, unstored_count)

    def copy_chain(self) -> Chain:
        """Return a copy of the chain for one transaction. It replaces the chain only if that commits."""
        self._chain_copy = replace(self._chain)
        return self._chain_copy

    def release_chain_copy(self, committed: bool) -> None:
        if self._chain_copy and committed:
            self._chain = self._chain_copy
        self._chain_copy = None

    def invalidate_chain_copy(self) -> None:
        """Start a new chain if a commit's outcome is unknown, so that no sequence number is reused."""
        if self._chain_copy:
            self._chain_copy = None
            self._continue_on_new_chain("commit-in-doubt", self._chain.head, 0)

    def _continue_on_new_chain(
        self, reason: Literal["overflow", "commit-in-doubt"], head: Head | None, unstored_count: int
    ) -> None:
        signer = self._chain.signer
        self._chain = Chain(signer)
        payload = {"reason": reason, "heads": [head] if head else [], "unstored": unstored_count}
        self.seal(Batch([Event("chain/continued", payload | {"publicKey": signer.public_key})]))
