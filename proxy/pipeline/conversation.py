"""Parsing a request, and finding or starting the conversation that it belongs to."""

from contextlib import suppress
from dataclasses import dataclass, replace

from guards.history.exchanges import find_newest_signature
from guards.reasons import Mode
from guards.receipts.profile import Profile
from guards.view.pin import Pin
from ledger.events import MAX_MODEL_NAME_LENGTH, Subject
from ledger.keys import Keys
from ledger.storage.store import StoreUnavailable
from proxy.pipeline.conversation_store import ConversationState, ConversationStore
from proxy.pipeline.enrollment import Enrollment
from proxy.pipeline.prefix_cache import PrefixCache, PrefixMatch
from proxy.pipeline.request import IncomingRequest, ParsedRequest
from proxy.system.errors import ProxyError

_RETRYABLE_OUTAGE_SECONDS = 30


def build_subject(pin: Pin, model: str) -> Subject:
    return {"conversation": pin.conversation, "harness": pin.harness, "model": model[:MAX_MODEL_NAME_LENGTH]}


@dataclass(frozen=True, slots=True)
class Conversation:
    parsed: ParsedRequest
    prefix: PrefixMatch | None
    """The part of the history that `parsed` omits."""
    state: ConversationState
    """What is stored, and with `has_new_prompt` the prompt that is about to be."""
    pin: Pin
    profile: Profile
    has_new_prompt: bool = False
    is_provisional: bool = False
    """The store is down, so the real pin is unknown. Nothing is pinned, and the conversation resumes with the store."""

    @property
    def body(self) -> bytes:
        """The harness's full body, decoded."""
        return self.prefix.body if self.prefix else self.parsed.incoming.body or b""

    @property
    def newest_signature(self) -> str | None:
        return find_newest_signature(self.parsed.history) or (self.prefix.cached.signature if self.prefix else None)


class ConversationLoader:
    def __init__(self, keys: Keys, store: ConversationStore, enrollment: Enrollment, cache: PrefixCache) -> None:
        self._keys = keys
        self._store = store
        self._enrollment = enrollment
        self._cache = cache

    async def load_conversation(self, incoming: IncomingRequest) -> Conversation:
        scope = incoming.compute_scope(self._keys)
        if prefix := self._cache.find_prefix(incoming, scope):
            with suppress(ProxyError):  # If the remainder is not valid JSON, the full body decides.
                parsed = ParsedRequest(replace(incoming, body=prefix.build_remainder()), scope, self._keys)
                conversation = await self._load(parsed, prefix)
                if prefix.is_valid_for(parsed.history, conversation.state.pin, conversation.profile.name):
                    return conversation
        return await self._load(ParsedRequest(incoming, scope, self._keys), None)

    async def load_full_history(self, conversation: Conversation) -> Conversation:
        """Return the conversation without the prefix cache."""
        parsed, prefix = conversation.parsed, conversation.prefix
        if prefix is None:
            return conversation
        return await self._load(
            ParsedRequest(replace(parsed.incoming, body=prefix.body), parsed.scope, self._keys), None
        )

    async def _load(self, parsed: ParsedRequest, prefix: PrefixMatch | None) -> Conversation:
        enrollment = self._enrollment
        named = enrollment.find_named_profile(parsed)
        recognised = None if named else enrollment.detect_profile(parsed)
        profile = named or recognised or enrollment.fallback_profile
        may_be_rewritten = profile is not None or any(exchange.steps for exchange in parsed.history)
        try:
            state = await self._store.load_state(
                parsed, recognised.name if recognised else None, may_wait=may_be_rewritten
            )
        except StoreUnavailable:
            if may_be_rewritten:
                self._check_outage(parsed)
            pin = enrollment.create_provisional_pin(parsed, profile)
            profile = enrollment.get_profile(pin, profile)
            return Conversation(parsed, prefix, ConversationState(), pin, profile, is_provisional=True)
        pin = await enrollment.choose_pin(parsed, profile, state.pin)
        profile = named or enrollment.get_profile(pin, profile)
        if has_new_prompt := pin.mode == Mode.PLANNING and state.prompt is None:
            state.prompt = await enrollment.build_prompt(parsed, profile)
        return Conversation(parsed, prefix, state, pin, profile, has_new_prompt)

    def _check_outage(self, parsed: ParsedRequest) -> None:
        """A provisional view loses signed thinking permanently, so during a short outage the agent retries instead."""
        if find_newest_signature(parsed.history) and self._store.outage_seconds < _RETRYABLE_OUTAGE_SECONDS:
            raise ProxyError(503, "the store that holds this conversation is unavailable; retry the request")
