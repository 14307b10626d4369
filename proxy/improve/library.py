"""Import of harness2-recursion ledgers, and output of the experience library as a table or Markdown."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from guards.exact_json import Json
from proxy.improve.rules.harness2 import ForegoneLedgerError, Harness2Importer
from proxy.improve.tasks import iter_lines
from proxy.system.errors import UsageError
from proxy.system.text import format_columns, format_inline

_PREVIEW_LENGTH = 60


def read_experience_files(paths: Sequence[Path]) -> Harness2Importer:
    importer = Harness2Importer()
    for path in paths:
        previous_count = importer.records
        try:
            importer.import_lines(str(path), iter_lines(path))
        except ForegoneLedgerError:
            raise UsageError(
                f"{path} is Foregone's own ledger, not one of harness2-recursion. Its experiences are in the store:"
                " run `foregone experience` with that --state-dir or --store, and no file"
            ) from None
        if importer.records == previous_count:
            raise UsageError(f"{path} contains no harness2-ledger v2 or v3 records; expected one per line")
    return importer


def format_table(report: Json) -> Iterator[str]:
    yield from _format_provenance(report)
    rows = [
        (
            entry["id"],
            f"{entry['confidence']:.3f}",
            _format_outcome(entry),
            entry["trials"],
            "yes" if entry["offered"] else "no",
            _format_component(entry),
            entry["operation"],
            (entry["content"] or "-")[:_PREVIEW_LENGTH],
        )
        for entry in report["experiences"]
    ]
    heading = ("ID", "CONFIDENCE", "OUTCOME", "TRIALS", "OFFERED", "COMPONENT", "OPERATION", "CONTENT")
    yield from (
        format_columns([heading, *rows])
        if rows
        else ["No experiences. Only passing edits and regressions create them."]
    )


def format_markdown(report: Json) -> Iterator[str]:
    yield from ["# Experience", "", *(f"{line}\n" for line in _format_provenance(report))]
    for entry in report["experiences"]:
        change = ", ".join(f"{name} {value:+,}" for name, value in entry["metricDelta"].items())
        fields = {
            "Condition": entry["condition"]["failurePattern"],
            "Domain": entry["condition"]["taskDomain"],
            "Scope": " / ".join(filter(None, map(entry.get, ("project", "harness", "model")))),
            "Edit": f"{entry['operation']} in {_format_component(entry)}, {entry['contentHash']}",
            "Outcome": f"{_format_outcome(entry)}, in {entry['trials']} trials with {entry['tokenCostSource']} tokens",
            "Mean change": change,
            "Confidence": f"{entry['confidence']:.3f} ({'offered' if entry['offered'] else 'not offered'})",
            "Cycles": ", ".join(entry["observedIn"]),
        }
        yield from [
            f"## {entry['id']}",
            "",
            *(f"- {name}: {_escape_markdown(text)}" for name, text in fields.items() if text),
            "",
        ]
        if entry["content"]:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", entry["content"]))])
            yield from [fence + "text", entry["content"], fence, ""]


def _format_provenance(report: Json) -> list[str]:
    unsigned = f"Unsigned: the integrity of these {report.get('records', 0):,} records cannot be verified."
    return [unsigned] if report["unsigned"] else []


def _format_outcome(experience: Json) -> str:
    return str(experience["adoption"]) + (", held back" if experience["heldBack"] else "")


def _format_component(experience: Json) -> str:
    old_name = experience["migratedFrom"]
    return str(experience["component"]) + (f" (was {old_name})" if old_name else "")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~|$]", r"\\\g<0>", format_inline(text))
