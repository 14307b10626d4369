"""Notifying the model when the provider's review of tool calls is turned on or off in a planning conversation.

The plan prompt cannot be removed without losing the cache and signed thinking, so a notice follows the newest result.
"""

import msgspec

from guards.history.entries import Result, edit_entry, merge_text_parts
from guards.history.exchanges import Exchange, History
from guards.view.transform import HistoryTransform, StateChange, ViewContext

_NOTICES = (
    "[Plans no longer run, because each tool call is now reviewed. Make every call yourself, with no plan.]",
    "[Plans run again.]",
)


class NoticeState(msgspec.Struct, frozen=True):
    call_ids: tuple[str, ...] = ()
    """The results that are followed by a notice: alternately that plans stop and that they resume."""


class AddReviewNotices(HistoryTransform[NoticeState]):
    key = "review-notice/1"
    initial_state = NoticeState()

    def advance_state(
        self, history: History, state: NoticeState, context: ViewContext
    ) -> StateChange[NoticeState] | None:
        was_reviewed = len(state.call_ids) % 2 == 1
        if context.is_reviewed == was_reviewed or not (context.prompt and context.tools and context.expects_turn):
            return None
        results = [result for result in history[-1].results.values() if result.accepts_text]
        return StateChange(NoticeState((*state.call_ids, results[-1].call_id))) if results else None

    def rewrite_history(self, history: History, state: NoticeState, context: ViewContext) -> History:
        notices = {call_id: _NOTICES[index % 2] for index, call_id in enumerate(state.call_ids)}
        return [_add_notices(exchange, notices) for exchange in history] if notices else history


def _add_notices(exchange: Exchange, notices: dict[str, str]) -> Exchange:
    def add_notice(result: Result) -> Result:
        notice = notices.get(result.call_id)
        return edit_entry(result, parts=merge_text_parts([*result.parts, notice])) if notice else result

    return exchange.with_results(add_notice)
