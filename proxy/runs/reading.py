"""The read-only commands of `foregone runs`. They use a store snapshot, and start no ledger."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from guards.exact_json import Json
from ledger.queries.records import StoredRecord
from ledger.storage.store import Session
from proxy.runs import store, views
from proxy.runs.control import POLL_SECONDS, run_with_controller
from proxy.runs.directory import RunDirectory
from proxy.runs.rules.run import Run, RunChain
from proxy.state.settings import Settings
from proxy.state.stores import has_state, read_store, require_secret


def list_runs(settings: Settings, before: int | None, limit: int) -> Json:
    if not has_state(settings):
        return {"runs": [], "next": None}
    with _open_snapshot(settings) as (session, directory):
        return views.list_runs(session, directory.keys, before, limit)


def load_run(settings: Settings, run_id: str) -> tuple[RunDirectory, RunChain, Run]:
    with _open_snapshot(settings) as (session, directory):
        return directory, *store.load_run(session, directory.keys, run_id)


def get_run_details(settings: Settings, run_id: str) -> Json:
    with _open_snapshot(settings) as (session, directory):
        chain, run = store.load_run(session, directory.keys, run_id)
        is_orphaned = (
            run.has_effect and not directory.is_chain_locked(chain.root) and not directory.has_server(run.spec.upstream)
        )
        local_fields = {"directory": str(directory.path / chain.root / run.id), "unattended": is_orphaned}
        return views.get_run_details(session, chain, run) | local_fields


def iter_records(settings: Settings, run_id: str, cursor: int, follow: bool) -> Iterator[StoredRecord]:
    """Yield the chain's records after `cursor`. With `follow`, continue until the chain is idle."""
    while True:
        with _open_snapshot(settings) as (session, directory):
            chain, _ = store.load_run(session, directory.keys, run_id)
            page = store.list_records(session, chain.root, cursor)
        yield from page
        if page:
            cursor = page[-1].position
        elif follow and chain.next_run:
            time.sleep(POLL_SECONDS)
        else:
            return


@contextmanager
def _open_snapshot(settings: Settings) -> Iterator[tuple[Session, RunDirectory]]:
    """Recover orphaned chains first, so that no run appears to be working after its process was killed."""
    if not has_state(settings):
        raise store.NotFoundError(f"there are no runs in {settings.state_dir}")
    require_secret(settings)
    with read_store(settings) as (session, keys):
        directory = RunDirectory(settings.state_dir, keys)
        chains = [store.load_run(session, keys, root)[0] for root in store.list_due_chains(session, directory.id)]
        running_roots = [chain.root for chain in chains if chain.has_running_attempt]
        if not (orphaned_roots := [root for root in running_roots if not directory.is_chain_locked(root)]):
            yield session, directory
            return
    _recover_chains(settings, orphaned_roots)
    with read_store(settings) as (session, _):
        yield session, directory


def _recover_chains(settings: Settings, roots: list[str]) -> None:
    from proxy.runs.executor import recover_if_unlocked  # Imports the relay, which is slow and rarely needed here.

    run_with_controller(
        settings, lambda controller: asyncio.gather(*[recover_if_unlocked(controller, root) for root in roots])
    )
