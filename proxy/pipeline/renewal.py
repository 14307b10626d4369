"""Sending a conversation's last request again before its cache entry expires.

A request and its credential are held in memory only, and nothing here affects the conversation.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import cast

from guards import exact_json
from guards.cost.renewal import CacheEntry, RenewalBalance, RenewalPolicy, Trigger
from guards.cost.tokens import Usage
from guards.exact_json import Json
from ledger.changes import Event
from ledger.events import CallCompleted, CallError, Subject
from ledger.storage.store import Session, StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.dialects.messages import MESSAGES
from proxy.dialects.messages.renewal import encode_renewal, read_renewal_usage
from proxy.pipeline.lru_cache import LruCache
from proxy.pipeline.request import Caller, Resend
from proxy.system.errors import ProxyError
from proxy.system.tasks import run_logged, stop_all

MAX_HELD_BYTES = 64 * 1024**2

_HELD_OVERHEAD_BYTES = 8 * 1024
_RESPONSE_TIMEOUT_SECONDS = 120
_FLUSH_TIMEOUT_SECONDS = 3
_CACHED_MODEL_COUNT = 1000
_PENDING_CREDIT_COUNT = 1000
_REJECTION_STATUSES = (400, 422)


class CacheRenewed(Subject):
    """`cache/renewed`: one renewal request, whether or not it succeeded."""

    provider: str
    dialect: str
    attempt: str | None
    status: int | None
    error: CallError | None
    usage: Usage | None
    trigger: Trigger


@dataclass(slots=True, eq=False)
class HeldRequest:
    subject: Subject
    caller: Caller
    resend: Resend
    body: bytes
    max_tokens: int
    """The least that the provider accepts for this request."""

    @property
    def size(self) -> int:
        return len(self.body) + _HELD_OVERHEAD_BYTES


@dataclass(slots=True, eq=False)
class _Wait:
    """The time between a reply and the conversation's next provider call."""

    request: HeldRequest
    usage: Usage
    policy: RenewalPolicy
    entry: CacheEntry
    first_expiry: float
    """When the entry would have expired without renewal."""
    spent: float = 0
    is_sending: bool = False
    task: asyncio.Task[None] = field(init=False)


@dataclass(frozen=True, slots=True)
class _PendingCredit:
    """Renewals kept an entry past its first expiry. They paid only if the next call reads it."""

    balance: RenewalBalance
    policy: RenewalPolicy
    entry: CacheEntry


def find_newest_call(session: Session, conversation: str) -> Json | None:
    """Return the conversation's newest `call/completed` record, from any replica."""
    # The concatenation keeps the planner on the conversation's index.
    query = "SELECT line FROM records WHERE conversation = ? AND event || '' = ? ORDER BY position DESC LIMIT 1"
    rows = session.execute(query, [conversation, "call/completed"])
    return exact_json.loads(rows[0][0]) if rows else None


