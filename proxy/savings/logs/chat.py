"""Parses Chat Completions messages, one conversation per line."""

from typing import Any, Literal

import msgspec

from guards import exact_json
from guards.cost.tokens import Usage
from guards.exact_json import Json
from proxy.savings.recording import (
    Action,
    RecordedTurn,
    Recording,
    build_action,
    build_usage,
    extract_text,
    is_anthropic_model,
    parse_token_count,
)


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json = ""


class _ToolCall(msgspec.Struct):
    id: str
    function: _Function


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    thinking_blocks: list[Json] | None = None

    def __post_init__(self) -> None:
        # Ignoring the block would report a conversation without tool calls, and so no savings.
        parts = self.content if isinstance(self.content, list) and not self.tool_calls else ()
        if any(isinstance(part, dict) and part.get("type") == "tool_use" for part in parts):
            raise ValueError("a tool_use block belongs to Anthropic's Messages; the Chat format needs tool_calls")

    def to_turn(self, usage: Usage, model: str) -> RecordedTurn:
        actions = [build_action(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        is_signed = any(block.get("signature") for block in self.thinking_blocks or ())
        return RecordedTurn(
            extract_text(self.content),
            actions,
            usage,
            model,
            uses_messages=is_anthropic_model(model),
            is_signed=is_signed,
        )


class _Definition(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(msgspec.Struct):
    function: _Definition


class _Usage(msgspec.Struct, rename="camel"):
    output: Any
    input: Any = None
    cached: Any = None
    cache_write: Any = None

    def to_usage(self) -> Usage:
        cached, written = parse_token_count(self.cached), parse_token_count(self.cache_write)
        return build_usage(max(0, parse_token_count(self.input) - cached - written), cached, written, self.output)


class _Line(msgspec.Struct):
    messages: list[Message]
    model: str | None = None
    tools: list[_Tool] | None = None
    usage: list[_Usage | None] | None = None
    error_ids: set[str] | None = None
    plannable: set[int] | None = None

    def __post_init__(self) -> None:
        reply_count = sum(message.role == "assistant" for message in self.messages)
        if len(self.usage or ()) > reply_count:
            raise ValueError(f"usage has more entries than there are assistant messages ({reply_count})")
        if out_of_range := [index for index in self.plannable or () if not 0 <= index < reply_count]:
            raise ValueError(
                f"plannable has {min(out_of_range)}, but counts only the assistant messages ({reply_count}), from 0"
            )


class ChatLogParser:
    def __init__(self, harness: str | None) -> None:
        self.recordings: list[Recording] = []
        self._harness = harness

    def add_value(self, value: Any) -> None:
        line = msgspec.convert(value, _Line)
        recording = Recording(None, has_marks=line.plannable is not None)
        for tool in line.tools or ():
            recording.add_tool(tool.function.name, tool.function.description or "", tool.function.parameters or {})
        _add_messages(line, recording)
        for index, turn in enumerate(recording.turns):
            turn.is_plannable = index in (line.plannable or ())
        recording.harness = self._harness or ("json" if any(map(_has_command, recording.actions)) else None)
        if recording.harness == "json":
            for action in recording.actions:
                _convert_result_to_json(action)
        self.recordings.append(recording)


def _add_messages(line: _Line, recording: Recording) -> None:
    usages = iter(line.usage or ())
    for message in line.messages:
        if message.role == "assistant":
            usage = next(usages, None)
            recording.add_turn(message.to_turn(usage.to_usage() if usage else build_usage(), line.model or ""))
        elif message.role == "tool":
            call_id = message.tool_call_id or ""
            recording.add_result(call_id, message.content, int(call_id in (line.error_ids or ())))
        else:
            recording.add_message(message.role, message.content)


def _has_command(action: Action) -> bool:
    arguments = action.call.arguments
    return isinstance(arguments, dict) and "command" in arguments


def _convert_result_to_json(action: Action) -> None:
    match exact_json.loads_object(action.output or ""):
        case {"return_code": int(code), "stdout": str()}:
            action.exit_code = code
        case _ if action.output is not None:
            action.output = exact_json.dumps_text(
                {"return_code": action.exit_code, "stdout": action.output, "stderr": ""}
            )
