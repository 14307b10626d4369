"""From the harness's view of a conversation to the provider's: the transforms, in order."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from guards import exact_json
from guards.history.exchanges import History
from guards.view.breakpoints import add_breakpoints
from guards.view.fold import FoldSteps
from guards.view.pin import Pin
from guards.view.plan_prompt import add_plan_prompt
from guards.view.provider_ids import RestoreProviderIds
from guards.view.review_notice import AddReviewNotices
from guards.view.signed_lines import StripSignedLines
from guards.view.thinking import DropThinking
from guards.view.transform import HistoryTransform, RequestTransform, View, ViewContext, ViewEvent
from guards.view.trim import TrimResults

HISTORY_TRANSFORMS: tuple[HistoryTransform[Any], ...] = (
    StripSignedLines(),
    TrimResults(),
    FoldSteps(),
    AddReviewNotices(),
    DropThinking(),  # After every transform that can invalidate signed thinking.
    RestoreProviderIds(),  # Last, because the others identify calls by the harness's ids.
)
REQUEST_TRANSFORMS: tuple[RequestTransform, ...] = (add_plan_prompt, add_breakpoints)

_KEYS = frozenset(transform.key for transform in HISTORY_TRANSFORMS)


@dataclass(frozen=True, slots=True)
class Rewrite:
    view: View
    pin: Pin
    events: list[ViewEvent]
    invalidation: str | None
    stable_count: int
    """How many leading exchanges the prefix cache may hold."""


def rewrite_view(history: History, pin: Pin, context: ViewContext) -> Rewrite:
    states, events, stable_count = pin.transforms, [], len(history)
    if not _KEYS.issuperset(states):
        # A newer version wrote this pin, and its view cannot be reproduced here.
        states = {key: state for key, state in states.items() if key in _KEYS}
        context = replace(context, invalidation="unknown-transform")
    for transform in HISTORY_TRANSFORMS:
        state = _load_state(transform, pin)
        if change := transform.advance_state(history, state, context):
            state = change.state
            states = states | {transform.key: _dump_state(state)}
            events += [change.event] if change.event else []
            context = replace(context, invalidation=context.invalidation or change.invalidation)
        stable_count = min(stable_count, transform.count_stable_exchanges(history, state, context))
        history = transform.rewrite_history(history, state, context)
    view = View(history)
    for transform_request in REQUEST_TRANSFORMS:
        view = transform_request(view, context)
    pin = pin if states is pin.transforms else pin.with_transforms(states)
    return Rewrite(view, pin, events, context.invalidation, stable_count)


def find_missing_anchors(history: History, pin: Pin) -> frozenset[str]:
    """Return the keys of the transforms whose state refers to an entry that is not in `history`."""
    stateful = (transform for transform in HISTORY_TRANSFORMS if transform.key in pin.transforms)
    return frozenset(each.key for each in stateful if not each.has_anchor(history, _load_state(each, pin)))


def _load_state[S](transform: HistoryTransform[S], pin: Pin) -> S:
    stored = pin.transforms.get(transform.key)
    return transform.initial_state if stored is None else msgspec.convert(stored, type(transform.initial_state))


def _dump_state(state: object) -> Any:
    """Return the JSON value that a stored pin would give back, so that pins compare equal after a round trip."""
    return exact_json.loads(exact_json.dumps(msgspec.to_builtins(state)))
