"""The JSON API for the status, conversations, plans, records and savings."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from guards.exact_json import Json, loads_object
from ledger.queries.conversations import find_conversation, list_conversations
from ledger.queries.plans import get_plan_details, get_record_details
from ledger.queries.records import read_feed
from ledger.queries.timeline import KINDS, describe_conversation, get_timeline, list_calls, summarize_plan
from ledger.storage.store import Session
from ledger.storage.tables import load_contents
from proxy.admin.events import parse_record_filter
from proxy.admin.replies import Backend, build_json_response, get_choice, get_integer, query_store, require_found
from proxy.reports.status import collect_sections
from proxy.savings.backoff import list_backoff_states
from proxy.savings.holdout import build_holdout_report
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings

_MAX_PAGE_SIZE = 1000
_UNCACHED_CPU_SECONDS = 0.02
_CACHE_SECONDS_PER_CPU_SECOND = 50


def build_routes(service: Backend) -> list[web.RouteDef]:
    handlers: dict[str, Callable[[Backend, web.Request], Awaitable[web.Response]]] = {
        "/api/status": _get_status,
        "/api/conversations": _list_conversations,
        "/api/conversations/{id}": _get_conversation,
        "/api/conversations/{id}/calls": _list_calls,
        "/api/conversations/{id}/timeline": _get_timeline,
        "/api/plans/{digest}": _get_plan,
        "/api/evidence/{digest}": _get_evidence,
        "/api/records": _list_records,
        "/api/records/{id}": _get_record,
        "/api/savings": partial(_get_savings, _SavingsCache(service.settings)),
    }
    return [web.get(path, partial(handler, service)) for path, handler in handlers.items()]


def _parse_limit(request: web.Request) -> int:
    return get_integer(request, "limit", 50, 1, _MAX_PAGE_SIZE)


def _parse_pagination(request: web.Request) -> tuple[int | None, int]:
    return get_integer(request, "before", None), _parse_limit(request)


async def _get_status(service: Backend, request: web.Request) -> web.Response:
    ledger = service.ledger
    store = {"name": ledger.store_name, "problems": [ledger.problem] if ledger.problem else []}
    return build_json_response(
        {"store": store} | await query_store(service, partial(collect_sections, settings=service.settings))
    )


async def _list_conversations(service: Backend, request: web.Request) -> web.Response:
    before, limit = _parse_pagination(request)
    labels = {name: request.query.get(name) for name in ("harness", "model", "attempt")}
    rows = await query_store(service, lambda session: list_conversations(session, before, limit + 1, **labels))
    next_position = rows[limit - 1]["position"] if len(rows) > limit else None
    return build_json_response({"conversations": list(map(describe_conversation, rows[:limit])), "next": next_position})


async def _query_conversation(
    service: Backend, request: web.Request, view: Callable[[Session, Json], Json]
) -> web.Response:
    def query(session: Session) -> Json:
        return view(session, require_found(find_conversation(session, request.match_info["id"]), "conversation"))

    return build_json_response(await query_store(service, query))


async def _get_conversation(service: Backend, request: web.Request) -> web.Response:
    return await _query_conversation(service, request, lambda session, totals: describe_conversation(totals))


async def _list_calls(service: Backend, request: web.Request) -> web.Response:
    before, limit = _parse_pagination(request)
    return await _query_conversation(service, request, partial(list_calls, before=before, limit=limit))


async def _get_timeline(service: Backend, request: web.Request) -> web.Response:
    (before, limit), kind = _parse_pagination(request), get_choice(request, "kind", KINDS, "all")
    view = partial(get_timeline, keys=service.ledger.keys, kind=kind, before=before, limit=limit)
    return await _query_conversation(service, request, view)


async def _get_plan(service: Backend, request: web.Request) -> web.Response:
    query = partial(
        get_plan_details, keys=service.ledger.keys, digest=request.match_info["digest"], with_evidence=False
    )
    return build_json_response(summarize_plan(require_found(await query_store(service, query), "plan")))


async def _get_evidence(service: Backend, request: web.Request) -> web.Response:
    digest = request.match_info["digest"]
    stored = await query_store(service, partial(load_contents, keys=service.ledger.keys, digests=[digest]))
    return build_json_response(
        require_found(loads_object(stored.get(digest, b"")), "evidence; it may have been pruned or erased")
    )


async def _list_records(service: Backend, request: web.Request) -> web.Response:
    cursor, limit, record_filter = get_integer(request, "after", 0), _parse_limit(request), parse_record_filter(request)
    feed = await query_store(service, lambda session: read_feed(session, cursor, limit, record_filter))
    return build_json_response({"records": [stored.record for stored in feed.records], "cursor": feed.cursor})


async def _get_record(service: Backend, request: web.Request) -> web.Response:
    query = partial(get_record_details, keys=service.ledger.keys, id_or_prefix=request.match_info["id"])
    return build_json_response(require_found(await query_store(service, query), "record"))


class _SavingsCache:
    """An open panel requests the report after every call, so an expensive one is cached to limit the proxy's load."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._report: Json = {}
        self._expires_at = 0.0

    def get_report(self, session: Session) -> Json:
        if time.monotonic() >= self._expires_at:
            started_at = time.thread_time()
            self._report = {
                "backoff": list_backoff_states(session, self._settings),
                "holdout": build_holdout_report(session, get_price_book(self._settings)),
            }
            excess_seconds = time.thread_time() - started_at - _UNCACHED_CPU_SECONDS
            self._expires_at = time.monotonic() + _CACHE_SECONDS_PER_CPU_SECOND * excess_seconds
        return self._report


async def _get_savings(cache: _SavingsCache, service: Backend, request: web.Request) -> web.Response:
    return build_json_response(await query_store(service, cache.get_report))
