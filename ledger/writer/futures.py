"""Awaiting blocking work that runs in a thread."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ledger.storage.store import StoreUnavailable


class ThreadSafeFuture:
    """A future whose result or exception can be set from any thread."""

    def __init__(self) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._outcomes: list[Any] = []

    def resolve(self, outcome: Any) -> None:
        self._outcomes.append(outcome)
        call_in_loop(self.future.get_loop(), self._finish)

    def _finish(self, timeout: float = 0) -> None:
        # After an event loop stall, the timer may fire first although the outcome was set before the timeout.
        if not self.future.done():
            self.future.set_result(self._outcomes[0] if self._outcomes else StoreTimeoutError(timeout))

    async def wait(self, timeout: float) -> Any:
        timer = self.future.get_loop().call_later(timeout, self._finish, timeout)
        try:
            outcome = await self.future
        finally:
            timer.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class StoreTimeoutError(StoreUnavailable):
    def __init__(self, timeout: float) -> None:
        super().__init__(f"the store did not answer within {timeout:g} s")


def call_in_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


class ThreadPool[Resource]:
    """Threads that each own one resource. They are daemons, unlike an executor's, so a hung one cannot block exit."""

    def __init__(self, size: int, create: Callable[[], Resource], close: Callable[[Resource], None]) -> None:
        self._work_queue: SimpleQueue[tuple[Callable[[Resource], Any], ThreadSafeFuture] | None] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._run_worker, args=(create, close), daemon=True) for _ in range(size)
        ]

    async def run[T](self, work: Callable[[Resource], T], timeout: float) -> T:
        for thread in self.threads:
            if thread.ident is None:
                thread.start()
        pending = ThreadSafeFuture()
        self._work_queue.put((work, pending))
        result: T = await pending.wait(timeout)
        return result

    def stop(self) -> None:
        for _ in self.threads:
            self._work_queue.put(None)

    def _run_worker(self, create: Callable[[], Resource], close: Callable[[Resource], None]) -> None:
        resource = create()
        for work, pending in iter(self._work_queue.get, None):
            if not pending.future.done():
                try:
                    pending.resolve(work(resource))
                except Exception as error:
                    pending.resolve(error)
        close(resource)
