"""Extracting plans from one reply. A dialect passes in text and calls, and receives the output for the harness."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments, Call, Turn
from guards.history.tools import PLAN_ARGUMENT, Tool
from guards.plans import plan_argument, plan_tag
from guards.plans.plan_argument import ArgumentFilter
from guards.plans.prompt import PlanPrompt


@dataclass(frozen=True, slots=True)
class Draft:
    """An extracted plan, not yet validated."""

    channel: Literal["argument", "text"]
    written: str
    """The text to restore in the provider's view: the call's arguments as valid JSON, or the tag."""
    steps: Any
    tag_place: Json | None = None


def _is_storable(call: Call) -> bool:
    """A plan is stored with its call's arguments, so they must be valid JSON that can be read back."""
    arguments = call.arguments
    return call.freeform or (isinstance(arguments, dict) and exact_json.is_storable(arguments))


class PlanExtractor:
    """Constructed without arguments, it changes nothing and only records the turn."""

    def __init__(
        self,
        prompt: PlanPrompt | None = None,
        tools: Mapping[str, Tool] | None = None,
        untrusted_texts: Sequence[str] = (),
        map_call_id: Callable[[str], str] = str,
    ) -> None:
        """A tag that also occurs in `untrusted_texts` is a quotation, not a plan."""
        self.prompt = prompt
        self.tools = tools or {}
        self.map_call_id = map_call_id
        """Maps the provider's call id to the harness's."""
        self.drafts: dict[str, Draft] = {}
        self.signature: str | None = None
        """The last signature of the turn's thinking."""
        self._untrusted_texts = list(untrusted_texts)
        self._tag_filter = plan_tag.TagFilter() if prompt and prompt.asks_for_tag else None
        self._text: list[str] = []
        self._calls: list[Call] = []

    @property
    def turn(self) -> Turn:
        return Turn("".join(self._text), self._calls, self.signature)

    # The text channel

    @property
    def filters_text(self) -> bool:
        return self._tag_filter is not None

    @property
    def has_buffered_tag(self) -> bool:
        return self._tag_filter is not None and self._tag_filter.tag is not None

    def feed_text(self, text: str) -> str:
        """Return the text that the harness may receive now."""
        visible = self._tag_filter.feed(text) if self._tag_filter else text
        self._text.append(visible)
        return visible

    def flush_text(self) -> str:
        """Return the buffered text, which is not a plan."""
        flushed = self._tag_filter.flush() if self._tag_filter else ""
        self._text.append(flushed)
        return flushed

    def add_server_tool_result(self, result: Json) -> None:
        """Record the result of a tool that the provider ran. The model may copy a tag from it in the same reply."""
        if self._tag_filter and plan_tag.NAME in (text := exact_json.dumps_text(result)):
            self._untrusted_texts.append(text)

    def extract_tag(self, position: Json | None = None) -> str | None:
        """At the end of the turn, return the buffered tag if it is a plan. `position` becomes `Draft.tag_place`."""
        tag = self._tag_filter.tag if self._tag_filter else None
        if tag is None or len(self._calls) != 1 or self.drafts or plan_tag.is_quoted_from(tag, self._untrusted_texts):
            return None
        if _is_storable(self._calls[0]):
            self.drafts[self._calls[0].id] = Draft("text", tag, plan_tag.get_content(tag), position)
        return tag

    # The argument channel

    def create_argument_filter(self, tool_name: str, *, freeform: bool = False) -> ArgumentFilter:
        is_plan = None if freeform or not self._can_have_plan(tool_name) else partial(self._is_plan, tool_name)
        return ArgumentFilter(self._get_argument_names(tool_name), is_plan)

    def extract_call(self, call: Call) -> Arguments:
        """Record a complete call and its plan, and return its arguments without the plan. Its id is already mapped."""
        arguments, draft = (call.written, None) if call.freeform else self._split_plan(call.tool, call.written)
        self._calls.append(call := replace(call, written=arguments))
        if draft and _is_storable(call):
            self.drafts[call.id] = draft
        return arguments

    def finish_call(self, call: Call, argument_filter: ArgumentFilter) -> tuple[str, str]:
        """Like `extract_call`, for a streamed call. Return its last fragment and all its fragments, concatenated."""
        return argument_filter.finish(exact_json.to_text(self.extract_call(call)))

    def discard_plan(self, tool_name: str, arguments: Arguments) -> Arguments:
        """Return `arguments` without the plan, for a call that is not part of the turn."""
        return self._split_plan(tool_name, arguments)[0]

    def _split_plan(self, tool_name: str, arguments: Arguments) -> tuple[Arguments, Draft | None]:
        if not self._can_have_plan(tool_name):
            return arguments, None
        decoded = exact_json.loads_object(arguments, allow_nan=True) if isinstance(arguments, str) else arguments
        if decoded is None and isinstance(arguments, str):
            return self._split_invalid_json(tool_name, arguments)
        if not (isinstance(decoded, dict) and PLAN_ARGUMENT in decoded):
            return arguments, None
        if not self._is_plan(tool_name, steps := decoded[PLAN_ARGUMENT]):
            return arguments, None
        own_arguments: Arguments = (
            plan_argument.remove_plan(arguments)
            if isinstance(arguments, str)
            else {key: value for key, value in decoded.items() if key != PLAN_ARGUMENT}
        )
        text = exact_json.to_text(arguments)
        if exact_json.loads_object(text) is not None and exact_json.is_storable(decoded):
            return own_arguments, Draft("argument", text, steps)
        # The plan cannot be restored. `read_steps` rejects the whole argument text, which is not a list of steps.
        return own_arguments, Draft("argument", exact_json.to_text(own_arguments), text)

    def _split_invalid_json(self, tool_name: str, text: str) -> tuple[str, Draft | None]:
        parts = plan_argument.split_at_plan(text)
        if parts is None or not self._is_plan(tool_name, parts[1]):
            return text, None
        own_arguments = plan_argument.recover_arguments(*parts, self._get_argument_names(tool_name))
        # Providers reject invalid JSON in a history, so it is not restored. The rejection is reported to the model.
        return own_arguments, Draft("argument", own_arguments, text)

    def _get_argument_names(self, tool_name: str) -> list[str]:
        return list(self.tools[tool_name].properties) if tool_name in self.tools else []

    def _can_have_plan(self, tool_name: str) -> bool:
        return self.prompt is not None and PLAN_ARGUMENT not in self._get_argument_names(tool_name)

    def _is_plan(self, tool_name: str, value: Any) -> bool:
        """Models also plan on tools that were not offered `then`, but there the key may mean something else."""
        tool = self.tools.get(tool_name)
        is_offered = bool(tool and self.prompt and self.prompt.is_extended(tool))
        return is_offered or value in (None, []) or "tool" in exact_json.to_text(value)
