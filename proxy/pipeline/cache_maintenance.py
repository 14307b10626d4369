"""Keeping each conversation's entry in the provider's cache: what may be marked or renewed, and when a step is safe."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from guards.cost.renewal import (
    DEFAULT_TTL_SECONDS,
    SELF_RENEWING_HARNESSES,
    CacheEntry,
    RenewalPolicy,
    count_cache_tokens,
    is_cache_fresh,
)
from guards.cost.tokens import Usage
from guards.plans.plan import Plan
from guards.reasons import Mode
from guards.view.pin import Pin
from ledger.changes import Claim, Event
from ledger.events import Subject
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.pipeline.conversation import Conversation, build_subject
from proxy.pipeline.lru_cache import LruCache
from proxy.pipeline.provider_call import ProviderCall
from proxy.pipeline.renewal import HeldRequest, Renewer, find_newest_call, read_call_start
from proxy.pipeline.retry import RetryOptions
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings

_CACHED_CONVERSATION_COUNT = 10_000
_MAX_MISS_COUNT = 3
_MODES_DRAWN_AT_ENROLLMENT = (Mode.PLANNING, Mode.BACKOFF, Mode.REFUSED)
_DRAW_DIGIT_COUNT = 8


class CacheMarked(Subject):
    """`cache/marked`: the first request of a conversation that Foregone added breakpoints to."""

    reason: str
    """`missing` or `out-of-reach`."""


@dataclass(slots=True)
class _CacheState:
    """What this process has seen of one conversation's provider calls."""

    started_at: float = 0
    finished_at: float = 0
    tokens: int = 0
    """Those that the last call read from the cache or wrote to it."""
    miss_count: int = 0
    """Consecutive calls whose added breakpoints did not find the entry before them."""
    has_cache_writes: bool = False
    omits_breakpoints: bool = False
    is_marking_recorded: bool = False


