"""The background jobs of `foregone serve`: runs, retention and webhook delivery."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from ledger.maintenance import retention
from ledger.maintenance.retention import DAY
from ledger.maintenance.triggers import prune_triggers
from ledger.writer.ledger import Ledger
from proxy.runs.runner import Runner
from proxy.state.settings import Settings
from proxy.state.webhook import open_outbox
from proxy.system.tasks import Job, schedule_jobs, stop_all

if TYPE_CHECKING:
    from proxy.relay.service import Service

_PRUNE_INTERVAL_SECONDS = 60


@asynccontextmanager
async def run_background_jobs(service: Service, jobs: Sequence[Job] = ()) -> AsyncIterator[None]:
    """Schedule the built-in jobs, and `jobs` in the elected process. Exiting cancels them."""
    settings, ledger = service.settings, service.ledger
    leader_jobs = [*jobs, _throttle_job(lambda: _prune_ledger(settings, ledger), settings)]
    if outbox := await open_outbox(settings, ledger):
        leader_jobs.append(outbox.deliver)
    runner = Runner(settings, ledger)
    try:
        with runner.register_server():
            async with schedule_jobs(
                ledger, leader_jobs, [runner.start_due_chains, _throttle_job(runner.prune, settings)]
            ):
                yield
    finally:
        await stop_all(runner.tasks.values())


async def _prune_ledger(settings: Settings, ledger: Ledger) -> None:
    await retention.prune(ledger, settings.retention_days)
    await prune_triggers(ledger, time.time() - settings.retention_days * DAY)


def _throttle_job(job: Job, settings: Settings) -> Job:
    """Wrap `job` so that it runs at most once per pruning interval."""
    next_time = 0.0

    async def run_if_due() -> None:
        nonlocal next_time
        if time.monotonic() >= next_time:
            await job()
            next_time = time.monotonic() + min(_PRUNE_INTERVAL_SECONDS, settings.retention_days * DAY)

    return run_if_due
