"""The provider calls that `serve` would make for a recording, as differences from the recorded calls."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from guards import exact_json
from guards.cost.prices import BYTES_PER_TOKEN, Prices
from guards.cost.tokens import Usage
from guards.history import call_ids
from guards.history.entries import Entry, Turn
from guards.history.exchanges import Exchange
from guards.plans.prompt import PlanPrompt, build_plan_prompt
from guards.plans.revision import Revision
from guards.reasons import Mode
from guards.receipts.profile import Profile
from guards.view.pin import Pin
from guards.view.rewrite import rewrite_view
from guards.view.transform import ViewContext
from proxy.savings.hindsight import HindsightPlanner, PlanOutcome
from proxy.savings.recording import RecordedTurn, Recording
from proxy.state.settings import Settings

_PIN = Pin("estimate", None, Mode.PLANNING.value)
_MESSAGE_FRAMING_BYTES, _CALL_FRAMING_BYTES = 32, 64
# A window of n exchanges is transformed only at every (n // 16)th request, which keeps the total time linear.
_WINDOW_STRIDE_DIVISOR = 16


@dataclass(slots=True)
class ReplayedCall:
    turns: list[RecordedTurn]
    """The turn that the provider writes, and those that are then served as steps."""
    parent_index: int
    """The index of the previous call in its history, or -1."""
    reason: str = ""
    """Why no step replaced it."""
    added_tokens: float = 0
    """Its input minus the recorded input."""
    plan_tokens: float = 0
    unchanged_index: int | None = None
    """Set if it does not extend its parent: the index of the newest call whose input it still begins with."""
    rewritten_blocks: int = 0
    """The number of content blocks after that input."""


@dataclass(frozen=True, slots=True)
class _Window:
    """The exchanges that the transforms still need, as the prefix cache of `serve` would pass them."""

    start: int = 0
    """The depth of the first."""
    transformed_depth: int = 0
    pin: Pin = _PIN
    signature: str | None = None
    added_tokens: float = 0
    edits: Mapping[int, float] = field(default_factory=dict)
    """The tokens that the transforms added to each edited exchange, by depth."""


def normalize_recording(recording: Recording) -> None:
    """Define all tools, and make the call ids unique, as `serve` does. Recorded steps become the model's own calls."""
    recording.infer_tools()
    for index, action in enumerate(recording.actions):
        call_id = action.call.id
        if call_ids.can_repeat(call_id) or call_ids.is_step_id(call_id) or call_ids.has_suffix(call_id):
            action.call = replace(action.call, id=f"call_{hashlib.sha256(b'%d' % index).hexdigest()[:24]}")


def estimate_usage(recording: Recording) -> None:
    """Set each turn's usage from its bytes, under an ideal cache."""
    tool_tokens = len(exact_json.dumps([tool.wire for tool in recording.tools.values()])) / BYTES_PER_TOKEN
    for turn in recording.turns:
        parent = recording.turns[turn.parent_index] if turn.parent_index >= 0 else None
        cached = parent.usage["input"] if parent else 0
        written = count_tokens(turn.preceding_messages) + (_count_turn_tokens(parent) if parent else tool_tokens)
        output = max(turn.usage["output"], round(count_call_tokens(turn) + len(turn.text) / BYTES_PER_TOKEN))
        turn.usage = Usage(input=cached + round(written), cached=cached, cacheWrite=round(written), output=output)


def list_direct_calls(recording: Recording) -> list[ReplayedCall]:
    return [ReplayedCall([turn], turn.parent_index) for turn in recording.turns]