class Renewer:
    def __init__(self, ledger: Ledger, provider: str, capacity: int = MAX_HELD_BYTES) -> None:
        self._ledger = ledger
        self._provider = provider
        self._free_capacity = capacity
        self._waits: dict[str | None, _Wait] = {}
        """By conversation."""
        self._running: set[_Wait] = set()
        """Also those that are stopped, but still await a response whose usage must be recorded."""
        self._balances: LruCache[tuple[str | None, str, bool], RenewalBalance] = LruCache(_CACHED_MODEL_COUNT)
        self._credits: LruCache[str | None, _PendingCredit | None] = LruCache(_PENDING_CREDIT_COUNT)

    def reserve_memory(self, request: HeldRequest) -> bool:
        """Return False if it does not fit. No other request is evicted, because a served step may rely on it."""
        if fits := request.size <= self._free_capacity:
            self._free_capacity -= request.size
        return fits

    def release_memory(self, request: HeldRequest) -> None:
        self._free_capacity += request.size

    def start_renewals(self, request: HeldRequest, usage: Usage, policy: RenewalPolicy, entry: CacheEntry) -> None:
        """Take over `request` and its reserved memory."""
        conversation = request.subject["conversation"]
        self.stop_renewals(conversation)
        if not (policy.schedule_renewal(entry) and self._get_balance(request, entry).is_paying(time.time())):
            self.release_memory(request)
            return
        self._waits[conversation] = wait = _Wait(request, usage, policy, entry, entry.used_at + policy.ttl)
        self._running.add(wait)
        wait.task = asyncio.create_task(run_logged(partial(self._run_renewals, wait)))
        wait.task.add_done_callback(lambda _: self._finish_wait(wait))

    def stop_renewals(self, conversation: str | None) -> None:
        """Call this when the conversation makes a newer provider call."""
        if wait := self._waits.get(conversation):
            self._end_wait(wait, next_call_at=time.time())
            if not wait.is_sending:
                wait.task.cancel()

    def credit_cache_hit(self, conversation: str, usage: Usage | None) -> None:
        """`usage` is that of the provider call that ended the conversation's last wait."""
        if usage and (credit := self._credits.get(conversation)):
            self._credits.put(conversation, None)
            entry = replace(credit.entry, tokens=min(credit.entry.tokens, usage["cached"]))
            credit.balance.add_saving(credit.policy.compute_miss_cost(entry))

    def extend_for_step(self, conversation: str, now: float) -> bool:
        """Return whether a renewal will replace the cache read of the call that a step served `now` skips."""
        wait = self._waits.get(conversation)
        if wait is None or now >= wait.entry.used_at + wait.policy.ttl:
            return False
        wait.entry = wait.entry.with_step(now)
        return True

    async def cancel_renewals(self, attempt: str | None = None) -> None:
        """Cancel those of `attempt`, or all."""
        await stop_all(wait.task for wait in self._running if attempt in (None, wait.request.caller.attempt))

    async def flush_step_renewals(self) -> None:
        """Send the renewals that served steps rely on now, because their requests are lost with this process."""

        async def renew_now(wait: _Wait) -> None:
            if call := await self._load_call_if_newest(wait):
                await self._renew_entry(wait, call, "step")

        waits = [wait for wait in self._waits.values() if wait.entry.follows_step and not wait.is_sending]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT_SECONDS):
                await asyncio.gather(*map(renew_now, waits))

    async def _run_renewals(self, wait: _Wait) -> None:
        while self._is_waiting(wait):
            # The decision follows the sleep, because a step that is served meanwhile changes it.
            await asyncio.sleep(wait.policy.compute_due_time(wait.entry) - time.time())
            call, renewal = await self._load_call_if_newest(wait), wait.policy.schedule_renewal(wait.entry)
            # After a suspend the entry has expired, and a renewal would write it again.
            is_alive = time.time() < wait.entry.used_at + wait.policy.ttl
            if not (call and renewal and is_alive and wait.request.caller.has_tokens()):
                return
            if renewal.trigger != "step" and not wait.spent and not self._is_first_renewal_allowed(wait):
                return
            if not await self._renew_entry(wait, call, renewal.trigger):
                return

    def _is_first_renewal_allowed(self, wait: _Wait) -> bool:
        """An abandoned wait has no outcome for 30 minutes, and any number of others can start in that time."""
        balance = self._get_balance(wait.request, wait.entry)
        renewed = (each for each in self._waits.values() if each.spent)
        pending_costs = [each.spent for each in renewed if self._get_balance(each.request, each.entry) is balance]
        return balance.is_paying(time.time(), pending_costs)

    async def _load_call_if_newest(self, wait: _Wait) -> CallCompleted | None:
        """Return the held request's record, or None if a replica has made a newer call or the store is down."""
        record, conversation = None, wait.request.subject["conversation"] or ""
        with suppress(StoreUnavailable):
            await self._ledger.commit()  # The held request's own record may still be queued.
            record = await self._ledger.read(lambda session: find_newest_call(session, conversation))
        if record is None:
            return None
        call = cast("CallCompleted", record["payload"])
        if (call["requestBytes"], call["usage"]) == (len(wait.request.body), wait.usage):
            return call
        self._end_wait(wait, next_call_at=read_call_start(record))
        self.credit_cache_hit(conversation, call["usage"])
        return None

    async def _renew_entry(self, wait: _Wait, call: CallCompleted, trigger: Trigger) -> bool:
        """Return whether the provider read the entry."""
        started_at, wait.is_sending = time.time(), True
        wait.spent += wait.policy.compute_renewal_cost(wait.entry)
        record = await self._send_renewal(wait.request, call, trigger)
        if record["status"] in _REJECTION_STATUSES and wait.request.max_tokens == 0 and self._is_waiting(wait):
            wait.request.max_tokens = 1
            record = await self._send_renewal(wait.request, call, trigger)
        wait.is_sending, usage = False, record["usage"]
        if usage is None or usage["cached"] <= usage["cacheWrite"]:
            wait.spent += usage["cacheWrite"] * wait.policy.prices.cache_write if usage else 0
            return False
        if usage["output"] > 1:  # A gateway that ignores `max_tokens` bills a full reply for each renewal.
            wait.spent += usage["output"] * wait.policy.prices.output
            return False
        wait.entry = wait.entry.with_renewal(started_at)
        return True

    async def _send_renewal(self, request: HeldRequest, call: CallCompleted, trigger: Trigger) -> CacheRenewed:
        body = await asyncio.to_thread(encode_renewal, request.body, request.max_tokens)
        record = CacheRenewed(
            **request.subject,
            provider=self._provider,
            dialect=MESSAGES.name,
            attempt=request.caller.attempt,
            status=None,
            error="client-left",
            usage=None,
            trigger=trigger,
        )
        try:
            async with asyncio.timeout(_RESPONSE_TIMEOUT_SECONDS):
                status, response_body = await request.resend(body)
            record["status"], record["error"] = status, None
            record["usage"] = read_renewal_usage(response_body) if status < 300 else None
        except ProxyError, TimeoutError:
            record["error"] = "unreachable"
        finally:
            self._ledger.write(Event("cache/renewed", record))
            if request.caller.on_call:
                request.caller.on_call(_build_metered_call(call, record))
        return record

    def _finish_wait(self, wait: _Wait) -> None:
        self._running.discard(wait)
        self.release_memory(wait.request)
        self._end_wait(wait, next_call_at=None)

    def _is_waiting(self, wait: _Wait) -> bool:
        return self._waits.get(wait.request.subject["conversation"]) is wait

    def _end_wait(self, wait: _Wait, next_call_at: float | None) -> None:
        if not self._is_waiting(wait):
            return
        conversation = wait.request.subject["conversation"]
        del self._waits[conversation]
        if wait.spent:
            balance = self._get_balance(wait.request, wait.entry)
            balance.add_outcome(-wait.spent, time.time())
            if next_call_at and next_call_at > wait.first_expiry:
                self._credits.put(conversation, _PendingCredit(balance, wait.policy, wait.entry))

    def _get_balance(self, request: HeldRequest, entry: CacheEntry) -> RenewalBalance:
        key = request.subject["harness"], request.subject["model"], entry.awaits_tool
        if (balance := self._balances.get(key)) is None:
            self._balances.put(key, balance := RenewalBalance())
        return balance


def read_call_start(record: Json) -> float:
    return datetime.fromisoformat(record["recordedAt"]).timestamp() - float(record["payload"]["durationMs"]) / 1000


def _build_metered_call(call: CallCompleted, renewal: CacheRenewed) -> CallCompleted:
    """A budget counts a renewal like any other provider call."""
    metered = call.copy()
    metered["status"], metered["error"], metered["usage"] = renewal["status"], renewal["error"], renewal["usage"]
    metered["answered"], metered["failedTool"] = False, None
    return metered
