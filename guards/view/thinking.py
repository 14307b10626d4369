"""Dropping signed thinking whose prefix has changed.

Thinking may be omitted from the start of a history but not from the middle, and it must stay omitted.
"""

import msgspec

from guards.history.entries import edit_entry
from guards.history.exchanges import Exchange, History
from guards.view.transform import HistoryTransform, StateChange, ViewContext

_SIGNATURE_SUFFIX_LENGTH = 32


class ThinkingState(msgspec.Struct, frozen=True):
    through: str | None = None
    """The end of the signature of the last thinking that is dropped."""


class DropThinking(HistoryTransform[ThinkingState]):
    key = "thinking/1"
    initial_state = ThinkingState()

    def advance_state(
        self, history: History, state: ThinkingState, context: ViewContext
    ) -> StateChange[ThinkingState] | None:
        if not (context.invalidation and context.newest_signature):
            return None
        return StateChange(ThinkingState(context.newest_signature[-_SIGNATURE_SUFFIX_LENGTH:]))

    def rewrite_history(self, history: History, state: ThinkingState, context: ViewContext) -> History:
        end = _find_end_index(history, state)
        return [*map(_drop_thinking, history[:end]), *history[end:]] if end else history

    def count_stable_exchanges(self, history: History, state: ThinkingState, context: ViewContext) -> int:
        # The Messages encoder must see whether the current tool loop has lost its opening thinking.
        return 0 if _find_end_index(history, state) else len(history)


def _find_end_index(history: History, state: ThinkingState) -> int:
    """Compaction removes the start of a history, so a missing signature means that nothing is left to drop."""
    if state.through is None:
        return 0
    signatures = enumerate((exchange.turn.signature or "" for exchange in history), 1)
    return max((end for end, signature in signatures if signature.endswith(state.through)), default=0)


def _drop_thinking(exchange: Exchange) -> Exchange:
    turn = exchange.turn
    return exchange.with_turn(edit_entry(turn, signature=None, omits_thinking=True)) if turn.signature else exchange
