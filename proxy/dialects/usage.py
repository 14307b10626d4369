"""Reading each dialect's `usage` object. Providers omit counts, and send null or nonsense in their place."""

from collections.abc import Callable
from typing import Any

from guards.cost.tokens import Usage
from guards.exact_json import Json
from proxy.dialects.request import get_object, get_objects

_MAX_TOKEN_COUNT = 2**40
_MESSAGE_ITERATIONS = ("message", "fallback_message")


def select_count(*candidates: Any) -> int:
    """Return the first candidate that is a plausible, positive token count, or 0."""
    for count in candidates:
        if type(count) is int and 0 < count < _MAX_TOKEN_COUNT:
            return count
    return 0


def _add_details(usage: Usage, long_write_tokens: int, reasoning_tokens: int) -> Usage:
    if long_write_tokens := min(long_write_tokens, usage["cacheWrite"]):
        usage["cacheWriteLong"] = long_write_tokens
    if reasoning_tokens := min(reasoning_tokens, usage["output"]):
        usage["reasoning"] = reasoning_tokens
    return usage


def _get_long_write_tokens(usage: Json, input_details: Json) -> int:
    return select_count(
        get_object(input_details, "cache_write_tokens_details").get("ttl_12h_tokens"),
        get_object(usage, "cache_creation").get("ephemeral_1h_input_tokens"),
    )


def read_chat_usage(usage: Json) -> Usage:
    details = get_object(usage, "prompt_tokens_details")
    prompt, completion = select_count(usage.get("prompt_tokens")), select_count(usage.get("completion_tokens"))
    cached = select_count(
        details.get("cached_tokens"), usage.get("prompt_cache_hit_tokens"), usage.get("cached_tokens")
    )
    written = select_count(details.get("cache_write_tokens"), usage.get("cache_creation_input_tokens"))
    # Gemini counts thinking tokens in `total_tokens` alone.
    unlisted = select_count(select_count(usage.get("total_tokens")) - prompt - completion) if prompt else 0
    if unlisted == cached + written:
        unlisted = 0  # A gateway that leaves cached tokens out of `prompt_tokens`.
    reasoning = select_count(get_object(usage, "completion_tokens_details").get("reasoning_tokens"), unlisted)
    totals = Usage(input=prompt, cached=cached, cacheWrite=written, output=completion + unlisted)
    return _add_details(totals, _get_long_write_tokens(usage, details), reasoning)


def read_responses_usage(usage: Json) -> Usage:
    details = get_object(usage, "input_tokens_details")
    totals = Usage(
        input=select_count(usage.get("input_tokens")),
        cached=select_count(details.get("cached_tokens")),
        cacheWrite=select_count(details.get("cache_write_tokens")),
        output=select_count(usage.get("output_tokens")),
    )
    reasoning = select_count(get_object(usage, "output_tokens_details").get("reasoning_tokens"))
    return _add_details(totals, _get_long_write_tokens(usage, details), reasoning)


def read_messages_usage(usage: Json) -> Usage:
    """The top-level counts omit compaction, advisor and refused attempts. Only `iterations` lists all of them."""
    iterations = get_objects(usage, "iterations")

    def sum_counts(get_count: Callable[[Json], Any]) -> int:
        return max(select_count(get_count(usage)), sum(select_count(get_count(entry)) for entry in iterations))

    cached = sum_counts(lambda entry: entry.get("cache_read_input_tokens"))
    written = sum_counts(lambda entry: entry.get("cache_creation_input_tokens"))
    totals = Usage(
        input=sum_counts(lambda entry: entry.get("input_tokens")) + cached + written,
        cached=cached,
        cacheWrite=written,
        output=sum_counts(lambda entry: entry.get("output_tokens")),
    )
    last_message = next((entry for entry in reversed(iterations) if entry.get("type") in _MESSAGE_ITERATIONS), usage)
    context_keys = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
    context = sum(select_count(last_message.get(key)) for key in context_keys)
    if context not in (0, totals["input"] + totals["output"]):
        totals["context"] = context
    reasoning = sum_counts(lambda entry: get_object(entry, "output_tokens_details").get("thinking_tokens"))
    return _add_details(totals, sum_counts(lambda entry: _get_long_write_tokens(entry, {})), reasoning)
