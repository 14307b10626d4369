"""`/api/cost`: the report of `foregone cost`, updated incrementally because an open panel requests it repeatedly."""

import asyncio
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import cast

from aiohttp import web

from guards.exact_json import Json
from ledger.queries.records import iter_records, list_records_after
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from proxy.admin.replies import ApiError, Backend, build_json_response, get_choice
from proxy.cost.records import EVENTS
from proxy.cost.report import GROUPINGS, CostAccumulator, Grouping
from proxy.cost.store import iter_cost_records
from proxy.reports.audit import parse_timestamp
from proxy.state.prices import get_price_book
from proxy.system.errors import UsageError

_CACHED_REPORT_COUNT = 4
_PAGE_SIZE = 2000
_READ_TIMEOUT_SECONDS = 300
"""The first read of a report scans its whole time range."""


@dataclass
class _Progress:
    accumulator: CostAccumulator
    cursor: int
    conversations: set[str] = field(default_factory=set)
    """Those of which the accumulator has seen a record."""

    def add_record(self, record: Json) -> None:
        self.accumulator.add_record(record)
        if conversation := record["payload"].get("conversation"):
            self.conversations.add(conversation)

    def add_new_records(self, session: Session) -> None:
        while page := list_records_after(session, self.cursor, _PAGE_SIZE, events=EVENTS):
            for stored in page:
                record = stored.record
                conversation = record["payload"].get("conversation")
                if conversation and conversation not in self.conversations:
                    self._add_preceding_records(session, conversation)
                self.add_record(record)
                self.cursor = stored.position

    def _add_preceding_records(self, session: Session, conversation: str) -> None:
        """A resumed conversation's records from before the time range show whether its next call missed the cache."""
        for stored in iter_records(session, conversation=conversation, events=EVENTS):
            if stored.position > self.cursor:
                return
            self.add_record(stored.record)


class IncrementalCostReport:
    """Records are append-only, so each call reads only those that are new since the previous call."""

    def __init__(self, service: Backend, by: Grouping, since: str | None, until: str | None) -> None:
        self._service = service
        self._by, self._since, self._until = by, since, until
        self._progress: _Progress | None = None

    async def load(self) -> Json:
        """Return the current report. The prices are loaded and the records are summed in a reader thread."""
        # A read that times out continues in its thread, so its progress must not be shared with the next read.
        progress, self._progress = self._progress, None
        update = partial(self._update, progress)
        try:
            self._progress, report = await self._service.ledger.read(update, _READ_TIMEOUT_SECONDS)
        except ValueError as error:
            raise ApiError(500, f"the store holds an invalid record: {error}; run `foregone verify`") from error
        return report

    def _update(self, progress: _Progress | None, session: Session) -> tuple[_Progress, Json]:
        if progress is None:
            accumulator = CostAccumulator(get_price_book(self._service.settings), self._by, self._since, self._until)
            progress = _Progress(accumulator, get_last_position(session))
            for record in iter_cost_records(session, self._since, self._until):
                progress.add_record(record)
        else:
            progress.add_new_records(session)
        return progress, progress.accumulator.build_report()


def build_routes(service: Backend) -> list[web.RouteDef]:
    get_report = lru_cache(_CACHED_REPORT_COUNT)(partial(IncrementalCostReport, service))
    # The request path shares the ledger's reader threads, so reports use one at a time.
    lock = asyncio.Lock()

    async def get_cost(request: web.Request) -> web.Response:
        by = cast(Grouping, get_choice(request, "by", GROUPINGS, "day"))
        since, until = _parse_time_bound(request, "since"), _parse_time_bound(request, "until")
        if since and until and since >= until:
            raise ApiError(400, f"since ({since}) must be before until ({until}), which is exclusive")
        async with lock:
            return build_json_response(await get_report(by, since, until).load())

    return [web.get("/api/cost", get_cost)]


def _parse_time_bound(request: web.Request, name: str) -> str | None:
    try:
        return parse_timestamp(request.query.get(name))
    except UsageError as error:
        raise ApiError(400, f"{name}: {error}") from error
