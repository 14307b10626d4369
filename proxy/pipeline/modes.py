"""Assigning new conversations to planning, the holdout or back-off."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from guards.cost.backoff import UNTRIED, WINDOW, BackoffState, compute_backoff_state
from guards.reasons import Mode
from ledger.events import MAX_MODEL_NAME_LENGTH
from ledger.queries.usage import list_conversation_usage
from ledger.storage.store import Session, StoreUnavailable, escape_text
from ledger.writer.ledger import Ledger
from proxy.pipeline.lru_cache import LruCache
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings

_CACHED_STATE_COUNT = 1000
_STORE_TIMEOUT_SECONDS = 0.25
_MAX_AGE_SECONDS = 10
_CONVERSATIONS_PER_REUSE = 50
_TRIAL_VISIBILITY_SECONDS = 120


@dataclass(slots=True)
class _CachedBackoff:
    """The last back-off state that this process read for one harness and model."""

    state: BackoffState = UNTRIED
    reuse_count: int = 0
    """How often it may still be used. The more conversations it rests on, the less a few more can change it."""
    loaded_at: float = 0
    load_task: asyncio.Task[None] | None = None
    previous_trial: str | None = None
    trial_started_at: float = 0

    def claim_trial(self, now: float) -> bool:
        """A trial reaches the store only with its first reply, and no other may start before that."""
        previous = self.state.trial_follows
        is_pending = previous == self.previous_trial and now - self.trial_started_at < _TRIAL_VISIBILITY_SECONDS
        if previous is None or is_pending:
            return False
        self.previous_trial, self.trial_started_at, self.reuse_count = previous, now, 0
        return True


class ModeSelector:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings = settings
        self._ledger = ledger
        self._price_book = get_price_book(settings)
        self._provider = urlsplit(settings.upstream or "").hostname or ""
        self._states: LruCache[tuple[str, str], _CachedBackoff] = LruCache(_CACHED_STATE_COUNT)

    async def choose_mode(self, harness: str, model: str) -> Mode:
        """The holdout is drawn first, so that the controls are an unbiased sample whatever back-off decides."""
        if random.random() < self._settings.holdout:
            return Mode.HOLDOUT
        if not self._settings.backoff:
            return Mode.PLANNING
        backoff = await self._get_backoff(harness, escape_text(model[:MAX_MODEL_NAME_LENGTH]))
        if backoff.state.needs_baseline:
            return Mode.BACKOFF
        is_planning = backoff.state.decision != "backed-off" or backoff.claim_trial(time.monotonic())
        return Mode.PLANNING if is_planning else Mode.BACKOFF

    async def _get_backoff(self, harness: str, model: str) -> _CachedBackoff:
        """While the store is slow or down, the last state applies."""
        if (backoff := self._states.get((harness, model))) is None:
            self._states.put((harness, model), backoff := _CachedBackoff())
        if backoff.reuse_count and time.monotonic() - backoff.loaded_at < _MAX_AGE_SECONDS:
            backoff.reuse_count -= 1
        elif not self._ledger.problem:
            if backoff.load_task is None or backoff.load_task.done():
                backoff.load_task = asyncio.create_task(self._load_backoff(backoff, harness, model))
            await asyncio.wait([backoff.load_task], timeout=_STORE_TIMEOUT_SECONDS)
        return backoff

    async def _load_backoff(self, backoff: _CachedBackoff, harness: str, model: str) -> None:
        def compute_state(session: Session) -> tuple[BackoffState, int]:
            recent = list_conversation_usage(session, harness, model, WINDOW)
            state = compute_backoff_state(recent, self._price_book.get_ratios(model, self._provider), time.time())
            return state, 0 if state.needs_baseline else len(recent) // _CONVERSATIONS_PER_REUSE

        with suppress(StoreUnavailable):
            backoff.state, backoff.reuse_count = await self._ledger.read(compute_state)
            backoff.loaded_at = time.monotonic()
