"""The cost report as a table and as CSV."""

import csv
import re
import textwrap
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from guards.exact_json import Json
from proxy.cost.totals import COUNTS, SECTIONS
from proxy.system.text import format_columns, format_inline

_LABELS = {
    "cache_read": "cache reads",
    "first_write": "first writes",
    "input": "uncached input",
    "output": "output",
    "cache_miss": "cache misses",
    "renewal": "renewals",
    "expired": "cache expired",
}
_HEADINGS = {"misses": "Cache misses, by cause", "foregone": "Foregone's own spending, included above"}
_CONTEXT_NAME_COUNT = 8
_LINE_WIDTH = 100
_NON_TEXT_CELL = re.compile(r"\s*(?:[=+@-]|[\d.][\d\s.,:/%eE+-]*$)")


def format_cost_report(report: Json) -> Iterator[str]:
    total = report["total"]
    if not total["calls"]:
        yield "No provider calls" + (" in this time range." if report["since"] or report["until"] else ".")
        return
    heading = [report["by"], "calls", "cost", *(_LABELS[part] for part in SECTIONS["parts"])]
    yield from format_columns([[text.upper() for text in heading], *map(_format_row, [*report["rows"], total])])
    yield ""
    yield "These are list prices, or those of the `prices` setting. Discounts and subscriptions are not applied."
    yield from _format_exclusions(report)
    for section, title in _HEADINGS.items():
        amounts = sorted(total[section].items(), key=lambda item: -item[1])
        if rows := [[_get_label(name), *_format_amount(dollars, total)] for name, dollars in amounts if dollars]:
            yield from ("", title, *format_columns(rows, "  "))
    yield from _format_context(total["context"])
    yield from _format_advice(report["advice"], total)


def _format_row(row: Json) -> list[str | int | None]:
    parts = [_format_dollars(row["parts"][part]) if _has_cost(row) else None for part in SECTIONS["parts"]]
    terms = [_format_dollars(row["usd"])] if _has_cost(row) else []
    return [row["key"] or "(none)", row["calls"], " + ".join(terms + _list_unknown_costs(row)), *parts]


def _has_cost(row: Json) -> bool:
    """Whether `usd` means anything. It is a true zero if the provider rejected every call."""
    return bool(row["usd"]) or not _list_unknown_costs(row)


def _list_unknown_costs(row: Json) -> list[str]:
    return [text for name, text in (("unpriced_calls", "unpriced"), ("calls_without_usage", "no usage")) if row[name]]


def _format_exclusions(report: Json) -> Iterator[str]:
    total = report["total"]
    if count := total["unpriced_calls"]:
        models = ", ".join(format_inline(model or "(no model name)") for model in report["unpriced_models"])
        yield f'Unpriced calls: {count:,}, of {models}. Add a [prices."MODEL"] table to the settings to include them.'
    if count := total["calls_without_usage"]:
        yield f"Calls without usage: {count:,}. The provider reported no token counts, so their cost is not included."
    if count := total["failed_calls"]:
        yield f"Failed calls: {count:,}. The provider was unreachable or returned an error status."


def _format_context(context: Json) -> Iterator[str]:
    rows = [
        [kind, name, tokens]
        for kind, sizes in context.items()
        for name, tokens in islice(sizes.items(), _CONTEXT_NAME_COUNT)
    ]
    if rows:
        yield from ("", "What fills the context, in tokens estimated from bytes", *format_columns(rows, "  "))


def _format_advice(advice: list[Json], total: Json) -> Iterator[str]:
    if advice:
        yield from ("", "Largest avoidable parts, with what each cost")
    for entry in advice:
        dollars, share = _format_amount(entry["usd"], total)
        yield f"  {_get_label(entry['part'])}, {dollars} ({share}): {entry['setting'] or 'configure the agent'}"
        yield from textwrap.wrap(entry["description"], _LINE_WIDTH, initial_indent="    ", subsequent_indent="    ")


def _get_label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def _format_amount(dollars: float, total: Json) -> tuple[str, str]:
    return _format_dollars(dollars), f"{dollars / max(dollars, total['usd']):.1%}"


def _format_dollars(dollars: float) -> str:
    return "<$0.01" if 0 < dollars < 0.005 else f"${dollars:,.2f}"


def write_csv(report: Json, file: TextIO) -> None:
    """Write one line for each row and none for the total, so that a column's sum is the total."""
    amounts = [(section, name) for section, names in SECTIONS.items() for name in names]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([report["by"], *COUNTS, "usd", *(f"{section}.{name}" for section, name in amounts)])
    for row in report["rows"]:
        dollars = [f"{value:.6f}" for value in (row["usd"], *(row[section][name] for section, name in amounts))]
        if not _has_cost(row):
            dollars = [_list_unknown_costs(row)[0], *[""] * len(amounts)]
        label = row["key"] if report["by"] == "day" else _escape_label(row["key"] or "")
        writer.writerow([label, *(row[name] for name in COUNTS), *dollars])


def _escape_label(label: str) -> str:
    """Prefix an apostrophe to a label that a spreadsheet would evaluate as a formula, or convert to a number."""
    return "'" * bool(_NON_TEXT_CELL.match(label)) + format_inline(label)
