"""Automatic cycles, which `serve` starts on a trigger if the setting `improve_spec` is set."""

import asyncio
import importlib
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

import structlog

from ledger.maintenance import triggers
from ledger.queries.records import list_records_after
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from ledger.storage.transaction import Transaction
from proxy.attempts.credentials import is_same_upstream
from proxy.improve.rules.triggers import EVENTS, TriggerDetector
from proxy.improve.spec import ImproveSpec, read_spec
from proxy.improve.store import cycles
from proxy.runs.control import get_timestamp
from proxy.state.settings import Settings
from proxy.system.errors import CommandError, UsageError

if TYPE_CHECKING:
    from proxy.relay.service import Service

_PAGE_SIZE = 1000
_RETRY_DELAY_SECONDS = 3600

log = structlog.get_logger()


def load_configured_spec(settings: Settings) -> ImproveSpec | None:
    """Read `settings.improve_spec`. Raises UsageError if it is invalid, so that `serve` fails at startup."""
    if settings.improve_spec is None:
        return None
    spec = read_spec(settings.improve_spec, ImproveSpec)
    if spec.upstream and not is_same_upstream(spec.upstream, settings.upstream):
        raise UsageError(f"{settings.improve_spec}: upstream differs from the proxy's upstream; match it or omit it")
    return spec


def create_job(service: Service, spec: ImproveSpec) -> Callable[[], Awaitable[None]]:
    return _CycleScheduler(service, spec).poll


class _CycleScheduler:
    def __init__(self, service: Service, spec: ImproveSpec) -> None:
        self._settings, self._ledger, self._spec = service.settings, service.ledger, spec
        self._detector = TriggerDetector()
        self._cursor: int | None = None
        self._not_before = 0.0
        self._watching_since = get_timestamp()

    async def poll(self) -> None:
        ledger = self._ledger
        last_cycle = await ledger.read(lambda session: cycles.find_newest_cycle(session, "kind", "improve"))
        if (
            time.time() >= self._not_before
            and last_cycle
            and last_cycle.state == "open"
            and last_cycle.trigger != "command"
        ):
            await self._run_cycle(last_cycle.trigger)
        elif time.time() < max(self._not_before, self._get_cooldown_end(last_cycle)):
            self._cursor, self._watching_since = None, get_timestamp()
        elif trigger := await self._find_trigger():
            await self._run_cycle(trigger)

    def _get_cooldown_end(self, last_cycle: cycles.Cycle | None) -> float:
        """Measured from the newest stored cycle, so that it survives restarts and applies to all replicas."""
        return (
            datetime.fromisoformat(last_cycle.started_at).timestamp() + self._spec.cooldown_hours * 3600
            if last_cycle
            else 0
        )

    async def _find_trigger(self) -> str | None:
        ledger = self._ledger
        if self._cursor is None:
            # Start one page back, because traffic may have been recorded before the first poll.
            self._detector, self._cursor = TriggerDetector(), await ledger.read(get_last_position) - _PAGE_SIZE
        while page := await ledger.read(
            partial(list_records_after, cursor=self._cursor, limit=_PAGE_SIZE, events=EVENTS)
        ):
            self._cursor = page[-1].position
            for record in (stored.record for stored in page):
                is_new = record["recordedAt"] >= self._watching_since
                if is_new and (kind := self._detector.observe_record(record["event"], record["payload"])):
                    detected = triggers.Trigger(record["id"], "traffic", kind)
                    return await ledger.transact(partial(self._consume_triggers, detected=detected))
        return await ledger.transact(self._consume_triggers) if await ledger.read(self._list_pending_triggers) else None

    def _list_pending_triggers(self, session: Session) -> list[triggers.Trigger]:
        return triggers.list_pending_triggers(session, self._ledger.keys)

    def _consume_triggers(self, transaction: Transaction, detected: triggers.Trigger | None = None) -> str | None:
        """Consume all pending triggers for one cycle. Return the trigger kind, or None if none was consumed."""
        if detected:
            triggers.store_trigger(transaction, self._ledger.keys, detected)
        consumed = [
            trigger
            for trigger in self._list_pending_triggers(transaction)
            if triggers.consume_trigger(transaction, self._ledger.keys, trigger)
        ]
        return (detected.kind if detected else "api") if consumed else None

    async def _run_cycle(self, trigger: str) -> None:
        # Importing SciPy takes seconds, and must not block the event loop.
        module = await asyncio.to_thread(importlib.import_module, "proxy.improve.cycle")
        self._not_before = time.time() + _RETRY_DELAY_SECONDS
        try:
            cycle = await module.run_cycle(self._settings, self._ledger, self._spec, log.debug, trigger=trigger)
        except CommandError as error:
            log.error("an improvement cycle could not run", trigger=trigger, why=str(error).partition("\n")[0])
        else:
            self._not_before = 0
            log.info("an improvement cycle ended", cycle=cycle.id, ending=cycle.ending["event"])
        finally:
            self._cursor, self._watching_since = None, get_timestamp()
