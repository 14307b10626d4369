"""The ledger's asynchronous interface for one process."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import structlog

from ledger.changes import Change, Event, TurnRow
from ledger.keys import Keys
from ledger.records import Head, Record
from ledger.storage import tables
from ledger.storage.store import Connection, Session, Store, StoreUnavailable
from ledger.storage.transaction import Transaction
from ledger.writer.futures import StoreTimeoutError, ThreadPool, ThreadSafeFuture, call_in_loop
from ledger.writer.queue import Batch, Echo, WriteQueue
from ledger.writer.thread import Job, WriterThread

_READER_COUNT = 4
_MIN_STOP_SECONDS = 3

log = structlog.get_logger()


class Ledger:
    """Must be created on a running event loop. Only `write` is thread-safe."""

    def __init__(
        self,
        store: Store,
        keys: Keys,
        key_generation: int,
        timeout: float,
        echo: Echo,
        flush_echo: Callable[[], None] = lambda: None,
    ) -> None:
        self.keys = keys
        self.store_name = store.name
        self._signer = keys.get_signer(key_generation)
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        queue = WriteQueue(self._signer, echo)
        self._writer = WriterThread(store.connect(), keys, queue, self._schedule_notification, flush_echo)
        self._reader_pool = ThreadPool(_READER_COUNT, store.connect, Connection.close)
        self._election_pool = ThreadPool(1, store.create_election, lambda election: election.release())
        self._record_callbacks: list[Callable[[Record], None]] = []
        self._problem_callbacks: list[Callable[[str | None], None]] = []
        self._notified_problem: str | None = None

    async def start(self, heads: list[Head] | None, details: dict[str, Any]) -> None:
        """Record `proxy/started`. `heads` are those of earlier chains, or None if the store was unavailable."""
        self._writer.thread.start()
        self._check_writer_timeout()
        with suppress(StoreUnavailable):
            await self.commit(Event("proxy/started", details | {"publicKey": self._signer.public_key, "heads": heads}))

    async def stop(self) -> None:
        self.write(Event("proxy/stopped", {}))
        self._writer.stop()
        await asyncio.to_thread(self._writer.thread.join, max(self._timeout, _MIN_STOP_SECONDS))
        self._watchdog.cancel()
        if self._writer.thread.is_alive():
            self._writer.mark_unavailable(str(StoreTimeoutError(self._timeout)))
        self._notify_subscribers()
        if unstored_count := sum(len(batch.records) for batch in self._writer.queue.sealed):
            log.error("stopping with records that were not stored", records=unstored_count, problem=self.problem)
        for pool in (self._reader_pool, self._election_pool):
            pool.stop()
        await asyncio.to_thread(self._join_pools)

    @property
    def problem(self) -> str | None:
        """The current write error, or None if the store is available."""
        return self._writer.problem

    def subscribe_records(self, callback: Callable[[Record], None]) -> None:
        """Call `callback` on the loop with each new record, once it is stored or the store has failed."""
        self._record_callbacks.append(callback)

    def subscribe_errors(self, callback: Callable[[str | None], None]) -> None:
        self._problem_callbacks.append(callback)

    def write(self, *changes: Change) -> None:
        """Queue `changes` as one atomic batch, invisible to reads until stored. A claim conflict drops the batch."""
        self._writer.add_batch(Batch(changes))

    async def commit(self, *changes: Change, if_late: Sequence[Change] = ()) -> bool:
        """Wait until `changes` are durable. Return False, with nothing written, if one of their claims exists.

        After StoreUnavailable or cancellation, a batch without a claim stays queued. A batch with a claim is dropped
        or, if it was already sealed, followed by `if_late`.
        """
        pending = ThreadSafeFuture()
        batch = Batch(changes, pending.resolve, if_late)
        self._writer.add_batch(batch)
        try:
            return bool(await pending.wait(self._timeout))
        except (StoreTimeoutError, asyncio.CancelledError) as error:
            self._writer.abandon(batch)
            if isinstance(error, StoreTimeoutError):
                self._writer.mark_unavailable(str(error))
            raise

    async def transact[T](self, work: Callable[[Transaction], T], timeout: float | None = None) -> T:
        """Run `work` in one transaction on the writer thread.

        After StoreUnavailable the transaction was rolled back, unless the store failed during the commit itself.
        """
        pending = ThreadSafeFuture()
        job = Job(work, pending.resolve)
        self._writer.add_job(job)
        try:
            result: T = await pending.wait(timeout or self._timeout)
        finally:
            job.abandoned = True
        return result

    async def read[T](self, work: Callable[[Session], T], timeout: float | None = None) -> T:
        """Run `work` on one snapshot, in a reader thread that no writer blocks."""

        def run_in_snapshot(connection: Connection) -> T:
            with connection.open_transaction() as session:
                return work(session)

        return await self._reader_pool.run(run_in_snapshot, timeout or self._timeout)

    async def load_turns(self, keys: Sequence[str]) -> dict[str, TurnRow]:
        return await self.read(lambda session: tables.load_turns(session, keys)) if keys else {}

    async def load_contents(self, digests: Sequence[str]) -> dict[str, bytes]:
        return await self.read(lambda session: tables.load_contents(session, self.keys, digests)) if digests else {}

    async def get_claim(self, key: str) -> str | None:
        return await self.read(lambda session: tables.get_claim(session, key))

    async def is_elected(self) -> bool:
        """Return whether this process is the leader for background jobs. The result can change between calls."""
        with suppress(StoreUnavailable):
            return await self._election_pool.run(lambda election: election.try_acquire(), self._timeout)
        return False

    def _join_pools(self) -> None:
        deadline = time.monotonic() + self._timeout
        for thread in self._reader_pool.threads + self._election_pool.threads:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def _check_writer_timeout(self) -> None:
        busy_since = self._writer.busy_since
        if busy_since and not self.problem and time.monotonic() - busy_since > 2 * self._timeout:
            self._writer.mark_unavailable(str(StoreTimeoutError(self._timeout)))
        self._watchdog = self._loop.call_later(self._timeout, self._check_writer_timeout)

    def _schedule_notification(self) -> None:
        call_in_loop(self._loop, self._notify_subscribers)

    def _notify_subscribers(self) -> None:
        for record in self._writer.pop_pending_records():
            for callback in self._record_callbacks:
                callback(record)
        if (problem := self.problem) != self._notified_problem:
            self._notified_problem = problem
            if problem:
                log.error("the store is unavailable, so no step is substituted", problem=problem)
            else:
                log.info("the store is available again")
            for notify in self._problem_callbacks:
                notify(problem)
