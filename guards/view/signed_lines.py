"""Removing the shell wrapper's receipt lines from results."""

from guards.history.entries import Part, Result, edit_entry
from guards.history.exchanges import History
from guards.receipts import signed
from guards.view.transform import HistoryTransform, ViewContext


class StripSignedLines(HistoryTransform[None]):
    key = "signed-lines/1"
    initial_state = None

    def rewrite_history(self, history: History, state: None, context: ViewContext) -> History:
        return [exchange.with_results(_strip_lines) for exchange in history] if context.has_signed_lines else history


def _strip_lines(result: Result) -> Result:
    parts: list[Part] = [signed.strip_receipt_lines(part) if isinstance(part, str) else part for part in result.parts]
    return result if parts == result.parts else edit_entry(result, parts=parts)
