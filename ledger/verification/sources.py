"""Extracting records from a store, an export, or a log in a container runtime's or log collector's format."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import IO, Any, NamedTuple

from guards import fast_json
from guards.exact_json import Json
from ledger.maintenance.export import CONTENT_VERSION
from ledger.queries.records import StoredRecord
from ledger.storage.store import Session
from ledger.storage.tables import get_index_columns

MAX_LINE_BYTES = 256 * 1024 * 1024

_RECORD_MARKERS = re.compile(r'\{"id":"led-|harness2-ledger|ledgerEntryId|foregone-content')
_CRI_LINE = re.compile(r"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([PF]) ")
_DOCKER_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(?:Z|[+-]\d\d:\d\d) ")
_DOCKER_PART_BYTES = 16 * 1024
_OBJECT_START = re.compile(r'\{\s*"')
_RECORD_START = '{"id":"led-'
_RECORD_END = re.compile(r'"signature":"[^"]{88}"[^{}]{0,99}\}')
_MAX_PARSE_FAILURES = 8
_ROWS_PER_PAGE = 2000


class Corruption(Enum):
    TRUNCATED = "the record is truncated"
    ALTERED = "this is not a record"
    INDEX_MISMATCH = "the record does not match its index columns"


class ScanResult(NamedTuple):
    location: str
    value: Json | Corruption
    """A record or exported content, or the reason why it cannot be parsed."""


class UnreadableLog(ValueError):
    pass


def _build_object(pairs: list[tuple[str, Any]]) -> Json:
    # Parsers disagree on which duplicate key takes effect, so a duplicate key must invalidate the hash.
    members = dict(pairs)
    return members if len(members) == len(pairs) else members | {"(repeated key)": True}


_decoder = json.JSONDecoder(object_pairs_hook=_build_object)


def is_content(value: Json) -> bool:
    return value.get("version") == CONTENT_VERSION and "ledgerEntryId" not in value


def scan_records(records: Iterable[StoredRecord]) -> Iterator[ScanResult]:
    for position, line in records:
        yield ScanResult(f"position {position}", _parse_stored_record(line))


def scan_store(session: Session) -> Iterator[ScanResult]:
    """Yield every row, at any position. Queries use the index columns, so a wrong column could hide a record."""
    query = "SELECT position, line, event, conversation, plan FROM records WHERE position >= ? ORDER BY 1 LIMIT ?"
    start = -(2**63)
    while rows := session.execute(query, [start, _ROWS_PER_PAGE]):
        for position, line, *columns in rows:
            record = _parse_stored_record(line)
            is_mismatch = isinstance(record, dict) and columns != [
                record.get("event"),
                *get_index_columns(record["payload"]),
            ]
            yield ScanResult(f"position {position}", Corruption.INDEX_MISMATCH if is_mismatch else record)
        start = rows[-1][0] + 1


def _parse_stored_record(line: str) -> Json | Corruption:
    """Parse a row, which, unlike a log line, must hold exactly one record, because queries parse it that way."""
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        value: Json = _decoder.decode(line)
        if isinstance(value["payload"], dict) and not is_content(value):
            return value
    return Corruption.ALTERED


def scan_log(log: IO[bytes], name: str) -> Iterator[ScanResult]:
    for number, text in _join_wrapped_lines(_read_lines(log)):
        if _RECORD_MARKERS.search(text):
            for value in _extract_values(text):
                yield ScanResult(f"{name}, line {number}", value)


def _read_lines(log: IO[bytes]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: log.readline(MAX_LINE_BYTES), b""), 1):
        if number == 1 and line.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UnreadableLog("it is UTF-16; save it as UTF-8")
        if len(line) == MAX_LINE_BYTES:
            raise UnreadableLog(f"line {number} is over {MAX_LINE_BYTES >> 20} MiB")
        yield number, line.decode(errors="replace").removeprefix("\ufeff")


def _join_wrapped_lines(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yield the original lines. Container runtimes wrap each line, and split a long one into parts."""
    parts: dict[str, list[str]] = {}
    number = 0
    for number, line in lines:
        stream, text, is_complete = _unwrap_line(line)
        parts.setdefault(stream, []).append(text)
        if is_complete:
            yield number, "".join(parts.pop(stream))
    for unfinished in parts.values():
        yield number, "".join(unfinished)


def _unwrap_line(line: str) -> tuple[str, str, bool]:
    """Return the stream name, the text, and whether the text completes its line."""
    if cri := _CRI_LINE.match(line):
        return cri[1], line[cri.end() :].rstrip("\r\n"), cri[2] == "F"
    if line.startswith('{"log":'):
        try:
            docker = fast_json.loads(line)
            return str(docker["stream"]), docker["log"], docker["log"].endswith("\n")
        except ValueError, KeyError, AttributeError, RecursionError:
            pass
    if len(line) > _DOCKER_PART_BYTES and _DOCKER_TIMESTAMP.search(line.partition("{")[0]):
        # `docker logs --timestamps` prefixes each part of a long line.
        return "", _DOCKER_TIMESTAMP.sub("", line), True
    return "", line, True


def _extract_values(text: str) -> Iterator[Json | Corruption]:
    """Yield each record in `text`. After a crash, a truncated record and the next one can share a line."""
    offset = failure_count = 0
    while failure_count < _MAX_PARSE_FAILURES and (start := _OBJECT_START.search(text, offset)):
        try:
            value, offset = _decoder.raw_decode(text, start.start())
            yield from _extract_nested_values(value)
        except ValueError, RecursionError:
            failure_count += 1
            offset = start.end()
            if failure_count == 1:
                yield _classify_corruption(text[start.start() :])


def _classify_corruption(text: str) -> Corruption:
    before, *records = text.split(_RECORD_START, 2)
    return Corruption.ALTERED if not before and _RECORD_END.search(records[0]) else Corruption.TRUNCATED


def _extract_nested_values(value: Json) -> Iterator[Json | Corruption]:
    """Yield the records in `value`. Log collectors nest a line in their own object, as a string or parsed."""
    # Either marker suffices, so that a record with the other one removed is rejected rather than skipped.
    has_links = "ledgerEntryId" in value and "previousSnapshotRef" in value
    if has_links or is_content(value) or str(value.get("version", value.get("schema"))).startswith("harness2-ledger/"):
        yield value
        return
    for member in value.values():
        if isinstance(member, dict):
            yield from _extract_nested_values(member)
        elif isinstance(member, str) and _RECORD_MARKERS.search(member):
            yield from _extract_values(member)
