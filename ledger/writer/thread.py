"""The thread that stores the write queue, and retries while the store is unavailable."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ledger.changes import Change
from ledger.keys import Keys
from ledger.records import Record
from ledger.storage import tables
from ledger.storage.store import Connection, Session, StoreUnavailable
from ledger.storage.transaction import Transaction
from ledger.writer.queue import Batch, WriteQueue

GROUP_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_BATCHES_PER_TRANSACTION = 2000


@dataclass(eq=False)
class Job:
    work: Callable[[Transaction], Any]
    resolve: Callable[[Any], None]
    abandoned: bool = False


class _Rollback(Exception):
    """Rolls back a transaction whose batches or job were cancelled or reordered."""


class WriterThread:
    """`lock` guards `queue`, and is never held during I/O. `notify` signals new pending records or a new `problem`."""

    def __init__(
        self,
        connection: Connection,
        keys: Keys,
        queue: WriteQueue,
        notify: Callable[[], None],
        flush_echo: Callable[[], None],
    ) -> None:
        self.queue = queue
        self.lock = threading.RLock()
        self.problem: str | None = None
        self.busy_since: float | None = None
        self._connection = connection
        self._keys = keys
        self._notify = notify
        self._flush_echo = flush_echo
        self._jobs: deque[Job] = deque()
        self._unconfirmed_records: list[Record] = []
        self._retrying = False
        self._stopping = False
        self._has_work = threading.Event()
        self._urgent = threading.Event()
        self.thread = threading.Thread(target=self._run, name="ledger-writer", daemon=True)

    def add_batch(self, batch: Batch) -> None:
        with self.lock:
            if self.problem is None:
                self.queue.queued.append(batch)
            else:
                self.queue.reject_batch(batch, StoreUnavailable(self.problem))
                self._notify()
        self._wake(urgent=batch.resolve is not None)

    def add_job(self, job: Job) -> None:
        if problem := self.problem:
            raise StoreUnavailable(problem)
        self._jobs.append(job)
        self._wake(urgent=True)

    def abandon(self, batch: Batch) -> None:
        with self.lock:
            self.queue.abandon(batch, StoreUnavailable())
        self._wake(urgent=False)

    def pop_pending_records(self) -> list[Record]:
        """Remove and return the records for subscribers: the stored ones, or all while the store is unavailable."""
        with self.lock:
            unstored_count = 0 if self.problem else sum(len(batch.records) for batch in self.queue.sealed)
            ready_count = max(0, len(self.queue.pending_records) - unstored_count)
            records = self.queue.pending_records[:ready_count]
            del self.queue.pending_records[:ready_count]
            return records

    def stop(self) -> None:
        self._stopping = True
        self._wake(urgent=True)

    def mark_unavailable(self, problem: str) -> None:
        with self.lock:
            self.problem = problem
            self.queue.fail_waiters(StoreUnavailable(problem))
            while self._jobs:
                self._jobs.popleft().resolve(StoreUnavailable(problem))
        self._wake(urgent=False)
        self._notify()

    def _wake(self, urgent: bool) -> None:
        if urgent:
            self._urgent.set()
        if not self._has_work.is_set():
            self._has_work.set()

    def _run(self) -> None:
        is_last_iteration = False
        while not is_last_iteration:
            self._has_work.wait()
            self._urgent.wait(_RETRY_SECONDS if self.problem else GROUP_SECONDS)
            self._has_work.clear()
            self._urgent.clear()
            is_last_iteration = self._stopping
            self._run_iteration()
            if self._stopping:
                self._wake(urgent=True)
        self._connection.close()

    def _run_iteration(self) -> None:
        try:
            while not self._store_group():
                pass
            with self.lock:
                job = self._jobs.popleft() if self._jobs else None
            if job:
                self._wake(urgent=True)
                self._run_job(job)
        except Exception as error:
            self._retrying = True
            self.mark_unavailable(str(error) if isinstance(error, StoreUnavailable) else f"the store failed: {error!r}")
        self.busy_since = None
        self._notify()

    def _store_group(self) -> bool:
        """Store the waiting batches in one transaction. Return False if another transaction must follow immediately."""
        queue = self.queue
        if not (queue.queued or queue.sealed or self.problem):
            return True
        self.busy_since = time.monotonic()
        try:
            with self._connection.open_transaction(write=True) as session:
                batches = self._seal_queued(session)
                self._store_batches(session, batches)
                confirmed_records = self._confirm_records(session)
                # The next chain references the last stored record, so print it first in case the process is killed.
                self._flush_echo()
        except _Rollback:
            return False
        with self.lock:
            queue.mark_stored(batches)
            queue.publish(confirmed_records)
            self._unconfirmed_records = []
            if len(batches) == _BATCHES_PER_TRANSACTION:
                return False
            self.problem = None
            queue.resume()
            self._retrying = self._retrying and bool(queue.sealed)
            return not queue.sealed

    def _seal_queued(self, session: Session) -> list[Batch]:
        queue = self.queue
        if self._retrying:
            # The transaction that acquired these claims may have been rolled back.
            _acquire_claims(session, queue.sealed)
        with self.lock:
            # After an overflow, no batch is accepted until the backlog is stored.
            queued = [] if queue.dropped_count else queue.queued[:_BATCHES_PER_TRANSACTION]
            generation = queue.generation
        conflicting = _acquire_claims(session, queued)
        with self.lock:
            if generation != queue.generation or (queued and queue.dropped_count):
                raise _Rollback
            del queue.queued[: len(queued)]
            for batch in conflicting:
                batch.finish(False)
            queue.seal(*[batch for batch in queued if batch not in conflicting])
            if queue.queued:
                self._wake(urgent=len(queued) == _BATCHES_PER_TRANSACTION)
            return queue.sealed[:_BATCHES_PER_TRANSACTION]

    def _store_batches(self, session: Session, batches: Sequence[Batch]) -> None:
        changes: list[Change] = [change for batch in batches for change in batch.changes]
        records = [record for batch in batches for record in batch.records]
        tables.store_rows(session, self._keys, changes)
        tables.store_records(session, tables.filter_unstored(session, records) if self._retrying else records)

    def _confirm_records(self, session: Session) -> list[Record]:
        return [] if tables.filter_unstored(session, self._unconfirmed_records) else self._unconfirmed_records

    def _run_job(self, job: Job) -> None:
        self.busy_since = time.monotonic()
        try:
            result, records = self._transact(job)
        except _Rollback:
            return
        except Exception as error:
            job.resolve(error)
            if isinstance(error, StoreUnavailable):
                raise
        else:
            with self.lock:
                self.queue.release_chain_copy(committed=True)
                self.queue.publish(records)
            self._notify()
            job.resolve(result)

    def _transact(self, job: Job) -> tuple[Any, list[Record]]:
        committing: list[Record] = []
        try:
            with self._connection.open_transaction(write=True) as session:
                with self.lock:
                    if self.queue.sealed:
                        # Records that are already sealed must be stored before those of the job.
                        self._jobs.appendleft(job)
                        raise _Rollback
                    transaction = Transaction(session, self._keys, self.queue.copy_chain())
                result = job.work(transaction)
                if job.abandoned:
                    raise _Rollback
                committing = transaction.records
        except Exception:
            with self.lock:
                if committing:
                    self._unconfirmed_records = committing
                    self.queue.invalidate_chain_copy()
                self.queue.release_chain_copy(committed=False)
            raise
        return result, transaction.records


def _acquire_claims(session: Session, batches: Sequence[Batch]) -> set[Batch]:
    """Return the batches that have a claim conflict."""
    claiming = [batch for batch in batches if batch.has_claim]
    outcomes = tables.acquire_claims(session, [batch.changes for batch in claiming])
    return {batch for batch, is_acquired in zip(claiming, outcomes, strict=True) if not is_acquired}
