"""The interface of the transforms that make the provider's view. They are pure, and never modify their input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from guards.cost.prices import Prices
from guards.exact_json import Json
from guards.history.entries import ProviderQuirk
from guards.history.exchanges import History
from guards.history.tools import Tool
from guards.plans.plan import Plan
from guards.plans.prompt import PlanPrompt
from guards.receipts.profile import Profile


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """Where the harness put its cache markers."""

    lookback: int | None
    """The number of blocks from the previous request's end to the first marker after it, or None if there is none."""
    count_markers: Callable[[], int]
    """Scans the full body, including the prefix that the cache may have removed."""
    hides_results: bool
    """That prefix holds a tool result."""


@dataclass(frozen=True, slots=True)
class ViewContext:
    """What a transform knows of a request, besides its history."""

    profile: Profile
    tools: Mapping[str, Tool] = field(default_factory=dict)
    prompt: PlanPrompt | None = None
    plans: Mapping[str, Plan] = field(default_factory=dict)
    """By call id."""
    missing_plans: frozenset[str] = frozenset()
    """The ids of calls whose plans were pruned or erased."""
    expects_turn: bool = True
    """False for token counts and other requests whose reply is not stored with a pin."""
    is_reviewed: bool = False
    allows_trimming: bool = False
    has_signed_lines: bool = False
    newest_signature: str | None = None
    """Of the full history, including the prefix that the cache may have removed."""
    prices: Prices = field(default_factory=Prices)
    detect_quirks: Callable[[], set[ProviderQuirk]] = set
    required_quirks: frozenset[ProviderQuirk] = frozenset()
    """Those that the provider's error for an earlier attempt named."""
    invalidation: str | None = None
    """Why this view does not extend the last one: the `reason` of a `view/rebuilt` record."""
    cache_layout: CacheLayout | None = None
    """None if no breakpoint may be added."""


@dataclass(frozen=True, slots=True)
class ViewEvent:
    """A record that is written with the pin."""

    name: str
    payload: Json


@dataclass(frozen=True, slots=True)
class StateChange[S]:
    state: S
    invalidation: str | None = None
    """Set if the change alters text that signed thinking is bound to. Later transforms see it in their context."""
    event: ViewEvent | None = None


class HistoryTransform[S](ABC):
    """Rewrites exchanges, one for one. While its state is unchanged, the view of a growing history must only grow.

    Providers cache and sign the output, so for a given key, state and history it must never change in a later version.
    """

    key: str
    """`name/version`. The pin stores the state under it."""
    initial_state: S
    """A frozen `msgspec.Struct`, or None for a transform without state."""

    def advance_state(self, history: History, state: S, context: ViewContext) -> StateChange[S] | None:
        return None

    @abstractmethod
    def rewrite_history(self, history: History, state: S, context: ViewContext) -> History:
        """Unchanged exchanges must be returned as the same objects, so that they are not encoded again."""

    def count_stable_exchanges(self, history: History, state: S, context: ViewContext) -> int:
        """Return how many leading exchanges the prefix cache may hide from this transform in later requests."""
        return len(history)

    def has_anchor(self, history: History, state: S) -> bool:
        """Whether `history` holds the entry that `state` refers to. A cached prefix is valid only while it exists."""
        return True


@dataclass(frozen=True, slots=True)
class Breakpoints:
    """Cache markers that the dialect is to add where they are needed."""

    reason: Literal["missing", "out-of-reach"]
    max_count: int


@dataclass(frozen=True, slots=True)
class View:
    """What a dialect encodes for the provider."""

    history: History
    instruction: str | None = None
    """Appended to the system prompt."""
    added_arguments: Mapping[str, Json] = field(default_factory=dict)
    """The schemas of the properties to add to each tool, by tool name."""
    breakpoints: Breakpoints | None = None


RequestTransform = Callable[[View, ViewContext], View]
"""Changes the parts of a request that the prefix cache does not hold."""
