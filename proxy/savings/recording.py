"""A recorded conversation, independent of its log format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

import msgspec

from guards import exact_json
from guards.cost.tokens import Usage
from guards.exact_json import Json
from guards.history.entries import Call, Message, Result, join_text
from guards.history.tools import Tool
from proxy.dialects.content import read_parts

TokenCount = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]
EpochMilliseconds = Annotated[float, msgspec.Meta(ge=0, lt=2**45)]

_ERROR_FLAG_HARNESSES = ("claude-code", "opencode", "pi")


@dataclass(slots=True)
class Action:
    """A tool call and its result."""

    call: Call
    output: str | None = None
    """None if the log has no result."""
    exit_code: int = 0
    """1 if the log reports a failure without an exit code."""
    is_error: bool | None = None
    """None unless the dialect sends the flag to the provider."""

    @property
    def result(self) -> Result:
        return Result(self.call.id, [self.output or ""], self.is_error)


@dataclass(slots=True)
class RecordedTurn:
    """One provider call. Times are in seconds since the epoch, or None if the log has none."""

    text: str
    actions: list[Action]
    usage: Usage = field(default_factory=lambda: build_usage())
    """`input` is 0 if the log does not report it."""
    model: str = ""
    reply_id: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    answered_at: float | None = None
    """The time of its last result, if all of its calls succeeded."""
    uses_messages: bool = False
    """Whether the call used Anthropic's Messages dialect."""
    is_signed: bool = False
    is_reviewed: bool = False
    is_plannable: bool = False
    is_duplicate: bool = False
    """Whether another log holds the same call, as the log of a forked session does."""
    parent_index: int = -1
    """The index of the previous turn in its history, or -1. After a rewind it is not the turn recorded before it."""
    preceding_messages: tuple[Message, ...] = ()
    """The messages between its parent's results and this turn."""

    @property
    def results(self) -> list[Result]:
        return [action.result for action in self.actions if action.output is not None]


class Head(NamedTuple):
    """The end of one branch of a history."""

    turn_index: int = -1
    messages: tuple[Message, ...] = ()


@dataclass(slots=True)
class Recording:
    harness: str | None
    """The name of the profile that parses its results, or None for an unrecognised harness."""
    session_id: str = ""
    tools: dict[str, Tool] = field(default_factory=dict)
    """The definitions in the log, by name."""
    turns: list[RecordedTurn] = field(default_factory=list)
    """Of all branches, in the order of their calls."""
    head: Head = field(default_factory=Head)
    """The branch that new entries extend."""
    has_marks: bool = False
    """Whether the log itself sets `is_plannable` on the turns."""
    compacted_at: float | None = None

    @property
    def actions(self) -> Iterator[Action]:
        return (action for turn in self.turns for action in turn.actions)

    @property
    def next_request_at(self) -> float | None:
        """The time of a request that followed the last turn, but that the recording does not hold."""
        return self.compacted_at or self.turns[-1].answered_at

    def add_turn(self, turn: RecordedTurn) -> RecordedTurn:
        turn.parent_index, turn.preceding_messages = self.head
        self.head = Head(len(self.turns))
        self.turns.append(turn)
        return turn

    def add_message(self, role: str, content: Any) -> None:
        if text := extract_text(content):
            self.head = Head(self.head.turn_index, (*self.head.messages, Message(role, [text])))

    def add_result(self, call_id: str, content: Any, exit_code: int) -> None:
        """Ids can repeat, so only the last turn is searched. An unmatched result becomes a user message."""
        for turn in self.turns[-1:]:
            for action in turn.actions:
                if action.output is None and action.call.id == call_id:
                    action.output, action.exit_code = extract_text(content), exit_code
                    action.is_error = (
                        bool(exit_code) if turn.uses_messages and self.harness in _ERROR_FLAG_HARNESSES else None
                    )
                    return
        self.add_message("user", content)

    def add_tool(self, name: str, description: str, parameters: Json) -> None:
        wire = {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        self.tools[name] = Tool(name, parameters, wire=wire)

    def start_after_compaction(self, compacted_at: float | None) -> Recording:
        """Return a new recording for the turns after a compaction, which invalidates the provider's cache anyway."""
        self.compacted_at = compacted_at
        opening = self.turns[0].preceding_messages if self.turns else self.head.messages
        system = tuple(message for message in opening if message.role == "system")
        return Recording(self.harness, self.session_id, dict(self.tools), head=Head(messages=system))

    def infer_tools(self) -> None:
        """Define each tool that the log does not, with the arguments of its calls as its parameters."""
        inferred: dict[str, Json] = {}
        for call in (action.call for action in self.actions):
            if call.freeform:
                self.tools.setdefault(call.tool, Tool(call.tool, None))
            elif call.tool and call.tool not in self.tools:
                names = arguments if isinstance(arguments := call.arguments, dict) else ()
                inferred.setdefault(call.tool, {}).update({name: {} for name in names})
        for name, properties in inferred.items():
            self.add_tool(name, "", {"type": "object", "properties": properties})


def build_action(call_id: str, tool: str, arguments: Json | str) -> Action:
    return Action(Call(call_id, tool, exact_json.to_text(arguments)))


def build_usage(uncached: Any = 0, cached: Any = 0, written: Any = 0, output: Any = 0) -> Usage:
    """Raises msgspec.ValidationError if a value is not a token count."""
    uncached, cached, written, output = map(parse_token_count, (uncached, cached, written, output))
    return Usage(input=uncached + cached + written, cached=cached, cacheWrite=written, output=output)


def extract_text(content: Any) -> str:
    """Return the text parts of `content`, without images."""
    return join_text(read_parts(content))


def is_anthropic_model(model: str) -> bool:
    """For logs that do not name their dialect. A gateway's prefix, such as `openrouter/`, implies Chat Completions."""
    return model.lower().startswith(("claude", "anthropic/"))


def parse_timestamp(text: str | None) -> float | None:
    if not text:
        return None
    timestamp = msgspec.convert(text, datetime)
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def parse_token_count(reported: Any) -> int:
    count: int = msgspec.convert(reported or 0, TokenCount, strict=False)
    return count
