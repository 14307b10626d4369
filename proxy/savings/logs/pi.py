"""Parses pi's session files: a tree of entries, or a list in the first version."""

from typing import Any

import msgspec

from guards.exact_json import Json
from proxy.savings.recording import (
    EpochMilliseconds,
    Head,
    RecordedTurn,
    Recording,
    build_action,
    build_usage,
    extract_text,
    parse_timestamp,
    parse_token_count,
)


class _Block(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    id: str = ""
    name: str = ""
    arguments: Json = {}
    thinking_signature: str | None = None


class _Tool(msgspec.Struct):
    name: str
    description: str = ""
    parameters: Json = {}


class _Message(msgspec.Struct, rename="camel"):
    role: str
    content: Any = None
    api: str = ""
    model: str = ""
    usage: Json = {}
    stop_reason: str = ""
    response_id: str | None = None
    timestamp: EpochMilliseconds | None = None
    tool_call_id: str = ""
    is_error: bool = False
    sections: dict[str, str | None] = {}
    tools_added: list[_Tool] = []
    output: str = ""
    """The output of a command that the user ran."""


class _Entry(msgspec.Struct, rename="camel"):
    type: str
    id: str | None = None
    parent_id: str | None = None
    timestamp: str | None = None
    message: _Message | None = None
    summary: str = ""
    content: Any = None


class PiLogParser:
    def __init__(self) -> None:
        self.recordings = [Recording("pi")]
        self._nodes: dict[str | None, tuple[Recording, Head]] = {}

    def add_value(self, value: Any) -> None:
        entry, recording = msgspec.convert(value, _Entry), self.recordings[-1]
        timestamp = parse_timestamp(entry.timestamp)
        if entry.parent_id in self._nodes:
            recording, head = self._nodes[entry.parent_id]
            recording.head = head
        if entry.type == "session":
            self.recordings.append(recording := Recording("pi"))
        elif entry.type == "compaction":
            self.recordings.append(recording := recording.start_after_compaction(timestamp))
        if entry.message:
            _add_message(entry.message, recording, timestamp)
        elif entry.type in ("compaction", "branch_summary", "custom_message"):
            recording.add_message("user", entry.summary or entry.content)
        if entry.id:
            self._nodes[entry.id] = recording, recording.head


def _add_message(message: _Message, recording: Recording, timestamp: float | None) -> None:
    if message.role == "system":
        recording.add_message(
            "system", "\n\n".join(filter(None, [extract_text(message.content), *message.sections.values()]))
        )
        for tool in message.tools_added:
            recording.add_tool(tool.name, tool.description, tool.parameters)
    elif message.role == "toolResult":
        recording.add_result(message.tool_call_id, message.content, int(message.is_error))
    elif message.role != "assistant":
        recording.add_message("user", message.content or message.output)
    else:
        _add_reply(message, recording, timestamp)


def _add_reply(message: _Message, recording: Recording, ended_at: float | None) -> None:
    usage = build_usage(*map(message.usage.get, ("input", "cacheRead", "cacheWrite", "output")))
    if long_writes := parse_token_count(message.usage.get("cacheWrite1h")):
        usage["cacheWriteLong"] = long_writes
    # pi omits a failed reply from its history, but the provider bills it.
    is_failed = message.stop_reason in ("error", "aborted")
    if is_failed and not usage["input"]:
        return
    blocks = [] if is_failed else msgspec.convert(message.content, list[_Block])
    turn = RecordedTurn(
        "".join(block.text for block in blocks),
        [build_action(block.id, block.name, block.arguments) for block in blocks if block.type == "toolCall"],
        usage,
        message.model,
        message.response_id or "",
        started_at=message.timestamp / 1000 if message.timestamp else ended_at,
        ended_at=ended_at,
        uses_messages=message.api.startswith("anthropic"),
        is_signed=message.api.startswith(("anthropic", "bedrock")) and any(b.thinking_signature for b in blocks),
    )
    recording.add_turn(turn)
