"""Parses Claude Code's session files: a tree of rows, in which each content block of a reply is a separate row."""

from dataclasses import dataclass
from typing import Any

import msgspec

from guards.exact_json import Json
from proxy.dialects.usage import read_messages_usage
from proxy.savings.recording import (
    Head,
    RecordedTurn,
    Recording,
    build_action,
    extract_text,
    parse_timestamp,
)


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None


class _Message(msgspec.Struct):
    content: str | list[_Block]
    id: str = ""
    model: str = ""
    usage: Json = {}

    @property
    def blocks(self) -> list[_Block]:
        return [_Block("text", self.content)] if isinstance(self.content, str) else self.content


class _Tool(msgspec.Struct):
    name: str = ""
    description: str = ""
    input_schema: Json | None = None


class _RequestShape(msgspec.Struct):
    system: Any = None
    tools: list[_Tool] = []


class _Row(msgspec.Struct, rename="camel"):
    type: str
    subtype: str | None = None
    uuid: str | None = None
    parent_uuid: str | msgspec.UnsetType | None = msgspec.UNSET
    session_id: str = ""
    timestamp: str | None = None
    permission_mode: str | None = None
    is_sidechain: bool = False
    agent_id: str | None = None
    message: Any = None
    shape: _RequestShape | None = None
    rendered: list[Json] | None = None


@dataclass(frozen=True, slots=True)
class _Node:
    """The history up to one row."""

    recording: Recording
    head: Head
    input_at: float | None = None
    """The time of the newest user row after the last reply, which is when the next request starts."""


class ClaudeCodeLogParser:
    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self._nodes: dict[str, _Node] = {}
        self._newest_nodes: dict[str | None, _Node] = {}
        """By subagent id, or None for the main agent."""
        self._is_reviewed = False

    def add_value(self, value: Any) -> None:
        row = msgspec.convert(value, _Row)
        if row.uuid in self._nodes:
            return
        if row.permission_mode:
            self._is_reviewed = row.permission_mode == "auto"
        agent_id = (row.agent_id or "subagent") if row.is_sidechain else None
        timestamp, parent = parse_timestamp(row.timestamp), self._find_parent(row, agent_id)
        recording, input_at = parent.recording, parent.input_at
        recording.head = parent.head
        if row.subtype == "compact_boundary":
            self.recordings.append(recording := recording.start_after_compaction(timestamp))
        elif row.type == "assistant":
            self._add_reply(msgspec.convert(row.message, _Message), parent, timestamp)
            input_at = None
        elif row.type == "user":
            _add_user_message(msgspec.convert(row.message, _Message), recording, timestamp)
            input_at = timestamp
        elif row.shape and row.shape.tools and not recording.tools:
            _add_request_shape(row.shape, recording)
        for reminder in row.rendered or ():
            recording.add_message("user", reminder.get("content"))
        self._newest_nodes[agent_id] = node = _Node(recording, recording.head, input_at)
        if row.uuid:
            self._nodes[row.uuid] = node

    def _find_parent(self, row: _Row, agent_id: str | None) -> _Node:
        """A row whose parent is missing, as after a damaged line, continues its agent's newest row."""
        if isinstance(row.parent_uuid, str) and row.parent_uuid in self._nodes:
            return self._nodes[row.parent_uuid]
        newest = self._newest_nodes.get(agent_id)
        if newest and not (row.parent_uuid is None and row.type == "user" and newest.recording.turns):
            newest.recording.session_id = newest.recording.session_id or row.session_id
            return newest
        self.recordings.append(Recording("claude-code", row.session_id))
        return _Node(self.recordings[-1], Head())

    def _add_reply(self, message: _Message, parent: _Node, timestamp: float | None) -> None:
        recording = parent.recording
        # Claude Code logs errors and interruptions as assistant messages.
        if message.model == "<synthetic>":
            return
        if not (message.id and recording.turns and recording.turns[-1].reply_id == message.id):
            turn = recording.add_turn(RecordedTurn("", [], model=message.model, reply_id=message.id))
            turn.started_at = parent.input_at or timestamp
            turn.uses_messages, turn.is_reviewed = True, self._is_reviewed
        elif recording.head.turn_index != len(recording.turns) - 1:
            recording.head = Head(len(recording.turns) - 1)
        turn, usage = recording.turns[-1], read_messages_usage(message.usage)
        turn.ended_at = timestamp
        # An earlier row may hold a mid-stream count.
        if usage["output"] >= turn.usage["output"]:
            turn.usage = usage
        for block in message.blocks:
            turn.text += block.text
            turn.is_signed |= block.type in ("thinking", "redacted_thinking")
            if block.type == "tool_use":
                turn.actions.append(build_action(block.id, block.name, block.input))


def _add_user_message(message: _Message, recording: Recording, timestamp: float | None) -> None:
    for block in message.blocks:
        if block.type == "tool_result":
            recording.add_result(block.tool_use_id, block.content, int(bool(block.is_error)))
        else:
            recording.add_message("user", block.text)
    for turn in recording.turns[-1:]:
        if turn.actions and all(action.is_error is False for action in turn.actions):
            turn.answered_at = turn.answered_at or timestamp


def _add_request_shape(shape: _RequestShape, recording: Recording) -> None:
    recording.add_message("system", extract_text(shape.system))
    for tool in shape.tools:
        if tool.input_schema is not None:
            recording.add_tool(tool.name, tool.description, tool.input_schema)