class CacheMaintenance:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings = settings
        self._ledger = ledger
        self._price_book = get_price_book(settings)
        self._states: LruCache[str, _CacheState] = LruCache(_CACHED_CONVERSATION_COUNT)
        self.renewer = Renewer(ledger, urlsplit(settings.upstream or "").hostname or "")

    async def protect_step(self, conversation: Conversation, plan: Plan) -> bool:
        """Return whether a step can be served without leaving the cache colder than a provider call would."""
        conversation_id, now = conversation.pin.conversation, time.time()
        if self.renewer.extend_for_step(conversation_id, now):
            return True
        state = self._states.get(conversation_id)
        if state is None or state.finished_at < plan.made_at:  # Another process relayed the plan.
            state = await self._load_state(conversation_id)
        return not state.tokens or is_cache_fresh(state.started_at, self._get_ttl(conversation), now)

    def begin_call(self, conversation: Conversation) -> RetryOptions:
        """Stop the renewals that this request makes needless, and return its first attempt."""
        pin = conversation.pin
        if not conversation.parsed.expects_turn:
            return RetryOptions(omits_breakpoints=True)
        self.renewer.stop_renewals(pin.conversation)
        state = self._states.get(pin.conversation)
        return RetryOptions(omits_breakpoints=not self._is_enabled(pin) or bool(state and state.omits_breakpoints))

    def track_call(
        self, conversation: Conversation, attempt: RetryOptions, call: ProviderCall, body: bytes | None
    ) -> TrackedCall:
        """`call` was accepted, and its reply is about to be relayed."""
        held = self._hold_request(conversation, call, body or conversation.body)
        return TrackedCall(self, call, attempt, held)

    def finish_call(self, tracked: TrackedCall) -> None:
        call, held, usage = tracked.call, tracked.held, tracked.call.reply.usage
        if call.turn:
            self._update_state(tracked)
            self.renewer.credit_cache_hit(call.pin.conversation, usage)
        if held is None:
            return
        if usage and call.reply.is_finished and (policy := self._choose_policy(call, usage)):
            tokens, awaits_tool = count_cache_tokens(usage), bool(call.reply.extractor.turn.calls)
            entry = CacheEntry(tokens, tracked.started_at, time.time(), awaits_tool, max(0, usage["input"] - tokens))
            self.renewer.start_renewals(held, usage, policy, entry)
        else:
            self.renewer.release_memory(held)

    def _is_enabled(self, pin: Pin) -> bool:
        if not self._settings.enabled or pin.mode in (Mode.DISABLED, Mode.HOLDOUT):
            return False
        if not self._settings.holdout or pin.mode in _MODES_DRAWN_AT_ENROLLMENT:
            return True
        # The id is random, so every replica draws the same controls among the conversations without plans.
        return int(pin.conversation[-_DRAW_DIGIT_COUNT:], 16) / (1 << 4 * _DRAW_DIGIT_COUNT) >= self._settings.holdout

    def _get_ttl(self, conversation: Conversation) -> float:
        request = conversation.parsed.request
        ttl = request.requested_ttl or request.default_ttl
        return ttl if request.requests_long_ttl else self._settings.cache_ttl or ttl

    async def _load_state(self, conversation_id: str) -> _CacheState:
        record = None
        with suppress(StoreUnavailable):  # Then the step cannot be claimed either.
            record = await self._ledger.read(lambda session: find_newest_call(session, conversation_id))
        # A plan that version 0.1.0 relayed continues under that version's conditions.
        if record is None or "toolsDigest" not in record["payload"]:
            return _CacheState()
        return _CacheState(read_call_start(record), tokens=count_cache_tokens(record["payload"]["usage"]))

    def _update_state(self, tracked: TrackedCall) -> None:
        call, usage = tracked.call, tracked.call.reply.usage
        if (state := self._states.get(call.pin.conversation)) is None:
            self._states.put(call.pin.conversation, state := _CacheState())
        state.has_cache_writes |= bool(usage and usage["cacheWrite"])
        reason = call.changes.breakpoint_reason
        # If a harness changes the start of each request, added breakpoints pay for writes that are never read.
        if reason == "missing" and usage:
            state.miss_count = state.miss_count + 1 if usage["cached"] < state.tokens / 2 else 0
        state.omits_breakpoints |= tracked.attempt.has_rejected_breakpoints or state.miss_count >= _MAX_MISS_COUNT
        state.started_at, state.finished_at, state.tokens = tracked.started_at, time.time(), count_cache_tokens(usage)
        if reason and not state.is_marking_recorded:
            state.is_marking_recorded = True
            record = CacheMarked(**build_subject(call.pin, call.model), reason=reason)
            self._ledger.write(Claim(f"marked/{call.pin.conversation}"), Event("cache/marked", record))

    def _hold_request(self, conversation: Conversation, call: ProviderCall, body: bytes) -> HeldRequest | None:
        incoming, request = conversation.parsed.incoming, conversation.parsed.request
        if self._settings.cache_renewal == "off" or incoming.resend is None or call.turn is None:
            return None
        max_tokens = request.get_renewal_max_tokens()
        if max_tokens is None or not self._is_enabled(call.pin) or call.pin.harness in SELF_RENEWING_HARNESSES:
            return None
        if request.requests_long_ttl or _is_subscription_login(incoming.headers):
            return None
        held = HeldRequest(build_subject(call.pin, call.model), call.caller, incoming.resend, body, max_tokens)
        return held if self.renewer.reserve_memory(held) else None

    def _choose_policy(self, call: ProviderCall, usage: Usage) -> RenewalPolicy | None:
        # A second request would repeat the compaction or the server's tool calls that `context` shows.
        if "context" in usage or usage.get("cacheWriteLong") == usage["cacheWrite"]:
            return None
        settings, prices = self._settings, self._price_book.get_ratios(call.model, call.provider)
        # Other providers of Messages keep their cache for longer and report no writes, even for a Claude model name.
        state = self._states.get(call.pin.conversation)
        has_paid_writes = prices.cache_write > 1 and state is not None and state.has_cache_writes
        has_long_ttl = "gpt" in call.model.lower()  # OpenAI's models that bill writes keep an entry for 30 minutes.
        if not settings.cache_ttl and (has_long_ttl or not has_paid_writes):
            return None
        return RenewalPolicy(settings.cache_renewal, prices, settings.cache_ttl or DEFAULT_TTL_SECONDS)


@dataclass(slots=True)
class TrackedCall:
    """A context manager around a reply. Besides `held`, it keeps nothing large while the reply streams."""

    maintenance: CacheMaintenance
    call: ProviderCall
    attempt: RetryOptions
    held: HeldRequest | None
    started_at: float = field(init=False)

    def __enter__(self) -> None:
        self.started_at = time.time() - self.call.get_elapsed_ms() / 1000

    def __exit__(self, *_: object) -> None:
        self.maintenance.finish_call(self)


def _is_subscription_login(headers: Mapping[str, str]) -> bool:
    """A subscription has no bill to lower, and each request counts toward its usage limit."""
    credentials = headers.get("authorization", "") + headers.get("x-api-key", "")
    return "sk-ant-oat" in credentials or "oauth-" in headers.get("anthropic-beta", "")
