"""Finds the log files of harnesses, and parses the conversations in them."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from proxy.savings.logs.chat import ChatLogParser
from proxy.savings.logs.claude_code import ClaudeCodeLogParser
from proxy.savings.logs.codex import CodexLogParser
from proxy.savings.logs.mini import MiniLogParser
from proxy.savings.logs.opencode import OpenCodeLogParser, is_database, iter_database_sessions
from proxy.savings.logs.pi import PiLogParser
from proxy.savings.recording import Recording
from proxy.system.errors import UsageError
from proxy.system.paths import open_text

MAX_CHARACTERS = 512 * 1024 * 1024

_VALUE_START = re.compile(r"\S")
_LINE_WITH_OBJECT = re.compile(r"\n(?=\{)")
_SUFFIXES = (".jsonl", ".json", ".jsonl.gz", ".json.gz", ".db")
_FORMATS = "Chat messages as JSON Lines, or a log of Claude Code, Codex, OpenCode, pi or mini-swe-agent"


class LogParser(Protocol):
    recordings: list[Recording]

    def add_value(self, value: Any) -> None:
        """Process the file's next JSON value. Raises msgspec.ValidationError."""


@dataclass(slots=True)
class Log:
    recordings: list[Recording] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """One message for each skipped line, or one for the whole file."""


def list_default_locations() -> list[Path]:
    def get_directory(variable: str, default: str) -> Path:
        return Path(os.environ.get(variable) or Path.home() / default)

    return [
        get_directory("CLAUDE_CONFIG_DIR", ".claude") / "projects",
        get_directory("CODEX_HOME", ".codex") / "sessions",
        get_directory("CODEX_HOME", ".codex") / "archived_sessions",
        get_directory("XDG_DATA_HOME", ".local/share") / "opencode" / "opencode.db",
        get_directory("PI_CODING_AGENT_DIR", ".pi/agent") / "sessions",
    ]


def find_log_files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Map each file to whether `paths` names it, rather than its directory. A session precedes its subagents."""
    files: dict[Path, bool] = {}
    for path in paths:
        if not path.is_dir():
            files[path] = True
            continue
        # An unreadable directory is listed as a file, so that reading it reports the error.
        for directory, subdirectories, names in path.walk(on_error=lambda e: files.update({Path(e.filename): True})):
            subdirectories.sort()
            for name in sorted(names):
                if name.endswith(_SUFFIXES):
                    files.setdefault(directory / name, False)
    return files


def read_log(path: Path, harness: str | None = None, is_required: bool = True) -> Log:
    """`harness` is the profile for Chat-format files. Unless `is_required`, an unknown format is not an error."""
    log = Log()
    parser: LogParser | None = None
    unknown_location = None
    try:
        values = iter_database_sessions(path, log.errors) if is_database(path) else _iter_json_values(path, log.errors)
        for location, value in values:
            if (parser := parser or _create_parser(value, harness)) is None:
                unknown_location = unknown_location or location
                continue
            try:
                parser.add_value(value)
            except (msgspec.ValidationError, RecursionError) as error:
                log.errors.append(f"{path}, {location}: {error}")
    except UsageError as error:
        log.errors.append(str(error))
    if unknown_location and parser is None and is_required:
        log.errors = [f"{path}, {unknown_location}: expected {_FORMATS}"]
    log.recordings = [recording for recording in parser.recordings if recording.turns] if parser else []
    return log


def _create_parser(value: Any, harness: str | None) -> LogParser | None:
    match value:
        case {"trajectory_format": str()}:
            return MiniLogParser()
        case {"info": {"id": str()}, "messages": list()}:
            return OpenCodeLogParser()
        case {"messages": _}:
            return ChatLogParser(harness)
        case {"type": "session_meta" | "turn_context" | "response_item", "payload": dict()}:
            return CodexLogParser()
        case {"type": "session"} | {"type": "message", "message": dict()}:
            return PiLogParser()
        case {"type": str()} if value.keys() & {"sessionId", "leafUuid", "messageId", "uuid"}:
            return ClaudeCodeLogParser()
    return None


def _iter_json_values(path: Path, errors: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each JSON value with its location, and append invalid ones to `errors`. An array yields its items.

    orjson cannot be used: it has no incremental decoder, and rejects the lone surrogates of truncated tool output.
    """
    with open_text(path, errors="replace") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{path} is over {MAX_CHARACTERS // 2**20} MiB; split it")
    if text.startswith("\ufffd") or "\x1f\ufffd" in text[:2]:
        raise UsageError(f"{path} is not UTF-8 text; if it is compressed, it must be gzip and end in .gz")
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while match := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, match.start()), match.start()
        # Decoding a slice bounds the cost of an error, and skips the rest of a damaged multi-line value.
        boundary = _LINE_WITH_OBJECT.search(text, start)
        end = boundary.end() if boundary and text[start] != "[" else len(text)
        values = None
        with suppress(ValueError, RecursionError):
            value, length = decoder.raw_decode(text[start:end])
            values, end = value if isinstance(value, list) else [value], start + length
        if values is None:
            errors.append(f"{path}, line {line}: not JSON")
            end = boundary.end() if boundary else len(text)
        for item in values or ():
            yield f"line {line}", item
