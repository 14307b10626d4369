"""The stored turns, pins and plans of conversations, behind this process's caches.

The caches also keep a conversation going while the store is down.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from guards import exact_json
from guards.history.call_ids import can_repeat
from guards.plans.plan import Plan
from guards.plans.prompt import PlanPrompt
from guards.reasons import PASSTHROUGH_MODES
from guards.view.pin import Pin
from ledger.changes import Change, Content, RetentionUpdate, TurnRow
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.pipeline.lru_cache import LruCache
from proxy.pipeline.request import ParsedRequest
from proxy.pipeline.turn_names import TurnName, TurnNamer, build_server_state_name

_CACHED_TURN_COUNT = 20_000
_CACHED_PLAN_BYTES = 4 * 1024 * 1024
_PLAN_OVERHEAD_BYTES = 2048
_CACHED_PROMPT_COUNT = 256
_RETENTION_UPDATE_SECONDS = 3600
_OUTAGE_WAIT_SECONDS = 3
_OUTAGE_POLL_SECONDS = 0.2
_OUTAGE_GAP_SECONDS = 120
"""A failure this long after the previous one starts a new outage."""

_NO_SCOPE = ""
_parse_pin = lru_cache(maxsize=4096)(Pin.from_text)


@dataclass(frozen=True, slots=True)
class _StoredTurn:
    pin: Pin
    plan_digest: str | None = None


_UNKNOWN_TURN = _StoredTurn(Pin("", None, ""))
"""Cached for a turn that Foregone never relayed, and stored for an unscoped name that two conversations have."""


@dataclass(slots=True)
class ConversationState:
    pin: Pin | None = None
    """None for a new conversation."""
    prompt: PlanPrompt | None = None
    plans: dict[str, Plan] = field(default_factory=dict)
    """By call id."""
    plan_digests: dict[str, str] = field(default_factory=dict)
    """By call id, also of plans whose content is gone."""


class ConversationStore:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._turns: LruCache[tuple[str, str], _StoredTurn] = LruCache(_CACHED_TURN_COUNT)
        """By scope and name."""
        self._plans: LruCache[str, Plan] = LruCache(_CACHED_PLAN_BYTES)
        self._prompts: LruCache[str, PlanPrompt] = LruCache(_CACHED_PROMPT_COUNT)
        self._retention_updates: LruCache[str, float] = LruCache(_CACHED_TURN_COUNT // 20)
        self._outage_start = self._last_failure = -float("inf")
        self._failed_load: object = None

    @property
    def outage_seconds(self) -> float:
        """How long reads had been failing at the last failure."""
        return self._last_failure - self._outage_start

    # Loading

    async def load_state(self, parsed: ParsedRequest, harness: str | None, may_wait: bool) -> ConversationState:
        """Raise StoreUnavailable if the state is not cached and the store is down.

        `harness` is the profile that the request was recognised as. With `may_wait`, a new outage is awaited briefly.
        """
        deadline = time.monotonic() + _OUTAGE_WAIT_SECONDS
        while True:
            try:
                return await self._load_state(parsed, harness)
            except StoreUnavailable:
                if not may_wait or self.outage_seconds >= _OUTAGE_WAIT_SECONDS or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_OUTAGE_POLL_SECONDS)

    async def _load_state(self, parsed: ParsedRequest, harness: str | None) -> ConversationState:
        namer = parsed.turn_namer
        turns = await self._find_calls(parsed, namer, harness)
        pin = next(reversed(turns.values())).pin if turns else None
        pin = await self._find_trailing_pin(parsed, namer, harness, pin) or pin
        if pin is None or (pin.prompt is None and pin.mode not in PASSTHROUGH_MODES):
            return ConversationState(pin)
        digests = {call_id: turn.plan_digest for call_id, turn in turns.items() if turn.plan_digest}
        prompt = await self._load_prompt(pin.prompt) if pin.prompt else None
        return ConversationState(pin, prompt, await self._load_plans(digests), digests)

    async def _find_calls(self, parsed: ParsedRequest, namer: TurnNamer, harness: str | None) -> dict[str, _StoredTurn]:
        """Return the stored turn of each known call, by call id and in the history's order."""
        calls = [call for exchange in parsed.history for call in exchange.turn.calls]
        names = [
            namer.build_shortened_name(call).text if call.id.isalnum() and can_repeat(call.id) else call.id
            for call in calls
        ]
        call_ids = [call.id for call in calls]
        if parsed.request.server_state_id:  # The provider has the calls, and the request only their results.
            names = call_ids = [call_id for call_id in parsed.history[0].results if not can_repeat(call_id)] + call_ids
        found = await self._find_turns(parsed.scope, names, harness)
        # The newest turn's row may still be queued on another replica, but a turn before a known one was never stored.
        newest_known = max((index for index, name in enumerate(names) if name in found), default=0)
        for name in names[:newest_known]:
            if name not in found:
                self._turns.put((parsed.scope, name), _UNKNOWN_TURN)
        return {call_id: found[name] for call_id, name in zip(call_ids, names, strict=True) if name in found}

    async def _find_trailing_pin(
        self, parsed: ParsedRequest, namer: TurnNamer, harness: str | None, pin_of_calls: Pin | None
    ) -> Pin | None:
        """Return the pin of the newest known turn that has no unique call id."""
        names = [name.text for name in namer.list_trailing_names(parsed.history)]
        if state_id := parsed.request.server_state_id:
            names.insert(0, build_server_state_name(state_id).text)
        if not names:
            return None
        if (parsed.scope, names[0]) in self._turns:
            del names[1:]
        for turn in (await self._find_turns(parsed.scope, names, harness)).values():
            # One caller's conversations can have the same text, so a call id is the stronger evidence.
            if pin_of_calls is None or turn.pin.conversation == pin_of_calls.conversation:
                return turn.pin
        return None

    async def _find_turns(self, scope: str, names: Sequence[str], harness: str | None) -> dict[str, _StoredTurn]:
        turns = {name: self._turns.get((scope, name)) for name in names}
        if missed := [name for name, turn in turns.items() if turn is None]:
            keys = {(each, name): self._compute_key(each, name) for name in missed for each in (scope, _NO_SCOPE)}
            rows = await self._read(self._ledger.load_turns, list(keys.values()))
            stored = {key: _parse_row(rows[digest]) for key, digest in keys.items() if digest in rows}
            for name in missed:
                unscoped = self._turns.get((_NO_SCOPE, name)) or stored.get((_NO_SCOPE, name))
                if unscoped and harness and unscoped.pin.harness not in (None, harness):
                    unscoped = None  # A token may rotate, but the harness does not change with it.
                if turn := stored.get((scope, name)) or unscoped:
                    turns[name] = turn
                    self._turns.put((scope, name), turn)
        return {name: turn for name, turn in turns.items() if turn and turn.pin.conversation}

    async def _load_prompt(self, digest: str) -> PlanPrompt | None:
        if digest not in self._prompts and (
            stored := (await self._read(self._ledger.load_contents, [digest])).get(digest)
        ):
            self._prompts.put(digest, PlanPrompt.from_bytes(stored))
        return self._prompts.get(digest)

    async def _load_plans(self, digests: Mapping[str, str]) -> dict[str, Plan]:
        plans = {digest: self._plans.get(digest) for digest in digests.values()}
        if missed := [digest for digest, plan in plans.items() if plan is None]:
            for digest, stored in (await self._read(self._ledger.load_contents, missed)).items():
                with suppress(exact_json.InvalidJson):  # Version 0.1.0 could store Infinity.
                    plans[digest] = plan = Plan.from_bytes(stored)
                    self._plans.put(digest, plan, len(stored) + _PLAN_OVERHEAD_BYTES)
        return {call_id: found for call_id, digest in digests.items() if (found := plans[digest])}

    async def _read[T](self, load: Callable[[list[str]], Awaitable[T]], keys: list[str]) -> T:
        started = time.monotonic()
        try:
            result = await load(keys)
        except StoreUnavailable:
            if started - self._last_failure > _OUTAGE_GAP_SECONDS:
                self._outage_start = started
            self._last_failure, self._failed_load = time.monotonic(), load
            raise
        if load == self._failed_load:  # One table can be readable while another is not.
            self._last_failure = -float("inf")
        return result

    # Storing. Each method updates the caches, and returns the changes for the ledger.

    def add_prompt(self, prompt: PlanPrompt) -> Content:
        content = Content.create(self._ledger.keys, prompt.to_bytes(), None)
        self._prompts.put(content.digest, prompt)
        return content

    def add_plan(self, plan: Plan, conversation: str) -> Content:
        content = Content.create(self._ledger.keys, plan.to_bytes(), conversation)
        self._plans.put(content.digest, plan, len(content.data) + _PLAN_OVERHEAD_BYTES)
        return content

    def add_turn(self, scope: str, name: TurnName, pin: Pin, plan_digest: str | None) -> list[Change]:
        turn = _StoredTurn(pin, plan_digest)
        rows = [self._add_row(scope, name.text, turn, pin_text := pin.to_text())]
        if name.is_unique:
            other = self._turns.get((_NO_SCOPE, name.text))
            if other is not None and other.pin.conversation != pin.conversation:
                turn, pin_text = _UNKNOWN_TURN, _UNKNOWN_TURN.pin.to_text()
            rows.append(self._add_row(_NO_SCOPE, name.text, turn, pin_text))
        return rows

    def update_retention(self, conversation: str, now: float) -> list[Change]:
        if abs(now - (self._retention_updates.get(conversation) or 0)) < _RETENTION_UPDATE_SECONDS:
            return []
        self._retention_updates.put(conversation, now)
        return [RetentionUpdate(conversation)]

    def reserve_call_id(self, call_id: str, pin: Pin) -> bool:
        """Return False if this process has seen the id before."""
        if (_NO_SCOPE, call_id) in self._turns:
            return False
        self._turns.put((_NO_SCOPE, call_id), _StoredTurn(pin))
        return True

    def _add_row(self, scope: str, name: str, turn: _StoredTurn, pin_text: str) -> Change:
        self._turns.put((scope, name), turn)
        return TurnRow(self._compute_key(scope, name), turn.pin.conversation, pin_text, turn.plan_digest)

    def _compute_key(self, scope: str, name: str) -> str:
        return self._ledger.keys.compute_digest("turn", exact_json.dumps([scope, name] if scope else name))


def _parse_row(row: TurnRow) -> _StoredTurn:
    return _StoredTurn(_parse_pin(row.pin), row.plan)
