"""Parses OpenCode's sessions, from `opencode export` or from its SQLite database."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from guards.exact_json import Json
from proxy.dialects.request import get_object
from proxy.savings.recording import (
    EpochMilliseconds,
    RecordedTurn,
    Recording,
    build_action,
    build_usage,
    parse_token_count,
)
from proxy.system.errors import UsageError

_SQLITE_HEADER = b"SQLite format 3\0"


class _ToolState(msgspec.Struct):
    input: Json = {}
    output: str | None = None
    error: str | None = None
    metadata: Json = {}


class _Part(msgspec.Struct, rename={"call_id": "callID"}):
    type: str
    text: str = ""
    tool: str = ""
    call_id: str = ""
    state: _ToolState | None = None


class _Time(msgspec.Struct):
    created: EpochMilliseconds | None = None


class _Info(msgspec.Struct, rename={"model": "modelID", "provider": "providerID"}):
    role: str
    id: str = ""
    model: str = ""
    provider: str = ""
    time: _Time = msgspec.field(default_factory=_Time)
    tokens: Json = {}
    summary: Any = None
    """True for the reply to a compaction request."""


class _Message(msgspec.Struct):
    info: _Info
    parts: list[_Part] = []


class _Session(msgspec.Struct):
    messages: list[_Message]


class OpenCodeLogParser:
    def __init__(self) -> None:
        self.recordings: list[Recording] = []

    def add_value(self, value: Any) -> None:
        messages = msgspec.convert(value, _Session).messages
        self.recordings.append(Recording("opencode"))
        for message in messages:
            text = "".join(part.text for part in message.parts if part.type == "text")
            if message.info.role != "assistant":
                self.recordings[-1].add_message("user", text)
                continue
            turn = _add_reply(message, text, self.recordings[-1])
            if message.info.summary is True:
                self.recordings.append(self.recordings[-1].start_after_compaction(turn.started_at))
                self.recordings[-1].add_message("user", text)


def _add_reply(message: _Message, text: str, recording: Recording) -> RecordedTurn:
    info, cache = message.info, get_object(message.info.tokens, "cache")
    output_tokens = sum(parse_token_count(info.tokens.get(key)) for key in ("output", "reasoning"))
    usage = build_usage(info.tokens.get("input"), cache.get("read"), cache.get("write"), output_tokens)
    started_at = info.time.created and info.time.created / 1000
    turn = recording.add_turn(RecordedTurn(text, [], usage, info.model, info.id, started_at))
    turn.uses_messages = info.provider == "anthropic"
    turn.is_signed = turn.uses_messages and any(part.type == "reasoning" for part in message.parts)
    for part in message.parts:
        if part.type == "tool" and (state := part.state):
            turn.actions.append(build_action(part.call_id, part.tool, state.input))
            if (output := state.error or state.output) is not None:
                recording.add_result(part.call_id, output, int(bool(state.error)))
    return turn


def is_database(path: Path) -> bool:
    with suppress(OSError):  # Reading the file as text reports the error.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def iter_database_sessions(path: Path, errors: list[str]) -> Iterator[tuple[str, Json]]:
    """Yield each session's location and its export, and append invalid rows to `errors`."""

    def iter_rows(table: str, column: str, key: str) -> Iterator[tuple[str, Json]]:
        query = f"SELECT id, data FROM {table} WHERE {column} = ? ORDER BY time_created, id"
        for row_id, data in database.execute(query, [key]).fetchall():
            try:
                yield row_id, {"id": row_id, **json.loads(data)}
            except ValueError, TypeError:
                errors.append(f"{path}, {table} {row_id}: not a JSON object")

    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            for (session_id,) in database.execute("SELECT DISTINCT session_id FROM message").fetchall():
                messages = [
                    {"info": info, "parts": [part for _, part in iter_rows("part", "message_id", message_id)]}
                    for message_id, info in iter_rows("message", "session_id", session_id)
                ]
                yield f"session {session_id}", {"info": {"id": session_id}, "messages": messages}
    except sqlite3.Error as error:
        raise UsageError(f"cannot read {path} as an OpenCode database: {error}") from None
