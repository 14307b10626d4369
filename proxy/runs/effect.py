"""The context of one executing effect: an operation outside the store whose result advances a run."""

import asyncio
from contextlib import suppress

from ledger.storage.store import StoreUnavailable
from proxy.runs.control import POLL_SECONDS, RunController
from proxy.runs.rules.progress import RunUpdate
from proxy.runs.rules.run import Run, RunChain
from proxy.runs.workspace import RunWorkspace

_STORE_RETRY_SECONDS = 1


class StaleEffectError(Exception):
    """The run's state or epoch has changed since the effect started."""


class Effect:
    def __init__(self, controller: RunController, chain: RunChain, run: Run) -> None:
        self.controller = controller
        self.chain = chain
        """The latest version that was read from the store."""
        self.run = run
        """The version at the start of the effect, or after its last commit."""
        self._pending_update: RunUpdate[None] | None = None
        self._has_pending_update = asyncio.Event()

    @property
    def workspace(self) -> RunWorkspace:
        return RunWorkspace(self.controller.directory, self.run)

    async def commit[T](self, update: RunUpdate[T]) -> T:
        """Store `update`, or raise StaleEffectError and store nothing."""

        def update_if_current(chain: RunChain, run: Run) -> T:
            if (run.epoch, run.state) != (self.run.epoch, self.run.state):
                raise StaleEffectError
            return update(chain, run)

        result, self.run = await self._update_with_retry(update_if_current)
        return result

    async def commit_unconditionally(self, update: RunUpdate[None]) -> None:
        """Store an update that is valid in every state of the run."""
        await self._update_with_retry(update)

    def schedule_update(self, update: RunUpdate[None]) -> None:
        """Queue an unconditional update for `wait_until_stale` to store. It replaces any pending one."""
        self._pending_update = update
        self._has_pending_update.set()

    async def wait_until_stale(self) -> None:
        """Poll the store until a command from any process invalidates the effect."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._has_pending_update.wait()
            self._has_pending_update.clear()
            with suppress(StoreUnavailable):
                if update := self._pending_update:
                    await self.controller.update_run(self.run.id, update)
                    if self._pending_update is update:
                        self._pending_update = None
                self.chain, run = await self.controller.load_run(self.run.id)
                if run.epoch != self.run.epoch:
                    return

    async def _update_with_retry[T](self, update: RunUpdate[T]) -> tuple[T, Run]:
        """Retry throughout a store outage, because reproducing the result would cost tokens."""
        while True:
            with suppress(StoreUnavailable):
                result, self.chain, run = await self.controller.update_run(
                    self.run.id, lambda chain, run: (update(chain, run), chain, run)
                )
                return result, run
            await asyncio.sleep(_STORE_RETRY_SECONDS)
