"""Commands that write to the ledger from a terminal: a cycle, a probe and a rollback."""

import asyncio
import signal
import sys
import time
from collections.abc import Awaitable, Callable

from guards.exact_json import Json
from ledger.maintenance import revisions
from ledger.writer.ledger import Ledger
from proxy.improve.report import explain_cycle, format_cycle
from proxy.improve.store.cycles import Cycle
from proxy.improve.store.queries import get_cycle_details
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger, read_store, translate_store_errors
from proxy.system import event_loop
from proxy.system.errors import CommandError, UsageError
from proxy.system.logs import configure_logging
from proxy.system.process import raise_open_file_limit
from proxy.system.text import escape_control_codes, print_report

Experiment = Callable[[Ledger, Callable[[str], None]], Awaitable[Cycle]]

_PROGRESS_INTERVAL_SECONDS = 2


def run_in_foreground(settings: Settings, command: str, experiment: Experiment, as_json: bool) -> Json:
    """Run `experiment`, printing progress to standard error and the report to standard output."""
    configure_logging("error")
    raise_open_file_limit()
    with translate_store_errors():
        cycle = event_loop.run(_run_until_interrupted(settings, command, experiment))
    with read_store(settings) as (session, keys):
        report = explain_cycle(get_cycle_details(session, keys, cycle.id) or {})
    print_report(report, format_cycle, as_json)
    return report


async def _run_until_interrupted(settings: Settings, command: str, experiment: Experiment) -> Cycle:
    async with open_ledger(settings, False, command) as ledger:
        task = asyncio.ensure_future(experiment(ledger, _ProgressPrinter().print_line))
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        try:
            return await task
        except asyncio.CancelledError:
            raise CommandError("interrupted. Run the same command to resume from the finished attempts") from None


class _ProgressPrinter:
    """Rate-limits progress lines by their first word, which is the stage name."""

    def __init__(self) -> None:
        self._next_print_times: dict[str, float] = {}

    def print_line(self, line: str) -> None:
        stage = line.partition(" ")[0]
        if time.monotonic() >= self._next_print_times.get(stage, 0):
            self._next_print_times[stage] = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
            print(escape_control_codes(line), file=sys.stderr, flush=True)


async def roll_back_revision(settings: Settings, revision_id: str) -> list[Json]:
    """Roll back a revision and its descendants. Return one `revision/rolled-back` payload per scope."""
    with translate_store_errors():
        async with open_ledger(settings, False, "revisions") as ledger:
            records = await ledger.transact(lambda transaction: revisions.roll_back(transaction, revision_id))
    if not records:
        raise UsageError(f"{revision_id} is not an applied revision, or is already rolled back; see `revisions list`")
    return [record.payload for record in records]
