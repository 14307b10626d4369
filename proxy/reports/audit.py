"""`foregone audit`: lists substitutions and deferrals from a store or from log files."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from guards import exact_json
from ledger.queries.conversations import find_conversation
from ledger.queries.records import AmbiguousId, iter_records
from ledger.records import format_timestamp
from ledger.verification.decisions import EVENTS, Decision, iter_decisions
from ledger.verification.sources import Corruption, ScanResult, UnreadableLog, scan_records
from proxy.reports.sources import scan_files
from proxy.state.settings import Settings
from proxy.state.stores import read_store, require_store
from proxy.system.errors import CommandError, UsageError
from proxy.system.text import escape_json, format_columns, format_inline, print_lines

_FIELDS = [field.name for field in fields(Decision)]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_HEADING = (
    "TIME",
    "CONVERSATION",
    "HARNESS",
    "TOOL",
    "DECISION",
    "VERDICT",
    "CERTIFIED",
    "OUTCOME",
    "REASON",
    "RECORD",
)
_ROWS_PER_TABLE = 1000


@dataclass(frozen=True)
class Filter:
    since: str | None
    until: str | None
    conversation: str | None
    tool: str | None
    verdict: str | None

    def matches(self, row: Decision) -> bool:
        return (
            (self.since is None or row.time >= self.since)
            and (self.until is None or row.time < self.until)
            and (row.conversation or "").startswith(self.conversation or "")
            and self.tool in (None, row.tool)
            and self.verdict in (None, row.verdict)
        )


def parse_timestamp(text: str | None) -> str | None:
    """Convert an ISO 8601 time (UTC by default) or an age such as 2h to the timestamp format of records."""
    if text is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+)([smhd])", text):
            return format_timestamp(datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])}))
        parsed = datetime.fromisoformat(text)
        return format_timestamp(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))
    except ValueError, OverflowError:
        raise UsageError(f"{text} is not a time such as 2027-01-31, 2027-01-31T09:00+01:00 or 2h") from None


def iter_rows(settings: Settings, files: Sequence[Path], row_filter: Filter) -> Iterator[Decision]:
    source = _scan_files(files) if files else _scan_store(settings, row_filter.conversation)
    try:
        yield from filter(row_filter.matches, iter_decisions(source))
    except (UnreadableLog, AmbiguousId) as error:
        raise UsageError(str(error)) from None


def _scan_files(files: Sequence[Path]) -> Iterator[ScanResult]:
    entry = None
    for entry in scan_files(files):
        if isinstance(entry.value, Corruption):
            print(format_inline(f"{entry.location}: skipped, as {entry.value.value}"), file=sys.stderr)
        yield entry
    if entry is None:
        raise CommandError("no records were found; expected one JSON record per line")


def _scan_store(settings: Settings, conversation: str | None) -> Iterator[ScanResult]:
    require_store(settings)
    with read_store(settings) as (session, _):
        if conversation and (totals := find_conversation(session, conversation)):
            conversation = totals["id"]
        yield from scan_records(iter_records(session, conversation=conversation or None, events=EVENTS))


def print_table(rows: Iterable[Decision]) -> None:
    cells = map(_format_table_row, rows)
    if not (page := list(islice(cells, _ROWS_PER_TABLE))):
        print("No substitutions or deferrals.")
    while page:
        print_lines(format_columns([_HEADING, *page]))
        page = list(islice(cells, _ROWS_PER_TABLE))


def _format_table_row(row: Decision) -> tuple[str | None, ...]:
    certified = None if row.decision == "deferred" else "yes" if row.certified else "no"
    outcome = f"{row.outcome} ({row.exit_code})" if row.exit_code else row.outcome
    subject = row.time, row.conversation, row.harness, row.tool
    return *subject, row.decision, row.verdict, certified, outcome, row.reason, (row.certificate or row.record)[:16]


def print_json_lines(rows: Iterable[Decision]) -> None:
    for row in rows:
        print(escape_json(exact_json.dumps_text({name: getattr(row, name) for name in _FIELDS})))


def print_csv(rows: Iterable[Decision]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_FIELDS)
    writer.writerows([_escape_csv_cell(getattr(row, name)) for name in _FIELDS] for row in rows)


def _escape_csv_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + format_inline(value)
