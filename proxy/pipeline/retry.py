"""What to change when the provider rejects a request, if Foregone may be the cause. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from guards.history.entries import ProviderQuirk

_REJECTION_STATUSES = (400, 422)
_THINKING_ERROR = re.compile(rb"bound to a different conversation|invalid `signature`")
_PROMPT_ERROR = re.compile(rb"""schema|[`'"./]then\b|properties|function_?declarations|\btools\b""")
# The harness must get these at once: it compacts, or reports them to its user.
_UNRELATED_ERROR = re.compile(
    rb"too long|context.(length|window|size)|too many tokens|max_(output_|completion_)?tokens|credit|quota|api.?key"
)
_QUIRK_ERRORS = {
    b"reasoning_content": ProviderQuirk.REASONING,
    b"thought_signature": ProviderQuirk.THOUGHT_SIGNATURE,
    b"thought signature": ProviderQuirk.THOUGHT_SIGNATURE,
}


@dataclass(frozen=True, slots=True)
class ErrorResponse:
    """A response with a status of 300 or more."""

    status: int
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RequestChanges:
    """The parts of a sent request that a retry could change."""

    has_prompt: bool = False
    has_thinking: bool = False
    quirks: frozenset[ProviderQuirk] | None = None
    """Those applied to its plain steps, or None if it has no plain step."""
    breakpoint_reason: str | None = None
    """Why cache markers were added, if any were."""


@dataclass(frozen=True, slots=True)
class RetryOptions:
    """How a request differs from the first try. The differences are pinned only if the provider answers."""

    drops_thinking: bool = False
    quirks: frozenset[ProviderQuirk] = frozenset()
    is_repeat: bool = False
    omits_prompt: bool = False
    omits_breakpoints: bool = False
    has_rejected_breakpoints: bool = False

    @property
    def is_retry(self) -> bool:
        """`omits_breakpoints` can be set on the first attempt too."""
        return self != RetryOptions(omits_breakpoints=self.omits_breakpoints)


def prepare_retry(attempt: RetryOptions, sent: RequestChanges, error: ErrorResponse) -> RetryOptions | None:
    """Return the next attempt, or None if none can help. Each change applies once, so the attempts are bounded."""
    if error.status not in _REJECTION_STATUSES:
        return None
    message = error.body.lower()
    if _THINKING_ERROR.search(message):
        return replace(attempt, drops_thinking=True) if sent.has_thinking and not attempt.drops_thinking else None
    required = frozenset(quirk for text, quirk in _QUIRK_ERRORS.items() if text in message)
    if sent.quirks is not None and not required <= sent.quirks | attempt.quirks:
        return replace(attempt, quirks=attempt.quirks | required)
    is_unrelated = _UNRELATED_ERROR.search(message)
    blames_prompt = sent.has_prompt and _PROMPT_ERROR.search(message)
    if sent.breakpoint_reason and (b"cache" in message or not (is_unrelated or blames_prompt)):
        return replace(attempt, omits_breakpoints=True, has_rejected_breakpoints=True)
    if not sent.has_prompt or is_unrelated:
        return None
    if attempt.is_repeat or blames_prompt:
        return replace(attempt, omits_prompt=True)
    # Success without the prompt would not show that the prompt was the cause, unless the error is reproducible.
    return replace(attempt, is_repeat=True)
