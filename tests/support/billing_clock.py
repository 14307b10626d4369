"""Virtual time for tests in which the harness, the proxy and the provider share one event loop.

The clock is constant while any work is pending, and otherwise jumps to the next timer. So `asyncio.sleep(660)` returns
at once, and the speed of the machine affects neither cache expiry nor timeouts.
"""

import asyncio
import fcntl
import selectors
import sys
import termios
import time
from contextlib import suppress
from datetime import datetime

import pytest

from ledger.writer.futures import ThreadSafeFuture

_POLL_SECONDS = 0.002


class _VirtualTimeSelector(selectors.DefaultSelector):
    def __init__(self, is_waiting_for_thread):
        super().__init__()
        self.elapsed_seconds = 0.0
        self._is_waiting_for_thread = is_waiting_for_thread

    def select(self, timeout=None):
        if not timeout:
            return super().select(timeout)
        if self._is_waiting_for_thread() or any(map(_has_pending_output, self.get_map().values())):
            return super().select(_POLL_SECONDS)
        if not (events := super().select(0)):
            self.elapsed_seconds += timeout
        return events


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._executor_futures, self._store_timers = [], []
        self.selector = _VirtualTimeSelector(self._is_waiting_for_thread)
        super().__init__(self.selector)

    def run_in_executor(self, executor, function, *arguments):
        self._executor_futures.append(future := super().run_in_executor(executor, function, *arguments))
        return future

    def call_at(self, when, callback, *arguments, context=None):
        timer = super().call_at(when, callback, *arguments, context=context)
        # Each wait for one of the ledger's threads has a timeout, which is cancelled when the wait ends.
        if isinstance(getattr(callback, "__self__", None), ThreadSafeFuture):
            self._store_timers.append(timer)
        return timer

    async def shutdown_default_executor(self, timeout=None):
        """Ignore `timeout`, which would elapse in virtual time before the threads exit."""
        await super().shutdown_default_executor()

    def _is_waiting_for_thread(self):
        self._executor_futures = [future for future in self._executor_futures if not future.done()]
        self._store_timers = [timer for timer in self._store_timers if not timer.cancelled()]
        return bool(self._executor_futures or self._store_timers)


def _has_pending_output(key):
    """Return whether the socket is connecting, or has sent bytes that its peer has not acknowledged."""
    if key.events & selectors.EVENT_WRITE:
        return True
    with suppress(OSError):  # A listening socket has no output queue.
        return int.from_bytes(fcntl.ioctl(key.fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder) > 0
    return False


def run_in_virtual_time(coroutine):
    """Run `coroutine`, while `time.monotonic`, `time.time` and the timestamps of records follow the virtual clock."""
    loop, monotonic_start, wall_start = _VirtualTimeLoop(), time.monotonic(), time.time()

    class VirtualDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time(), tz)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: monotonic_start + loop.selector.elapsed_seconds)
        patch.setattr(time, "time", lambda: wall_start + loop.selector.elapsed_seconds)
        patch.setattr("ledger.records.datetime", VirtualDatetime)
        return asyncio.run(coroutine, loop_factory=lambda: loop)
