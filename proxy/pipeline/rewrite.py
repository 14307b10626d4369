"""Preparing the provider call for a request that Foregone does not answer itself."""

import asyncio
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from guards import exact_json
from guards.history.call_ids import can_repeat, with_suffix
from guards.history.entries import Message
from guards.history.tools import intern_tools
from guards.plans.extractor import PlanExtractor
from guards.plans.prompt import PlanPrompt
from guards.reasons import PASSTHROUGH_MODES, Mode
from guards.receipts.receipt import Outcome
from guards.receipts.signed import SigningKey
from guards.view.pin import Pin
from guards.view.rewrite import Rewrite, rewrite_view
from guards.view.transform import CacheLayout, View, ViewContext
from ledger.changes import Change, Claim, Event
from ledger.events import ViewRebuilt
from ledger.writer.ledger import Ledger
from proxy.dialects.cache_markers import count_encoded_markers
from proxy.pipeline.call_details import CallDescriber
from proxy.pipeline.conversation import Conversation, ConversationLoader, build_subject
from proxy.pipeline.conversation_store import ConversationStore
from proxy.pipeline.new_turn import NewTurn
from proxy.pipeline.prefix_cache import PrefixCache, encode_request
from proxy.pipeline.provider_call import ProviderCall
from proxy.pipeline.retry import RequestChanges, RetryOptions
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings

_LARGE_BODY_BYTES = 4 * 1024 * 1024
_YIELD_SECONDS = 0.002
# Without a plan prompt, whose revision would decide, these follow the `trim` setting.
_TRIMMED_MODES = (Mode.BACKOFF, Mode.REFUSED)


@dataclass(frozen=True, slots=True)
class _PromptChoice:
    pin: Pin
    prompt: PlanPrompt | None = None
    changes: tuple[Change, ...] = ()
    """The content of a prompt that is not stored yet."""


