"""Parses Codex's rollout files. A reply is a run of items, and a `token_count` event follows it or its results."""

import re
from typing import Any

import msgspec

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Call
from proxy.dialects.request import get_object, get_string
from proxy.savings.recording import (
    Action,
    Head,
    RecordedTurn,
    Recording,
    build_usage,
    extract_text,
    parse_timestamp,
    parse_token_count,
)

_EXIT_CODE = re.compile(r"(?:Chunk ID: .*\nWall time: .*\nProcess exited with code|Exit code:) (-?\d{1,9})\n")
_CALL_TYPES = ("function_call", "custom_tool_call")
_REPLY_TYPES = (*_CALL_TYPES, "reasoning", "web_search_call", "tool_search_call")


class _Row(msgspec.Struct):
    type: str
    timestamp: str | None = None
    payload: Json = {}


class CodexLogParser:
    def __init__(self) -> None:
        self.recordings = [Recording("codex")]
        self._model = ""
        self._open_turn: RecordedTurn | None = None
        """The reply whose usage has not been reported yet."""
        self._input_at: float | None = None
        self._total_usage: Json = {}
        self._prompt_heads: list[Head] = []

    def add_value(self, value: Any) -> None:
        row, recording = msgspec.convert(value, _Row), self.recordings[-1]
        timestamp, payload = parse_timestamp(row.timestamp), row.payload
        match row.type, payload:
            case "session_meta", _:
                recording.add_message("system", get_object(payload, "base_instructions").get("text"))
            case "turn_context", {"model": str(model)}:
                self._model = model
            case "compacted", _:
                self.recordings.append(recording.start_after_compaction(timestamp))
                self._open_turn, self._prompt_heads = None, []
            case "response_item", _:
                self._add_item(payload, timestamp)
            case "event_msg", {"type": "token_count", "info": dict(info)}:
                self._add_usage(info, timestamp)
            case "event_msg", {"type": "task_started"}:
                self._prompt_heads.append(recording.head)
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(count)} if count > 0:
                recording.head = next(iter(self._prompt_heads[-count:]), recording.head)
                del self._prompt_heads[-count:]

    def _add_item(self, item: Json, timestamp: float | None) -> None:
        kind, role, call_id = (get_string(item, key) for key in ("type", "role", "call_id"))
        if kind in _REPLY_TYPES or role == "assistant":
            turn = self._get_open_turn(timestamp)
            turn.ended_at, turn.reply_id = timestamp, turn.reply_id or get_string(item, "id")
            turn.text += extract_text(item.get("content")) if role else ""
            if kind in _CALL_TYPES:
                written = exact_json.to_text(item.get("arguments") or item.get("input") or "")
                turn.actions.append(Action(Call(call_id, get_string(item, "name"), written, kind != "function_call")))
            return
        self._input_at = timestamp
        if kind.removesuffix("_output") in _CALL_TYPES:
            code = _EXIT_CODE.match(output := extract_text(item.get("output")))
            self.recordings[-1].add_result(call_id, output, int(code[1]) if code else 0)
        elif kind in ("message", "agent_message"):
            self.recordings[-1].add_message(role or "user", item.get("content"))
            self._open_turn = None if role == "user" else self._open_turn

    def _get_open_turn(self, timestamp: float | None) -> RecordedTurn:
        if self._open_turn is None:
            turn = RecordedTurn("", [], model=self._model, started_at=self._input_at or timestamp, ended_at=timestamp)
            self._open_turn = self.recordings[-1].add_turn(turn)
        return self._open_turn

    def _add_usage(self, info: Json, timestamp: float | None) -> None:
        """Codex repeats the last event whenever its rate limits change."""
        total, last = get_object(info, "total_token_usage"), get_object(info, "last_token_usage")
        keys = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")
        input_tokens, cached, written, output = (parse_token_count(last.get(key)) for key in keys)
        if not input_tokens or (total and total == self._total_usage):
            return
        self._get_open_turn(timestamp).usage = build_usage(
            max(0, input_tokens - cached - written), cached, written, output
        )
        self._total_usage, self._open_turn = total, None
