"""Scheduling, logging and cancelling background jobs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog

from ledger.records import Record
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger

Job = Callable[[], Awaitable[object]]

_TICK_SECONDS = 2
_WAKEUP_EVENTS = ("run/", "trigger/")

log = structlog.get_logger()


async def stop_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel `tasks` and wait until they have finished."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_logged(job: Job) -> None:
    try:
        await job()
    except StoreUnavailable:
        pass  # The ledger has logged the error, and the next tick retries the job.
    except Exception:
        log.exception("a background job failed")


@asynccontextmanager
async def schedule_jobs(
    ledger: Ledger, leader_jobs: Sequence[Job], local_jobs: Sequence[Job] = ()
) -> AsyncIterator[None]:
    """Start each job that is not running, on every tick and after each run or trigger record. Exiting cancels them.

    `leader_jobs` run only in the elected process. `local_jobs` run in every process, and do their own locking.
    """
    wakeup = asyncio.Event()
    tasks: dict[Job, asyncio.Task[None]] = {}

    def handle_record(record: Record) -> None:
        if record.event.startswith(_WAKEUP_EVENTS):
            wakeup.set()

    async def run_ticks() -> None:
        while True:
            wakeup.clear()
            for job in [*local_jobs, *leader_jobs] if await ledger.is_elected() else local_jobs:
                if job not in tasks or tasks[job].done():
                    tasks[job] = asyncio.create_task(run_logged(job))
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await wakeup.wait()

    ledger.subscribe_records(handle_record)
    ticker = asyncio.create_task(run_ticks())
    try:
        yield
    finally:
        await stop_all([ticker, *tasks.values()])
