"""Request validation of real providers, from their documentation and issue reports. Each rule yields error messages."""

import re
import secrets
from dataclasses import replace

MAX_CACHE_MARKERS = 4


def find_format_errors(request):
    if _count_cache_markers(request.body) > MAX_CACHE_MARKERS:
        yield f"A maximum of {MAX_CACHE_MARKERS} blocks with cache_control may be provided"
    if request.dialect == "chat" and any(message.role == "system" for message in request.messages[1:]):
        yield "System message must be at the beginning"
    if any(message.status and "is_error" in message.wire[0] for message in request.messages):
        yield "tool_result: `status` and `is_error` cannot be sent together"
    if not request.body.keys() & {"previous_response_id", "conversation"}:
        yield from _find_unpaired_calls(request.messages)


def _count_cache_markers(value):
    if isinstance(value, dict):
        return bool(value.get("cache_control")) + _count_cache_markers(list(value.values()))
    return sum(map(_count_cache_markers, value)) if isinstance(value, list) else 0


def _find_unpaired_calls(messages):
    pending_ids, running_ids = [], set()
    for message in messages:
        if message.role != "tool":
            if pending_ids:
                break
            pending_ids = [call.id for call in message.calls]
            continue
        if message.answers in pending_ids:
            pending_ids.remove(message.answers)
        elif message.answers in running_ids:
            running_ids.remove(message.answers)
        else:
            yield f"the result for {message.answers} follows no such call"
        if message.status == "running":
            running_ids.add(message.answers)
    if pending_ids:
        yield f"calls without results directly after them: {pending_ids}"


def _get_current_turns(request):
    """Return the assistant turns after the last user message, ignoring text blocks that accompany a tool result."""
    turns, previous = [], None
    for message in request.messages:
        if message.role == "user" and (previous != "tool" or request.dialect != "messages"):
            turns = []
        elif message.role == "assistant":
            turns.append(message)
        if message.role in ("assistant", "tool"):
            previous = message.role
    return turns


def _assign_call_ids(scripted, make_id):
    return replace(
        scripted, calls=[replace(call, id=call.id or make_id(index, call)) for index, call in enumerate(scripted.calls)]
    )


class Provider:
    def adapt_turn(self, request, scripted):
        return scripted

    def sign_turn(self, turn):
        return turn

    def find_errors(self, request, foreign):
        """`foreign` holds the turns that the provider did not write."""
        return ()


class DeepSeek(Provider):
    def adapt_turn(self, request, scripted):
        return replace(scripted, thinking=scripted.thinking or f"Thinking about turn {request.turns + 1}.")

    def find_errors(self, request, foreign):
        reasoning_texts = [turn.thinking for turn in foreign if turn.calls]
        if request.tools and not all(reasoning_texts):
            yield "The `reasoning_content` in the thinking mode must be passed back to the API."
        # The real one accepts this, and then imitates the sentence instead of answering.
        if request.tools and len(set(reasoning_texts)) < len(reasoning_texts):
            yield "the same placeholder reasoning is on several turns"


class Kimi(DeepSeek):
    def adapt_turn(self, request, scripted):
        numbered = _assign_call_ids(scripted, lambda index, call: f"functions.{call.tool}:{len(request.calls) + index}")
        return super().adapt_turn(request, numbered)

    def find_errors(self, request, foreign):
        if not all(turn.thinking for turn in foreign if turn.calls):
            yield "thinking is enabled but reasoning_content is missing in assistant tool call message"
        for call in request.calls:
            if not re.fullmatch(rf"functions\.{re.escape(call.tool)}:\d+", call.id):
                yield f"the tool's name cannot be read from the call id {call.id}"


class Gemini(Provider):
    SIGNATURE = "CiQBthoughtsignature"
    BYPASS_SIGNATURES = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")

    def sign_turn(self, turn):
        return replace(turn, signature=self.SIGNATURE) if turn.calls else turn

    def find_errors(self, request, foreign):
        for turn in _get_current_turns(request):
            if turn.calls and turn.signature not in (self.SIGNATURE, *self.BYPASS_SIGNATURES):
                yield "Function call is missing a thought_signature in functionCall parts."


class Mistral(Provider):
    def adapt_turn(self, request, scripted):
        return _assign_call_ids(scripted, lambda index, call: secrets.token_hex(5)[:9])

    def find_errors(self, request, foreign):
        for call in request.calls:
            if not re.fullmatch("[a-zA-Z0-9]{9}", call.id):
                yield f"Tool call id was {call.id} but must be a-z, A-Z, 0-9, with a length of 9."
        for before, after in zip(request.messages, request.messages[1:], strict=False):
            if before.role == "tool" and after.role not in ("tool", "assistant"):
                yield f"Unexpected role '{after.role}' after role 'tool'"


class OpenAI(Provider):
    def find_errors(self, request, foreign):
        max_length = 40 if request.dialect == "chat" else 64
        yield from (
            f"call id {call.id} is over {max_length} long" for call in request.calls if len(call.id) > max_length
        )
        if request.dialect == "responses":
            yield from _find_unknown_item_ids(foreign)


def _find_unknown_item_ids(foreign):
    for item in (item for turn in foreign for item in turn.wire if "call_id" in item and "id" in item):
        if not re.fullmatch("(fc|ctc)_[0-9a-f]{24}", item["id"]):
            yield f"Item with id '{item['id']}' not found, or provided without its required 'reasoning' item."


class Anthropic(Provider):
    def find_errors(self, request, foreign):
        ids = [call.id for call in request.calls]
        if len(set(ids)) < len(ids) or not all(re.fullmatch("[a-zA-Z0-9_-]+", id) for id in ids):
            yield "tool_use ids must be unique and match ^[a-zA-Z0-9_-]+$"
        manual = (request.body.get("thinking") or {}).get("type") == "enabled"
        turns = _get_current_turns(request)
        if manual and turns and turns[0].wire[0]["type"] not in ("thinking", "redacted_thinking"):
            yield "When `thinking` is enabled, a final `assistant` message must start with a thinking block"


PROVIDERS = {
    "anthropic": Anthropic(),
    "deepseek": DeepSeek(),
    "gemini": Gemini(),
    "kimi": Kimi(),
    "mistral": Mistral(),
    "openai": OpenAI(),
}
