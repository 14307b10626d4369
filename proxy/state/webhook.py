"""Delivers selected records to a webhook, in order and at least once, signed according to Standard Webhooks."""

import base64
import binascii
import hmac
import time
from contextlib import suppress

import aiohttp
import structlog

from guards import exact_json
from ledger.maintenance import outbox as cursors
from ledger.queries.records import StoredRecord
from ledger.storage.store import Session, StoreUnavailable
from ledger.storage.tables import get_last_position
from ledger.writer.ledger import Ledger
from proxy.state.settings import Settings
from proxy.system.errors import UsageError

_PAGE_SIZE = 100
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MAX_RETRY_DELAY_SECONDS = 30

log = structlog.get_logger()


class Outbox:
    """Delivers the records after the receiver's stored cursor."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        assert settings.webhook_url and settings.webhook_secret
        self._url = settings.webhook_url
        self._secret = _decode_secret(settings.webhook_secret.get_secret_value())
        self._patterns = settings.webhook_events
        self._ledger = ledger
        self._receiver = ledger.keys.compute_digest("webhook", self._url.encode())
        self._scanned_position = 0
        self._failure_count = 0
        self._retry_time = 0.0

    async def subscribe(self) -> None:
        """Register the receiver. A new one receives only later records."""
        await self._ledger.transact(lambda transaction: cursors.create_cursor(transaction, self._receiver))

    async def deliver(self) -> None:
        """Send records until none is pending or a request fails."""
        while time.monotonic() >= self._retry_time and await self._ledger.is_elected():
            page = await self._ledger.read(self._read_pending)
            if page is None:
                await self.subscribe()
            if not page:
                return
            async with aiohttp.ClientSession(timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()) as http:
                for position, line in page:
                    if problem := await self._send(http, line):
                        self._schedule_retry(problem)
                        return
                    self._failure_count = 0
                    await self._mark_delivered(position)

    def _read_pending(self, session: Session) -> list[StoredRecord] | None:
        """Return the next page of undelivered records, or None if the receiver is not registered."""
        if (cursor := cursors.get_cursor(session, self._receiver)) is None:
            return None
        page = cursors.list_matching_records(session, max(cursor, self._scanned_position), self._patterns, _PAGE_SIZE)
        if not page:
            self._scanned_position = get_last_position(session)
        return page

    async def _send(self, http: aiohttp.ClientSession, line: str) -> str | None:
        record_id, now = exact_json.loads(line)["id"], int(time.time())
        signature = hmac.digest(self._secret, f"{record_id}.{now}.{line}".encode(), "sha256")
        headers = {
            "Content-Type": "application/json",
            "webhook-id": record_id,
            "webhook-timestamp": str(now),
            "webhook-signature": "v1," + base64.b64encode(signature).decode(),
        }
        try:
            async with http.post(self._url, data=line.encode(), headers=headers, allow_redirects=False) as reply:
                return None if 200 <= reply.status < 300 else f"HTTP status {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__  # The error message would include the URL, which may contain a token.

    async def _mark_delivered(self, position: int) -> None:
        await self._ledger.transact(lambda transaction: cursors.advance_cursor(transaction, self._receiver, position))

    def _schedule_retry(self, problem: str) -> None:
        delay = min(2**self._failure_count, _MAX_RETRY_DELAY_SECONDS)
        self._failure_count += 1
        self._retry_time = time.monotonic() + delay
        log.warning("webhook delivery failed", problem=problem, next_try_in_seconds=delay)


async def open_outbox(settings: Settings, ledger: Ledger) -> Outbox | None:
    """Return None unless `webhook_url` is set."""
    if settings.webhook_url is None:
        return None
    outbox = Outbox(settings, ledger)
    with suppress(StoreUnavailable):
        await outbox.subscribe()
    return outbox


def _decode_secret(secret: str) -> bytes:
    try:
        return base64.b64decode(secret[6:]) if secret.startswith("whsec_") else secret.encode()
    except binascii.Error:
        raise UsageError("webhook_secret: the text after whsec_ must be base64") from None
