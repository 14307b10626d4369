"""The commands that start and control runs. They communicate with other processes only through the store and locks."""

import asyncio
import secrets
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from guards.exact_json import Json
from ledger.storage.store import StoreUnavailable
from ledger.storage.tables import get_last_position
from proxy.attempts.credentials import bind_upstream
from proxy.runs import report, store
from proxy.runs.control import POLL_SECONDS, RunController, generate_run_id, run_with_controller
from proxy.runs.executor import execute_chain, recover_chain, recover_if_unlocked
from proxy.runs.reading import load_run
from proxy.runs.rules.commands import RunCommand
from proxy.runs.rules.run import ACTIVE_STATES, CommandRejectedError, Run, RunChain, RunState, get_root_id
from proxy.runs.rules.spec import RunSpec
from proxy.runs.specs import read_spec
from proxy.runs.views import summarize_run
from proxy.state.settings import Settings, format_validation_error
from proxy.state.webhook import open_outbox
from proxy.system.errors import CommandError, UsageError
from proxy.system.tasks import Job, schedule_jobs, stop_all

_TERMINATION_TIMEOUT_SECONDS = 10
_WEBHOOK_FLUSH_TIMEOUT_SECONDS = 5
_USAGE_INTERVAL_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NO_SERVER_MESSAGE = "--detach requires a running `foregone serve --enable-runs` with this state directory and upstream"


def start_run(settings: Settings, spec_path: Path, detach: bool) -> Json:
    spec, run_id = read_spec(spec_path, settings), generate_run_id()

    async def start(controller: RunController) -> Json:
        if not detach:
            return await _follow_run(controller, run_id, lambda _: controller.create_run(run_id, spec, False, run_id))
        if not controller.directory.has_server(spec.upstream):
            raise UsageError(_NO_SERVER_MESSAGE)
        return await controller.create_run(run_id, spec, True, run_id)

    return run_with_controller(settings if detach else bind_upstream(settings, spec.upstream), start)


def create_command(command_id: str | None, **fields: Any) -> RunCommand:
    try:
        return RunCommand(id=secrets.token_hex() if command_id is None else command_id, **fields)
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from None


def send_command(settings: Settings, run_id: str, command: RunCommand) -> Json:
    """If `command` interrupts an attempt, wait until the process that runs it has released the chain."""
    load_run(settings, run_id)

    async def send(controller: RunController) -> Json:
        await recover_if_unlocked(controller, root := get_root_id(run_id))
        summary = await controller.execute_command(run_id, command)
        deadline = time.monotonic() + _TERMINATION_TIMEOUT_SECONDS
        while not await recover_if_unlocked(controller, root) and time.monotonic() < deadline:
            chain, _ = await controller.load_run(run_id)
            if (run := chain.next_run) and not run.is_writing:
                break
            await asyncio.sleep(POLL_SECONDS / 4)
        return summary

    return run_with_controller(settings, send)


def resume_run(settings: Settings, run_id: str, command: RunCommand, detach: bool | None) -> tuple[Json, bool]:
    """Send a resume or integrate command. Return the run's summary, and whether a `serve` executes the run."""
    directory, chain, run = load_run(settings, run_id)
    has_server = directory.has_server(run.spec.upstream)
    if detach and not has_server:
        raise UsageError(_NO_SERVER_MESSAGE)
    detached = chain.detached and has_server if detach is None else detach

    async def resume(controller: RunController) -> Json:
        if not await controller.is_local(chain.root):
            raise CommandError(
                f"the files of {run_id} are not in state_dir {settings.state_dir}; "
                "run this command with the state directory in which the run was started"
            )
        if detached:
            return await controller.execute_command(run_id, command, detached=True)

        async def submit(has_lock: bool) -> None:
            recovered = (await recover_chain(controller, chain.root)).find_run(run_id) if has_lock else None
            if not (recovered and _is_redundant(command, recovered)):
                await controller.execute_command(run_id, command, detached=False)

        return await _follow_run(controller, run_id, submit)

    return run_with_controller(settings if detached else bind_upstream(settings, run.spec.upstream), resume), detached


def load_revised_spec(settings: Settings, run_id: str, spec_path: Path) -> RunSpec:
    _, _, run = load_run(settings, run_id)
    return read_spec(spec_path, settings.model_copy(update={"upstream": run.spec.upstream}))