class Replay:
    def __init__(self, recording: Recording, profile: Profile | None, settings: Settings, prices: Prices) -> None:
        self._turns, self._tools = recording.turns, recording.tools
        self._context = ViewContext(profile, recording.tools, prices=prices) if profile else None
        self.mode = _choose_mode(recording, profile)
        self._prompt: PlanPrompt | None = None
        if profile and self.mode is Mode.PLANNING:
            names = profile.planning_tools
            tools = [tool for tool in recording.tools.values() if names is None or tool.name in names]
            channel = "text" if "gemini" in recording.turns[0].model.lower() else settings.channel
            configured = Revision(channel=channel, max_steps=settings.max_steps)
            self._prompt = build_plan_prompt(Revision(), configured, tools, profile)

    def list_calls(self, uses_plans: bool) -> list[ReplayedCall]:
        prompt_tokens = self._prompt.count_added_bytes(self._tools.values()) / BYTES_PER_TOKEN if self._prompt else 0
        calls: list[ReplayedCall] = []
        call_indexes: list[int] = []  # For each turn, the index of the call that wrote or planned it.
        fold_tokens: list[float] = []
        outcome = PlanOutcome(None)
        while (index := len(call_indexes)) < len(self._turns):
            turn = self._turns[index]
            reason = self._explain_call(turn, outcome) if uses_plans or not self._prompt else "no-plans"
            outcome = self._run_plan(index) if uses_plans else outcome
            parent_index = call_indexes[turn.parent_index] if turn.parent_index >= 0 else -1
            added = calls[parent_index].added_tokens + fold_tokens[parent_index] if parent_index >= 0 else prompt_tokens
            call = ReplayedCall(self._turns[index : index + 1 + outcome.served_turn_count], parent_index, reason, added)
            fold_tokens.append(self._fold_plan(call, outcome))
            call_indexes += [len(calls)] * len(call.turns)
            calls.append(call)
        return calls

    def trim_calls(self, calls: Sequence[ReplayedCall]) -> list[ReplayedCall]:
        """Return copies of `calls` with the effect of the transforms under `--trim`."""
        if self._context is None:
            return list(calls)
        context = replace(self._context, prompt=self._prompt, allows_trimming=self.mode is Mode.PLANNING)
        trimmed = [replace(call) for call in calls]
        windows: dict[int, _Window] = {-1: _Window()}
        branch: list[int] = []
        exchanges: list[Exchange] = []
        for index, call in enumerate(trimmed):
            if call.parent_index != index - 1:
                branch = list(_iter_ancestors(calls, call.parent_index))[::-1]
                exchanges = [_build_exchange(calls[calls[each].parent_index], calls[each]) for each in branch[1:]]
            branch.append(index)
            window = windows[call.parent_index]
            if call.parent_index >= 0:
                exchanges.append(_build_exchange(calls[call.parent_index], call))
                opening = Exchange(Turn("", []), calls[branch[0]].turns[0].preceding_messages)
                window, changed_depth = _advance_window(window, opening, exchanges, context)
                if changed_depth is not None:
                    call.unchanged_index = branch[changed_depth]
                    call.rewritten_blocks = sum(len(e.turn.calls) + len(e.following) for e in exchanges[changed_depth:])
            windows[index] = window
            call.added_tokens += window.added_tokens
        return trimmed

    def _run_plan(self, index: int) -> PlanOutcome:
        if not (self._context and self._prompt and self._turns[index].actions):
            return PlanOutcome(None)
        candidates = enumerate(self._turns[index + 1 : index + 2 + self._prompt.max_steps], index)
        pairs = takewhile(lambda p: p[1].parent_index == p[0] and p[1].is_plannable and p[1].actions, candidates)
        planner = HindsightPlanner(self._context.profile, self._tools, self._prompt)
        later_turns = [turn for _, turn in pairs]
        return planner.run_plan(self._turns[index], later_turns) if later_turns else PlanOutcome(None)

    def _fold_plan(self, call: ReplayedCall, outcome: PlanOutcome) -> float:
        """Set `call.plan_tokens`, and return the tokens that the plan adds to later requests."""
        if not (self._context and outcome.plans and outcome.exchange):
            return 0
        [plan], root = outcome.plans.values(), call.turns[0].actions[-1].call
        own_bytes = _count_bytes(str(root.written)) if plan.channel == "argument" else 0
        call.plan_tokens = (_count_bytes(plan.written) - own_bytes) / BYTES_PER_TOKEN
        history = [Exchange(Turn("", []), []), outcome.exchange]
        folded = rewrite_view(history, _PIN, replace(self._context, plans=outcome.plans)).view.history[-1]
        messages = [message for turn in call.turns[1:] for message in turn.preceding_messages]
        return _count_exchange_tokens(folded) - sum(map(_count_turn_tokens, call.turns)) - count_tokens(messages)

    def _explain_call(self, turn: RecordedTurn, previous: PlanOutcome) -> str:
        if self.mode is not Mode.PLANNING:
            return self.mode.value
        if turn.parent_index < 0 or not self._turns[turn.parent_index].actions:
            return "new-task"
        if not turn.actions:
            return "answer"
        return previous.stop_reason if turn.is_plannable and previous.stop_reason else "not-foreseeable"


