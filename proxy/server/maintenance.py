"""The commands that modify a ledger. Each change is recorded, on a separate chain."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from ledger.maintenance import retention, rotation
from ledger.queries.conversations import has_conversation
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.state.settings import Settings
from proxy.state.stores import cache_generation, load_keys, open_ledger, open_store, read_store, translate_store_errors
from proxy.system.errors import CommandError

# No agent waits for these commands, so they use a longer timeout than `store_timeout`.
_MIN_STORE_TIMEOUT_SECONDS = 30


def rotate_key(settings: Settings) -> None:
    generation = _run_with_ledger(
        settings, "key", lambda ledger: ledger.transact(lambda transaction: rotation.rotate(transaction, ledger.keys))
    )
    cache_generation(settings, generation)


def prune(settings: Settings) -> int:
    from proxy.runs.runner import Runner

    async def prune_all(ledger: Ledger) -> int:
        await Runner(settings, ledger).prune()
        return await retention.prune(ledger, settings.retention_days)

    pruned_count = _run_with_ledger(settings, "prune", prune_all)
    _scrub_store(settings)
    return pruned_count


def erase(settings: Settings, conversation: str) -> int:
    """Erase a conversation's content. This is irreversible, so `conversation` must be the full id."""
    with read_store(settings) as (session, _):
        if not has_conversation(session, conversation):
            raise CommandError(f"no conversation has the id {conversation}; pass the full id, not a prefix")
    erased_count = _run_with_ledger(
        settings,
        "erase",
        lambda ledger: ledger.transact(lambda transaction: retention.erase(transaction, conversation)),
    )
    _scrub_store(settings)
    return erased_count


def _run_with_ledger[T](settings: Settings, command: str, work: Callable[[Ledger], Awaitable[T]]) -> T:
    command_settings = settings.model_copy(
        update={"store_timeout": max(settings.store_timeout, _MIN_STORE_TIMEOUT_SECONDS)}
    )

    async def run() -> T:
        async with open_ledger(command_settings, echo=False, command=command) as ledger:
            return await work(ledger)

    with translate_store_errors():
        return asyncio.run(run())


def _scrub_store(settings: Settings) -> None:
    with suppress(StoreUnavailable), closing(open_store(settings, load_keys(settings)).connect()) as connection:
        connection.scrub()
