"""Executing and pruning runs under `serve`. The executor is imported when the first run is due."""

import asyncio
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ledger.maintenance.retention import DAY
from ledger.writer.ledger import Ledger
from proxy.attempts.trees import remove_tree, run_in_thread
from proxy.runs import store
from proxy.runs.control import RunController
from proxy.state.settings import Settings
from proxy.system.tasks import run_logged

_MAX_CONCURRENT_CHAINS = 4


class Runner:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.tasks: dict[str, asyncio.Task[None]] = {}
        """Keyed by root id. The caller cancels them at shutdown."""
        self._controller = RunController(settings, ledger)
        self._upstream_digest = store.hash_upstream(ledger.keys, settings.upstream) if settings.enable_runs else None
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CHAINS)

    def register_server(self) -> AbstractContextManager[object]:
        """With `enable_runs`, signal to `foregone run --detach` that this process executes runs."""
        directory, settings = self._controller.directory, self._controller.settings
        return directory.register_server(settings.upstream) if settings.enable_runs else nullcontext()

    async def start_due_chains(self) -> None:
        directory = self._controller.directory
        if not directory.path.exists():
            return
        self.tasks = {root: task for root, task in self.tasks.items() if not task.done()}
        due_chains = await self._controller.read_store(partial(store.list_due_chains, directory_id=directory.id))
        for root, upstream_digest in due_chains.items():
            if root not in self.tasks:
                self.tasks[root] = asyncio.create_task(run_logged(partial(self._process_chain, root, upstream_digest)))

    async def prune(self) -> None:
        """Delete the specs and files of chains that were decided more than `retention_days` ago."""
        controller, directory = self._controller, self._controller.directory
        if not directory.path.exists():
            return
        cutoff = time.time() - controller.settings.retention_days * DAY
        list_expired = partial(store.list_expired_chains, directory_id=directory.id, cutoff=cutoff)
        for root in await controller.read_store(list_expired):
            delete_chain = partial(store.delete_chain, root=root, cutoff=cutoff)
            with directory.lock_chain(root) as is_acquired:
                if is_acquired and await controller.ledger.transact(delete_chain):
                    await run_in_thread(remove_tree, directory.path / root)

    async def _process_chain(self, root: str, upstream_digest: str) -> None:
        from proxy.runs.executor import execute_chain, recover_chain

        # `upstream_key` is valid only for this process's upstream, so a chain for another is recovered, not executed.
        can_execute = upstream_digest == self._upstream_digest
        async with self._semaphore if can_execute else nullcontext():
            with self._controller.directory.lock_chain(root) as is_acquired:
                if is_acquired:
                    await (execute_chain if can_execute else recover_chain)(self._controller, root)
