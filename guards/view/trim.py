"""Replacing old results with stubs, in batches. The decision reads the harness's history, so no guard reads a stub.

A batch invalidates the provider's cache from its first stub on, and makes every later request shorter. The number of
requests still to come is unknown, so this is the ski-rental rule: trim once the old text has cost, with the next few
requests, as much as the cache invalidation would.
"""

from collections.abc import Sequence

import msgspec

from guards import exact_json
from guards.cost.prices import Prices
from guards.history import call_ids
from guards.history.entries import Entry, Result, Turn, edit_entry
from guards.history.exchanges import History, list_results
from guards.receipts.profile import Profile
from guards.receipts.receipt import Outcome, Receipt
from guards.view.transform import HistoryTransform, StateChange, ViewContext, ViewEvent

MAX_UNTRIMMED_LENGTH = 400
_TYPICAL_STUB_LENGTH = 170
_EXCERPT_LENGTH = 50
_KEPT_RESULT_COUNT = 10
_IMAGE_LENGTH = 4000
_MIN_BATCH_SIZE = 5
_FUTURE_REQUEST_COUNT = 5


class TrimState(msgspec.Struct, frozen=True):
    through: str | None = None
    """The call id of the last result that a batch has covered."""


class TrimResults(HistoryTransform[TrimState]):
    key = "trim/1"
    initial_state = TrimState()

    def advance_state(self, history: History, state: TrimState, context: ViewContext) -> StateChange[TrimState] | None:
        if not (context.allows_trimming and context.expects_turn) or context.newest_signature:
            return None
        results = list_results(history)
        start = _count_trimmed_results(results, state)
        end = _find_next_batch_end(history, results, start, context.prices)
        stubs = _build_stubs(history, results[start:end], context.profile)
        if not stubs:
            return None
        dropped_bytes = sum(_count_bytes(result.text) - _count_bytes(stub) for result, stub in stubs)
        event = ViewEvent("view/trimmed", {"results": len(stubs), "droppedBytes": dropped_bytes})
        return StateChange(TrimState(results[end - 1].call_id), event=event)

    def rewrite_history(self, history: History, state: TrimState, context: ViewContext) -> History:
        """Earlier batches apply even if trimming is off, because later thinking is bound to them."""
        if state.through is None:
            return history
        results = list_results(history)
        trimmed = results[: _count_trimmed_results(results, state)]
        stubs = {id(result): stub for result, stub in _build_stubs(history, trimmed, context.profile)}

        def trim_result(result: Result) -> Result:
            if id(result) not in stubs:
                return result
            return edit_entry(result, parts=[stubs[id(result)], *(p for p in result.parts if not isinstance(p, str))])

        return [exchange.with_results(trim_result) for exchange in history]

    def count_stable_exchanges(self, history: History, state: TrimState, context: ViewContext) -> int:
        if not (context.allows_trimming or state.through):
            return len(history)
        # The state names a result by its id, which must not also occur in a cached prefix.
        repeats = (i for i, each in enumerate(history) if i and any(map(call_ids.can_repeat, each.results)))
        count = next(repeats, len(history))
        if context.newest_signature:
            return count  # No batch follows signed thinking.
        return min(count, next((i for i, exchange in enumerate(history) if state.through in exchange.results), 0))

    def has_anchor(self, history: History, state: TrimState) -> bool:
        return any(state.through in exchange.results for exchange in history)


def build_stub(text: str, receipt: Receipt | None) -> str:
    head, tail = text[:_EXCERPT_LENGTH], text[-_EXCERPT_LENGTH:]
    if "\ud800" <= head[-1] <= "\udbff":
        head = head[:-1]
    if "\udc00" <= tail[0] <= "\udfff":
        tail = tail[1:]
    omitted_count = len(text) - len(head) - len(tail)
    return (
        f"{head}\n[{_format_outcome(receipt)}{omitted_count} characters left out; rerun, if safe, to see them]\n{tail}"
    )


def _format_outcome(receipt: Receipt | None) -> str:
    if receipt is None or receipt.outcome is Outcome.UNKNOWN:
        return ""
    return f"{receipt.outcome.value}; " if receipt.exit_code is None else f"exit {receipt.exit_code}; "


def _build_stubs(history: History, results: Sequence[Result], profile: Profile) -> list[tuple[Result, str]]:
    """Short results, and those that may hold a user's message, get no stub."""
    calls = {call.id: call for exchange in history for call in exchange.calls} if results else {}
    return [
        (result, build_stub(result.text, profile.read_reported(call, result) if call else None))
        for result in results
        if len(result.text) > MAX_UNTRIMMED_LENGTH and profile.can_trim(result)
        for call in [calls.get(result.call_id)]
    ]


def _count_trimmed_results(results: Sequence[Result], state: TrimState) -> int:
    """Compaction removes the start of a history, so a missing id means 0."""
    return next((count for count, result in enumerate(results, 1) if result.call_id == state.through), 0)


def _find_next_batch_end(history: History, results: Sequence[Result], trimmed_count: int, prices: Prices) -> int:
    """Return the end index of the next batch, or `trimmed_count` if cache invalidation costs more than it saves."""
    end = _find_oldest_kept_index(history, results, trimmed_count)
    long_indexes = [index for index in range(trimmed_count, end) if len(results[index].text) > MAX_UNTRIMMED_LENGTH]
    if not long_indexes or end - trimmed_count < _MIN_BATCH_SIZE:
        return trimmed_count
    savings = {index: len(results[index].text) - _TYPICAL_STUB_LENGTH for index in long_indexes}
    request_counts = [len(history) - index for index, exchange in enumerate(history) for _ in list_results([exchange])]
    reread_cost = prices.cached * sum(
        saving * (request_counts[index + _KEPT_RESULT_COUNT] + _FUTURE_REQUEST_COUNT)
        for index, saving in savings.items()
    )
    rewritten_length = _measure_cached_length(results[long_indexes[0]], history) - sum(savings.values())
    return end if reread_cost >= (prices.cache_write - prices.cached) * rewritten_length else trimmed_count


def _find_oldest_kept_index(history: History, results: Sequence[Result], trimmed_count: int) -> int:
    """The model has not read the last exchange's results yet, so all of them are kept."""
    end = len(results) - max(_KEPT_RESULT_COUNT, len(list_results(history[-1:])))
    first_indexes = {result.call_id: index for index, result in reversed(list(enumerate(results)))}
    # The state names the end by its call id, so that id must not occur earlier.
    while end > trimmed_count and not ((call_id := results[end - 1].call_id) and first_indexes[call_id] == end - 1):
        end -= 1
    return end


def _measure_cached_length(first: Result, history: History) -> int:
    """Return the number of characters that the provider has cached, from `first` on."""
    length = 0
    for exchange in reversed(history[:-1]):
        for entry in reversed((exchange.turn, *exchange.following)):
            length += _measure_length(entry)
            if entry is first:
                return length
    return length


def _measure_length(entry: Entry) -> int:
    if not isinstance(entry, Turn):
        return sum(len(part) if isinstance(part, str) else _IMAGE_LENGTH for part in entry.parts)
    arguments = (call.written for call in entry.calls)
    return len(entry.text) + sum(len(each if isinstance(each, str) else exact_json.dumps(each)) for each in arguments)


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