def _choose_mode(recording: Recording, profile: Profile | None) -> Mode:
    if profile is None:
        return Mode.UNRECOGNISED
    if not any(profile.planning_tools is None or name in profile.planning_tools for name in recording.tools):
        return Mode.CODE_MODE if profile.is_code_mode(recording.tools) else Mode.NO_TOOLS
    return Mode.REVIEWED if recording.turns[0].is_reviewed else Mode.PLANNING


def _advance_window(
    window: _Window, opening: Exchange, exchanges: list[Exchange], context: ViewContext
) -> tuple[_Window, int | None]:
    """Return the window after the newest exchange, and the depth of the first earlier exchange that changed."""
    signature, depth = exchanges[-1].turn.signature or window.signature, len(exchanges)
    if depth - window.transformed_depth < (depth - window.start) // _WINDOW_STRIDE_DIVISOR:
        return replace(window, signature=signature), None
    history = [opening, *exchanges[window.start :]]
    rewrite = rewrite_view(history, window.pin, replace(context, newest_signature=signature))
    edits, added_tokens, changed_depth = dict(window.edits), window.added_tokens, None
    # While the pin is unchanged, the view only grows.
    for index in range(window.transformed_depth if rewrite.pin is window.pin else window.start, depth):
        source, edited = exchanges[index], rewrite.view.history[index - window.start + 1]
        added = 0 if edited is source else _count_exchange_tokens(edited) - _count_exchange_tokens(source)
        if change := added - edits.get(index, 0):
            edits[index], added_tokens = added, added_tokens + change
            changed_depth = index if changed_depth is None and index < depth - 1 else changed_depth
    start = window.start + max(0, rewrite.stable_count - 1)
    edits = {index: added for index, added in edits.items() if index >= start}
    return _Window(start, depth, rewrite.pin, signature, added_tokens, edits), changed_depth


def _iter_ancestors(calls: Sequence[ReplayedCall], index: int) -> Iterator[int]:
    while index >= 0:
        yield index
        index = calls[index].parent_index


def _build_exchange(call: ReplayedCall, child: ReplayedCall) -> Exchange:
    """Steps are listed as calls of the turn, because folding is accounted for separately."""
    first, calls = call.turns[0], [action.call for turn in call.turns for action in turn.actions]
    signature = f"{id(first):x}" if first.is_signed else None
    results = [result for turn in call.turns for result in turn.results]
    return Exchange(Turn(first.text, calls, signature), [*results, *child.turns[0].preceding_messages])


def count_call_tokens(turn: RecordedTurn) -> float:
    return sum(_count_bytes(f"{action.call.tool}{action.call.written}") for action in turn.actions) / BYTES_PER_TOKEN


def count_tokens(entries: Iterable[Entry]) -> float:
    """Estimate the tokens of `entries` from their size as Chat messages."""
    size = 0
    for entry in entries:
        size += _MESSAGE_FRAMING_BYTES + len(exact_json.dumps(entry.text))
        if isinstance(entry, Turn):
            size += sum(_CALL_FRAMING_BYTES + len(exact_json.dumps([c.id, c.tool, c.written])) for c in entry.calls)
            size += _count_bytes(entry.tag.text) if entry.tag else 0
    return size / BYTES_PER_TOKEN


def _count_exchange_tokens(exchange: Exchange) -> float:
    return count_tokens([exchange.turn, *exchange.following])


def _count_turn_tokens(turn: RecordedTurn) -> float:
    return count_tokens([Turn(turn.text, [action.call for action in turn.actions]), *turn.results])


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
