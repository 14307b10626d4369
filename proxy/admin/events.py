"""Streams records as server-sent events. The store is polled, because other processes also write to it."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from aiohttp import web

from ledger.queries.records import Feed, Filter, read_feed
from ledger.storage.store import Session, StoreUnavailable
from ledger.storage.tables import get_last_position
from proxy.admin.replies import Backend, get_integer, parse_integer, query_store

_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 15
_PAGE_SIZE = 500


def parse_record_filter(request: web.Request) -> Filter:
    prefixes = tuple(prefix.removesuffix("*") for prefix in request.query.getall("event", []))
    return Filter(prefixes, request.query.get("conversation"))


def _parse_cursor(request: web.Request) -> int | None:
    if last_event_id := request.headers.get("Last-Event-ID"):
        return parse_integer("Last-Event-ID", last_event_id)
    return get_integer(request, "after", None)


class EventStreams:
    def __init__(self, service: Backend) -> None:
        self._service = service
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_closed = False

    async def serve(self, request: web.Request) -> web.StreamResponse:
        requested, last_position = _parse_cursor(request), await query_store(self._service, get_last_position)
        # A cursor beyond `last_position` comes from a store that has been replaced.
        cursor = last_position if requested is None else min(requested, last_position)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        await response.prepare(request)
        # After any of these errors the client reconnects with its cursor, and gets a 503 if the store is down.
        with suppress(TimeoutError, StoreUnavailable, ConnectionError):
            async with asyncio.timeout(0 if self._is_closed else None) as deadline:
                self._deadlines.add(deadline)
                try:
                    await response.write(f"retry: 1000\nid: {cursor}\n\n".encode())
                    await self._stream_records(request, response, cursor)
                finally:
                    self._deadlines.remove(deadline)
        if request.transport and request.transport.get_write_buffer_size():
            request.transport.abort()  # A stalled client must not block shutdown.
        return response

    async def _stream_records(self, request: web.Request, response: web.StreamResponse, cursor: int) -> None:
        record_filter, written_at = parse_record_filter(request), time.monotonic()
        while request.transport and not request.transport.is_closing():
            feed = await query_store(self._service, partial(_query_feed, cursor, record_filter))
            cursor = feed.cursor
            if feed.records or time.monotonic() - written_at > _HEARTBEAT_SECONDS:
                await response.write(_encode_events(feed))
                written_at = time.monotonic()
            if len(feed.records) < _PAGE_SIZE:
                await asyncio.sleep(_POLL_SECONDS)

    async def close_all(self, app: web.Application) -> None:
        self._is_closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


def _query_feed(cursor: int, record_filter: Filter, session: Session) -> Feed:
    return read_feed(session, cursor, _PAGE_SIZE, record_filter)


def _encode_events(feed: Feed) -> bytes:
    """An id without data is a heartbeat that also advances the client's cursor past filtered records."""
    events = "".join(f"id: {position}\ndata: {line}\n\n" for position, line in feed.records)
    return (events or f"id: {feed.cursor}\n\n").encode()
