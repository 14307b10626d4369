"""Executing a chain's effects in sequence, and recovering a chain after a crash."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import structlog

from ledger.storage.store import StoreUnavailable
from proxy.attempts.attempt import AGENT_LOG_NAME, AttemptRunner, open_attempt_runner
from proxy.attempts.trees import run_in_thread
from proxy.runs import candidates, launch
from proxy.runs.control import POLL_SECONDS, RunController
from proxy.runs.effect import Effect, StaleEffectError
from proxy.runs.rules import progress
from proxy.runs.rules.gate import Reason
from proxy.runs.rules.run import ATTEMPT_STATES, Run, RunChain, RunState
from proxy.runs.workspace import RunWorkspace
from proxy.system.errors import CommandError
from proxy.system.tasks import stop_all

_STOPPED = Reason("stopped", "Foregone was stopped during an attempt")

log = structlog.get_logger()


async def execute_chain(controller: RunController, root: str) -> None:
    """Execute effects until none is left. The caller must hold the chain's lock.

    Model calls go to `controller.settings.upstream`, never to the upstream of a stored spec.
    """
    async with AsyncExitStack() as stack:
        runners: dict[str | None, AttemptRunner] = {}

        async def get_runner(harness: str | None) -> AttemptRunner:
            if harness not in runners:
                settings = controller.settings.model_copy(update={"harness": harness or controller.settings.harness})
                runners[harness] = await stack.enter_async_context(open_attempt_runner(settings, controller.ledger))
            return runners[harness]

        async def dispatch_effect(effect: Effect) -> None:
            match effect.run.state:
                case state if effect.run.is_writing and state is not RunState.INTEGRATING:
                    await candidates.roll_back_candidate(effect)
                case RunState.QUEUED:
                    await launch.run_work_attempt(effect, await get_runner(effect.run.spec.harness))
                case RunState.SUBMITTED:
                    await launch.run_review_attempt(effect, await get_runner(effect.run.spec.harness))
                case RunState.FREEZING:
                    await candidates.freeze_candidate(effect)
                case RunState.CHECKING:
                    await candidates.check_candidate(effect)
                case RunState.INTEGRATING:
                    await candidates.integrate_candidate(effect)

        while run := (chain := await recover_chain(controller, root)).next_run:
            if run.retry_at <= time.time():
                effect = Effect(controller, chain, run)
                await _supervise_effect(effect, dispatch_effect(effect))
            elif run.failures >= progress.MAX_FAILURES:
                return
            else:
                await asyncio.sleep(POLL_SECONDS)


async def recover_chain(controller: RunController, root: str) -> RunChain:
    """Block runs with an orphaned attempt, and roll back abandoned write-backs. The caller must hold the lock."""
    chain, _ = await controller.load_run(root)
    for run in chain.runs:
        effect = Effect(controller, chain, run)
        if run.state in ATTEMPT_STATES:
            artifacts = await run_in_thread(effect.workspace.hash_artifacts, run.attempts[-1].id, [AGENT_LOG_NAME])
            with suppress(StaleEffectError):
                await effect.commit(partial(progress.block_run, artifacts=artifacts))
        elif run.is_writing and run.state is not RunState.INTEGRATING and run.retry_at <= time.time():
            await _supervise_effect(effect, candidates.roll_back_candidate(effect))
        chain = effect.chain
    await run_in_thread(_remove_unused_copies, controller, chain)
    return chain


async def recover_if_unlocked(controller: RunController, root: str) -> bool:
    """Recover the chain if its files are local. Return False if another process holds its lock."""
    if not await controller.is_local(root):
        return True
    with controller.directory.lock_chain(root) as is_acquired:
        if is_acquired:
            await recover_chain(controller, root)
        return is_acquired


def _remove_unused_copies(controller: RunController, chain: RunChain) -> None:
    for run in chain.runs:
        RunWorkspace(controller.directory, run).remove_unused_copies()


async def _supervise_effect(effect: Effect, coroutine: Coroutine[Any, Any, None]) -> None:
    """Run `coroutine`, cancel it if the effect becomes stale, and record its exception in the run."""
    task, watcher = asyncio.create_task(coroutine), asyncio.create_task(effect.wait_until_stale())
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        await stop_all([task, watcher])
        await _pause_after_shutdown(effect)
        raise
    await stop_all([task, watcher])
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, StaleEffectError):
        with suppress(StaleEffectError):
            await effect.commit(lambda chain, run: _record_error(chain, run, error))


async def _pause_after_shutdown(effect: Effect) -> None:
    """This process terminated the attempt itself, so the run is paused instead of blocked."""

    def pause_run(chain: RunChain, run: Run) -> None:
        if run.state in ATTEMPT_STATES:
            progress.interrupt_effect(chain, run, "pause", _STOPPED)

    with suppress(StoreUnavailable):
        await effect.controller.update_run(effect.run.id, pause_run)


def _record_error(chain: RunChain, run: Run, error: BaseException) -> None:
    if isinstance(error, CommandError) and not run.is_writing:
        progress.interrupt_effect(chain, run, "pause", Reason("cannot-start", str(error)))
        return
    if not isinstance(error, OSError | StoreUnavailable):
        log.error("an effect failed", run=run.id, exc_info=error)
    progress.record_failure(chain, run, Reason("effect-failed", f"while {run.state}: {error}"), time.time())
