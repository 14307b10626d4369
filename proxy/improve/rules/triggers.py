"""Detect traffic patterns that trigger a cycle, from records in chronological order."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from guards.reasons import Mode

EVENTS = ("call/completed", "plan/rejected", "step/substituted")
TRIGGER_DESCRIPTIONS = {
    "tool-failures": "One tool failed 3 times in a row.",
    "rejected-plans": "3 plans were rejected.",
    "refused-requests": "The provider refused 3 requests.",
    "no-substitution": "20 turns passed with no substitution.",
}

_REPEAT_THRESHOLD = 3
_IDLE_TURN_THRESHOLD = 20
_MAX_ENTRIES = 10_000


@dataclass(slots=True)
class _ConversationCounters:
    is_attempt: bool = False
    failed_tool: str | None = None
    failures: int = 0
    idle_turns: int = 0


class TriggerDetector:
    """Counts consecutive events per conversation, and rejections and refusals per harness and model.

    Attempts are excluded, so that a cycle does not trigger the next one.
    """

    def __init__(self) -> None:
        self._conversations: dict[str, _ConversationCounters] = {}
        self._counts: Counter[tuple[str, str, str]] = Counter()

    def observe_record(self, event: str, payload: dict[str, Any]) -> str | None:
        """Return the kind of trigger that this record fires, if any."""
        if payload["conversation"] is None:
            return None
        conversation = self._get_counters(payload["conversation"])
        conversation.is_attempt |= payload.get("attempt") is not None
        if conversation.is_attempt:
            return None
        if event == "plan/rejected":
            return self._count_event("rejected-plans", payload)
        if event == "step/substituted":
            conversation.idle_turns = 0
            # A step can also follow a failure, and a substituted request has no `call/completed` record.
            if payload["receipt"]["outcome"] == "ok":
                conversation.failed_tool = None
            return None
        return self._observe_call(conversation, payload) if payload["mode"] == Mode.PLANNING else None

    def _observe_call(self, conversation: _ConversationCounters, call: dict[str, Any]) -> str | None:
        status = call["status"] or 0
        if 400 <= status < 500 and status != 429:
            return self._count_event("refused-requests", call)
        if not 200 <= status < 300 or call["error"]:
            return None  # The retry contains the same tool result.
        tool = call["failedTool"]
        conversation.failures = conversation.failures + 1 if tool == conversation.failed_tool else 1
        conversation.failed_tool = tool
        conversation.idle_turns += 1
        if tool and conversation.failures == _REPEAT_THRESHOLD:
            return "tool-failures"
        return "no-substitution" if conversation.idle_turns == _IDLE_TURN_THRESHOLD else None

    def _count_event(self, kind: str, payload: dict[str, Any]) -> str | None:
        if len(self._counts) > _MAX_ENTRIES:
            self._counts.clear()
        key = kind, payload["harness"], payload["model"]
        self._counts[key] += 1
        return kind if self._counts[key] % _REPEAT_THRESHOLD == 0 else None

    def _get_counters(self, conversation_id: str) -> _ConversationCounters:
        self._conversations[conversation_id] = conversation = (
            self._conversations.pop(conversation_id, None) or _ConversationCounters()
        )
        if len(self._conversations) > _MAX_ENTRIES:
            del self._conversations[next(iter(self._conversations))]
        return conversation
