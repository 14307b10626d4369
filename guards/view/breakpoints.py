"""Deciding whether a Messages request needs more cache markers. They change nothing that the model sees."""

from dataclasses import replace

from guards.history.entries import Result
from guards.history.exchanges import Exchange
from guards.view.transform import Breakpoints, View, ViewContext

MAX_MARKER_COUNT = 4
LOOKBACK_BLOCK_COUNT = 20
"""How many blocks the provider searches for an entry, starting with the marked one."""


def add_breakpoints(view: View, context: ViewContext) -> View:
    layout = context.cache_layout
    if layout is None:
        return view
    if layout.lookback is None:
        # A write costs extra, and only a tool result shows that another request is likely to follow.
        holds_result = layout.hides_results or any(exchange.results for exchange in reversed(view.history))
        if holds_result and not layout.count_markers():
            return replace(view, breakpoints=Breakpoints("missing", MAX_MARKER_COUNT))
    elif layout.lookback >= LOOKBACK_BLOCK_COUNT or _is_folded_before_end(view.history[-1]):
        free_count = MAX_MARKER_COUNT - layout.count_markers()
        if free_count > 0:
            return replace(view, breakpoints=Breakpoints("out-of-reach", free_count))
    return view


def _is_folded_before_end(exchange: Exchange) -> bool:
    """Such a fold takes the marker of the last step with it, away from the end of the request."""
    return any(isinstance(entry, Result) and entry.absorbed for entry in exchange.following[:-1])