def _is_redundant(command: RunCommand, run: Run) -> bool:
    """A run whose process was killed is still active, so it needs an executor but no transition."""
    states = ACTIVE_STATES if command.action == "resume" else (RunState.INTEGRATING,)
    return run.state in states and command.expect_revision in (None, run.revision)


async def _follow_run(controller: RunController, run_id: str, submit: Callable[[bool], Awaitable[object]]) -> Json:
    """Await `submit(has_lock)`, then print progress until the chain is idle, executing it unless another process does.

    Return the summary of the run, or of the child that replaced it after a conflict.
    """
    root, ledger = get_root_id(run_id), controller.ledger
    async with AsyncExitStack() as stack:
        signals = _install_signal_handlers(stack)
        if outbox := await open_outbox(controller.settings, ledger):
            stack.push_async_callback(_flush_webhook, outbox.deliver)
            await stack.enter_async_context(schedule_jobs(ledger, [outbox.deliver]))
        printer = _RunProgressPrinter(controller, root, await controller.read_store(get_last_position))
        # Lock before submitting, so that a `serve` on the same store does not execute the run.
        has_lock = stack.enter_context(controller.directory.lock_chain(root))
        await submit(has_lock)
        execute = execute_chain if has_lock else _execute_when_unlocked
        tasks = [
            asyncio.create_task(execute(controller, root)),
            asyncio.create_task(_pause_on_signal(signals, controller, run_id)),
            asyncio.create_task(printer.poll_store()),
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await stop_all(tasks)
        done.pop().result()
        await printer.print_new_records()
        chain, run = await controller.load_run(run_id)
    for member in chain.runs:
        if member.parent == run.id and run.state is RunState.CONFLICT:
            run = member
    return summarize_run(chain, run)


async def _execute_when_unlocked(controller: RunController, root: str) -> None:
    while (await controller.load_run(root))[0].next_run:
        with controller.directory.lock_chain(root) as is_acquired:
            if is_acquired:
                await execute_chain(controller, root)
                return
        await asyncio.sleep(POLL_SECONDS)


def _install_signal_handlers(stack: AsyncExitStack) -> asyncio.Semaphore:
    """Return a semaphore that each stop signal releases once."""
    loop, signals = asyncio.get_running_loop(), asyncio.Semaphore(0)
    for signal_number in _STOP_SIGNALS:
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # Respect nohup.
            loop.add_signal_handler(signal_number, signals.release)
            stack.callback(loop.remove_signal_handler, signal_number)
    return signals


async def _pause_on_signal(signals: asyncio.Semaphore, controller: RunController, run_id: str) -> None:
    """Pause the chain on the first signal. Return on the second, which makes the command exit immediately."""
    await signals.acquire()
    with suppress(CommandRejectedError):
        await controller.execute_command(run_id, create_command(None, action="pause", mode="interrupt", chain=True))
    await signals.acquire()


async def _flush_webhook(deliver: Job) -> None:
    with suppress(TimeoutError, StoreUnavailable):
        await asyncio.wait_for(deliver(), _WEBHOOK_FLUSH_TIMEOUT_SECONDS)


class _RunProgressPrinter:
    def __init__(self, controller: RunController, root: str, cursor: int) -> None:
        self._controller = controller
        self._root = root
        self._cursor = cursor
        self._printed_tokens = 0
        self._printed_at = 0.0

    async def poll_store(self) -> None:
        while True:
            with suppress(StoreUnavailable):
                await self.print_new_records()
                if time.monotonic() - self._printed_at > _USAGE_INTERVAL_SECONDS:
                    chain, _ = await self._controller.load_run(self._root)
                    self._print_usage(chain)
            await asyncio.sleep(POLL_SECONDS)

    async def print_new_records(self) -> None:
        read_store = self._controller.read_store
        while page := await read_store(partial(store.list_records, root=self._root, cursor=self._cursor)):
            self._cursor = page[-1].position
            for stored in page:
                self._print_line(report.format_record(stored.record))

    def _print_usage(self, chain: RunChain) -> None:
        if chain.has_running_attempt and chain.budget.spent_tokens > self._printed_tokens:
            self._printed_tokens = chain.budget.spent_tokens
            self._print_line(f"  {report.format_budget(chain.budget.model_dump())}")

    def _print_line(self, line: str) -> None:
        self._printed_at = time.monotonic()
        with suppress(OSError):  # A closed terminal must not prevent the run from being paused.
            print(line, file=sys.stderr, flush=True)
