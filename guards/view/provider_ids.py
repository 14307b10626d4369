"""Removing the suffixes that made the provider's call ids unique for the harness."""

from dataclasses import replace

from guards.history.call_ids import has_suffix, without_suffix
from guards.history.entries import Result, edit_entry
from guards.history.exchanges import Exchange, History
from guards.view.transform import HistoryTransform, ViewContext


class RestoreProviderIds(HistoryTransform[None]):
    key = "provider-ids/1"
    initial_state = None

    def rewrite_history(self, history: History, state: None, context: ViewContext) -> History:
        return [_restore_ids(exchange) if _has_suffixes(exchange) else exchange for exchange in history]


def _has_suffixes(exchange: Exchange) -> bool:
    return any(map(has_suffix, [*exchange.results, *[call.id for call in exchange.turn.calls]]))


def _restore_ids(exchange: Exchange) -> Exchange:
    if turn_calls := exchange.turn.calls:
        calls = [replace(call, id=without_suffix(call.id)) for call in turn_calls]
        exchange = exchange.with_turn(edit_entry(exchange.turn, calls=calls))
    return exchange.with_results(_restore_result_id)


def _restore_result_id(result: Result) -> Result:
    return edit_entry(result, call_id=without_suffix(result.call_id)) if has_suffix(result.call_id) else result
