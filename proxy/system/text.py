"""Plain text output for a terminal. It avoids Rich, whose import would dominate the run time of `foregone status`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any


def format_inline(value: Any) -> str:
    """Format `value` on one line, so that an untrusted name cannot forge another row."""
    text = "-" if value is None else f"{value:,}" if type(value) is int else str(value)
    return escape_control_codes(text).replace("\n", "\\n").replace("\t", "\\t")


def format_columns(rows: Iterable[Sequence[Any]], indent: str = "") -> Iterator[str]:
    cells = [[format_inline(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield (indent + "  ".join(map(str.ljust, row, widths, strict=True))).rstrip()


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_control_codes(line))


def print_report(report: Any, render: Callable[[Any], Iterable[str]], as_json: bool) -> None:
    if as_json:
        # Reports quote records, whose lone surrogates and integers above 64 bits orjson rejects.
        print(json.dumps(report, indent=2))
    else:
        print_lines(render(report))


def escape_json(text: str) -> str:
    """Return equivalent JSON that contains only printable ASCII."""
    return re.sub("[^ -~]+", lambda match: json.dumps(match[0])[1:-1], text)


# Control codes except tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_codes(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
