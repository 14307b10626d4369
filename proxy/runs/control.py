"""Creating, loading and updating runs. Each update is one store transaction."""

import json
import secrets
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from guards.exact_json import Json
from ledger.records import format_timestamp
from ledger.storage.store import Session
from ledger.storage.transaction import Transaction
from ledger.writer.ledger import Ledger
from proxy.runs import store
from proxy.runs.directory import RunDirectory
from proxy.runs.rules.commands import RunCommand, apply_command
from proxy.runs.rules.progress import RunUpdate
from proxy.runs.rules.run import CommandRejectedError, Run, RunBudget, RunChain
from proxy.runs.rules.spec import RunSpec
from proxy.runs.views import summarize_run
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger, translate_store_errors
from proxy.system import event_loop
from proxy.system.errors import CommandError
from proxy.system.logs import configure_logging

# No model call blocks on these transactions, so their timeout can be longer than `store_timeout`.
STORE_TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.2


def generate_run_id() -> str:
    return "run-" + secrets.token_hex(5)


def get_timestamp() -> str:
    return format_timestamp(datetime.now(UTC))


class RunController:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.directory = RunDirectory(settings.state_dir, ledger.keys)

    async def read_store[T](self, query: Callable[[Session], T]) -> T:
        return await self.ledger.read(query, STORE_TIMEOUT_SECONDS)

    async def load_run(self, run_id: str) -> tuple[RunChain, Run]:
        return await self.read_store(lambda session: store.load_run(session, self.ledger.keys, run_id))

    async def is_local(self, root: str) -> bool:
        """Whether the chain's files are in this process's state directory."""
        return await self.read_store(lambda session: store.get_directory_id(session, root)) == self.directory.id

    async def update_run[T](self, run_id: str, update: RunUpdate[T]) -> T:
        return await self.ledger.transact(
            lambda transaction: self._apply_update(transaction, run_id, update), STORE_TIMEOUT_SECONDS
        )

    async def create_run(self, run_id: str, spec: RunSpec, detached: bool, command_id: str) -> Json:
        directory_id = self.directory.id

        def insert_run(transaction: Transaction) -> Json:
            chain = RunChain(runs=[], budget=RunBudget(**spec.budget.model_dump()), detached=detached)
            chain.add_run(run := Run(id=run_id, created_at=get_timestamp(), spec=spec))
            store.insert_chain(transaction, self.ledger.keys, chain, directory_id)
            return summarize_run(chain, run)

        return await self._transact_idempotently(command_id, spec.model_dump(), insert_run)

    async def execute_command(self, run_id: str, command: RunCommand, detached: bool | None = None) -> Json:
        """Apply `command` and set `detached` unless it is None, or raise CommandRejectedError and change nothing."""

        def update(chain: RunChain, run: Run) -> Json:
            apply_command(chain, run, command)
            chain.detached = chain.detached if detached is None else detached
            return summarize_run(chain, run)

        return await self._transact_idempotently(
            command.id,
            [run_id, command.model_dump()],
            lambda transaction: self._apply_update(transaction, run_id, update),
        )

    async def _transact_idempotently(
        self, command_id: str, request: Any, execute: Callable[[Transaction], Json]
    ) -> Json:
        # The digest of this text is stored, so it needs the standard library's exact separators and escapes.
        keys, request_text = self.ledger.keys, json.dumps(request, sort_keys=True)

        def execute_once(transaction: Transaction) -> Json:
            return store.run_idempotently(transaction, keys, command_id, request_text, lambda: execute(transaction))

        return await self.ledger.transact(execute_once, STORE_TIMEOUT_SECONDS)

    def _apply_update[T](self, transaction: Transaction, run_id: str, update: RunUpdate[T]) -> T:
        chain, run = store.load_run(transaction, self.ledger.keys, run_id)
        result = update(chain, run)
        store.save_chain(transaction, self.ledger.keys, chain)
        return result


def run_with_controller[T](settings: Settings, function: Callable[[RunController], Awaitable[T]]) -> T:
    """The synchronous entry point for the command line: open the ledger and await `function` in a new event loop."""

    async def main() -> T:
        configure_logging("error")
        async with open_ledger(settings, echo=False, command="run") as ledger:
            return await function(RunController(settings, ledger))

    try:
        with translate_store_errors():
            return event_loop.run(main())
    except CommandRejectedError as error:
        raise CommandError(str(error)) from None
