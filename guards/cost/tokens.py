"""The token counts of one provider call. The keys are a stored format."""

from typing import NotRequired, TypedDict


class Usage(TypedDict):
    """Tokens as the provider reported them, summed over all iterations of the call."""

    input: int
    cached: int
    """The part of `input` that was read from the cache."""
    cacheWrite: int
    """The part of `input` that was written to the cache."""
    output: int
    cacheWriteLong: NotRequired[int]
    """The part of `cacheWrite` with the 1 h or 12 h lifetime. Absent if zero."""
    reasoning: NotRequired[int]
    """The part of `output` that is reasoning. Absent if zero."""
    context: NotRequired[int]
    """The context size after the reply. Absent if it equals `input + output`."""


def get_context_tokens(usage: Usage) -> int:
    return usage.get("context", usage["input"] + usage["output"])