class RequestRewriter:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        store: ConversationStore,
        loader: ConversationLoader,
        cache: PrefixCache,
        signing_key: SigningKey | None,
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._loader = loader
        self._cache = cache
        self._signing_key = signing_key
        self._describer = CallDescriber(settings, ledger.keys)
        self._price_book = get_price_book(settings)
        self._trims = settings.trim
        self._provider = urlsplit(settings.upstream or "").hostname or ""

    async def prepare_call(
        self, conversation: Conversation, attempt: RetryOptions
    ) -> tuple[ProviderCall, bytes | None]:
        """Return the call and its body, which is None if the harness's own bytes go upstream."""
        await _yield_if_large(conversation)
        choice = self._choose_prompt(conversation, attempt)
        rewrite = rewrite_view(
            conversation.parsed.history, choice.pin, self._build_context(conversation, choice, attempt)
        )
        if conversation.prefix and rewrite.pin != conversation.state.pin:
            return await self.prepare_call(await self._loader.load_full_history(conversation), attempt)
        await _yield_if_large(conversation)
        body = self._encode_body(conversation, rewrite)
        await _yield_if_large(conversation)
        return self._create_call(conversation, choice, rewrite, body, attempt), body

    def _choose_prompt(self, conversation: Conversation, attempt: RetryOptions) -> _PromptChoice:
        pin, prompt = conversation.pin, conversation.state.prompt
        if prompt is None:
            return _PromptChoice(pin)
        if reason := Mode.REFUSED if attempt.omits_prompt else conversation.parsed.passthrough_reason:
            return _PromptChoice(pin.without_prompt(reason))
        if not conversation.has_new_prompt:
            return _PromptChoice(pin, prompt)
        content = self._store.add_prompt(prompt)
        return _PromptChoice(pin.with_prompt(content.digest), prompt, (content,))

    def _build_context(self, conversation: Conversation, choice: _PromptChoice, attempt: RetryOptions) -> ViewContext:
        parsed, state = conversation.parsed, conversation.state
        # Without the prompt no plan is restored: the model would imitate it, and the harness would receive it.
        plans, digests = (state.plans, state.plan_digests) if choice.prompt else ({}, {})
        invalidation = "thinking-refused" if attempt.drops_thinking else None
        if conversation.pin.prompt and not choice.prompt:
            invalidation = "prompt-removed"
        return ViewContext(
            profile=conversation.profile,
            tools=parsed.request.tools,
            prompt=choice.prompt,
            plans=plans,
            missing_plans=frozenset(digests.keys() - plans.keys()),
            expects_turn=parsed.expects_turn,
            is_reviewed=parsed.request.is_reviewed,
            allows_trimming=choice.prompt.trim if choice.prompt else self._trims and choice.pin.mode in _TRIMMED_MODES,
            has_signed_lines=parsed.has_signed_lines and choice.pin.harness is not None,
            newest_signature=conversation.newest_signature,
            prices=self._price_book.get_ratios(parsed.request.model, self._provider),
            detect_quirks=parsed.request.detect_quirks,
            required_quirks=attempt.quirks,
            invalidation=invalidation,
            cache_layout=None if attempt.omits_breakpoints else _read_cache_layout(conversation),
        )

    def _encode_body(self, conversation: Conversation, rewrite: Rewrite) -> bytes | None:
        parsed, prefix = conversation.parsed, conversation.prefix
        replacements = parsed.request.build_replacements(rewrite.view.history)
        # Only a stored pin is sure to be the next request's pin too.
        if rewrite.pin == conversation.state.pin:
            prefix = self._cache.extend_prefix(parsed, prefix, rewrite, replacements, conversation.profile.name)
        is_edited = replacements or rewrite.view != View(rewrite.view.history) or (prefix and prefix.is_edited)
        return encode_request(parsed.request, rewrite.view, replacements, prefix) if is_edited else None

    def _create_call(
        self,
        conversation: Conversation,
        choice: _PromptChoice,
        rewrite: Rewrite,
        body: bytes | None,
        attempt: RetryOptions,
    ) -> ProviderCall:
        parsed, request, pin = conversation.parsed, conversation.parsed.request, rewrite.pin
        prompt = choice.prompt if parsed.expects_turn else None
        extractor = self._create_extractor(conversation, prompt) if prompt else PlanExtractor()
        turn = None
        if parsed.expects_turn and not conversation.is_provisional:
            subject = build_subject(pin, request.model)
            events = [Event(event.name, subject | event.payload) for event in rewrite.events]
            turn = NewTurn.from_conversation(self._store, conversation, pin, [*choice.changes, *events])
        return ProviderCall(
            ledger=self._ledger,
            provider=self._provider,
            route=parsed.incoming.route,
            caller=parsed.incoming.caller,
            pin=pin,
            mode=Mode.REVIEWED.value if prompt and request.is_reviewed else pin.mode,
            model=request.model,
            stream=request.stream,
            reply=parsed.incoming.route.dialect.read_reply(extractor),
            revision=prompt.revision if prompt else None,
            request_bytes=len(body or conversation.body),
            added_bytes=choice.prompt.count_added_bytes(request.tools.values()) if choice.prompt else 0,
            failed_tool=self._find_failed_tool(conversation) if prompt else None,
            changes=_summarize_changes(conversation, rewrite),
            turn=turn,
            rebuild_record=self._build_rebuild_record(conversation, rewrite),
            describer=self._describer,
            details=self._describer.describe_request(parsed, is_retry=attempt.is_retry),
        )

    def _create_extractor(self, conversation: Conversation, prompt: PlanPrompt) -> PlanExtractor:
        parsed = conversation.parsed
        untrusted_texts = parsed.list_texts_with_tag() if prompt.asks_for_tag else []
        # A safety verdict names its call by the provider's id.
        rename = str if parsed.request.is_reviewed else partial(self._make_id_unique, conversation.pin)
        return PlanExtractor(prompt, intern_tools(parsed.request.tools), untrusted_texts, rename)

    def _make_id_unique(self, pin: Pin, call_id: str) -> str:
        is_unique = not can_repeat(call_id) and self._store.reserve_call_id(call_id, pin)
        return call_id if is_unique else with_suffix(call_id)

    def _find_failed_tool(self, conversation: Conversation) -> str | None:
        """Return the tool of the newest result, if it failed and no user message follows it."""
        exchange, profile = conversation.parsed.history[-1], conversation.profile
        if exchange.following and isinstance(last := exchange.following[-1], Message) and not profile.is_reminder(last):
            return None
        calls = list(exchange.calls)
        if not calls or calls[-1].tool not in conversation.parsed.request.tools:
            return None
        result = exchange.results.get(calls[-1].id)
        receipt = result and profile.read_reported(calls[-1], result, self._signing_key)
        return calls[-1].tool if receipt and receipt.outcome is Outcome.FAILED else None

    def _build_rebuild_record(self, conversation: Conversation, rewrite: Rewrite) -> list[Change]:
        if rewrite.invalidation is None:
            return []
        history = rewrite.view.history
        record = ViewRebuilt(
            **build_subject(rewrite.pin, conversation.parsed.request.model),
            reason=Mode.STORE_UNAVAILABLE.value if conversation.is_provisional else rewrite.invalidation,
            plainSteps=sum(step.quirks is not None for exchange in history for step in exchange.steps),
            droppedThinking=sum(exchange.turn.omits_thinking for exchange in history),
        )
        # Side requests and retries find the same loss again, and the claim keeps it to one record.
        states = rewrite.pin.transforms or rewrite.pin.conversation
        digest = self._ledger.keys.compute_digest("pin", exact_json.dumps([conversation.parsed.scope, states]))
        return [Claim(f"rebuilt/{digest}"), Event("view/rebuilt", record)]


def _read_cache_layout(conversation: Conversation) -> CacheLayout | None:
    request = conversation.parsed.request
    if not request.accepts_breakpoints:
        return None
    count_markers = partial(count_encoded_markers, conversation.body)
    return CacheLayout(request.measure_lookback(), count_markers, hides_results=conversation.prefix is not None)


def _summarize_changes(conversation: Conversation, rewrite: Rewrite) -> RequestChanges:
    steps = (step for exchange in rewrite.view.history for step in exchange.steps)
    quirks = next((step.quirks for step in steps if step.quirks is not None), None)
    is_untouched = rewrite.pin.mode in PASSTHROUGH_MODES and quirks is None
    return RequestChanges(
        has_prompt=rewrite.view.instruction is not None,
        has_thinking=conversation.newest_signature is not None and not is_untouched,
        quirks=None if quirks is None else frozenset(quirks),
        breakpoint_reason=rewrite.view.breakpoints.reason if rewrite.view.breakpoints else None,
    )


async def _yield_if_large(conversation: Conversation) -> None:
    """A pass over a large request blocks the event loop, and other requests need several iterations to catch up."""
    if len(conversation.parsed.incoming.body or b"") > _LARGE_BODY_BYTES:
        await asyncio.sleep(_YIELD_SECONDS)
