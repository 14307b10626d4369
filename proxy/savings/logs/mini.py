"""Parses mini-swe-agent's `.traj.json`.

A command in a code fence is converted to a `bash` tool call, because plans need tool calls.
"""

import re
from typing import Any

import msgspec

from guards.exact_json import Json
from proxy.dialects.request import get_object, get_string
from proxy.dialects.usage import read_chat_usage, read_responses_usage
from proxy.savings.logs.chat import Message
from proxy.savings.recording import (
    RecordedTurn,
    Recording,
    build_action,
    extract_text,
    parse_token_count,
)

_ROLES = ("system", "user", "assistant", "tool", "exit", "")
_FENCE = re.compile(r"(?:```(?:bash|mswea_bash_command)[ \t]*\n|<mswea_bash_command>)")
_FENCE_END = re.compile(r"\n```|</mswea_bash_command>")
_RETURN_CODE = re.compile(r'(?:<returncode>|\{\s*"returncode": )(-?\d{1,9})')


class _Trajectory(msgspec.Struct):
    messages: list[Json]
    info: Json = {}


class _Item(msgspec.Struct):
    type: str
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    content: Any = None


class _Response(msgspec.Struct):
    output: list[_Item]
    usage: Json | None = None


class MiniLogParser:
    def __init__(self) -> None:
        self.recordings: list[Recording] = []

    def add_value(self, value: Any) -> None:
        trajectory = msgspec.convert(value, _Trajectory)
        model = get_object(get_object(trajectory.info, "config"), "model")
        recording = Recording("mini-swe-agent")
        for message in trajectory.messages:
            _add_message(message, recording, get_string(model, "model_name"))
        self.recordings.append(recording)


def _add_message(message: Json, recording: Recording, model: str) -> None:
    role, content = get_string(message, "role"), message.get("content")
    pending = [action for turn in recording.turns[-1:] for action in turn.actions if action.output is None]
    if role not in _ROLES:
        raise msgspec.ValidationError(f"a message has the unknown role {role!r}")
    if message.get("object") == "response":
        recording.add_turn(_parse_response_turn(msgspec.convert(message, _Response), model))
    elif role == "assistant":
        recording.add_turn(_parse_message_turn(message, f"call_{len(recording.turns)}", model))
    elif pending and role != "exit":
        output = extract_text(message.get("output", content))
        call_id = get_string(message, "tool_call_id") or get_string(message, "call_id") or pending[0].call.id
        code = _RETURN_CODE.match(output)
        recording.add_result(call_id, output, int(code[1]) if code else 1)
    elif role != "exit":
        recording.add_message(role or "user", content)


def _parse_message_turn(message: Json, fallback_id: str, model: str) -> RecordedTurn:
    usage = get_object(get_object(get_object(message, "extra"), "response"), "usage")
    counts = {key: parse_token_count(usage.get(key)) for key in ("prompt_tokens", "completion_tokens")}
    turn = msgspec.convert(message, Message).to_turn(read_chat_usage(usage | counts), model)
    before, *fenced = _FENCE.split(turn.text)
    if not turn.actions and len(fenced) == 1 and (end := _FENCE_END.search(fenced[0])):
        turn.text = (before + fenced[0][end.end() :]).strip()
        turn.actions = [build_action(fallback_id, "bash", {"command": fenced[0][: end.start()].strip()})]
    return turn


def _parse_response_turn(response: _Response, model: str) -> RecordedTurn:
    text = "".join(extract_text(item.content) for item in response.output if item.type == "message")
    calls = [item for item in response.output if item.type == "function_call"]
    actions = [build_action(call.call_id, call.name, call.arguments) for call in calls]
    return RecordedTurn(text, actions, read_responses_usage(response.usage or {}), model)
