"""Polling for a change that another task or process makes."""

import asyncio
import inspect
import time


async def wait_until(predicate, timeout=120):
    """Return the first true result of `predicate`, which may return a coroutine."""
    deadline = time.monotonic() + timeout
    while not (value := await result if inspect.iscoroutine(result := predicate()) else result):
        assert time.monotonic() < deadline, f"{predicate!r} was still false after timeout={timeout} s"
        await asyncio.sleep(0.01)
    return value
