"""`foregone improve`, `probe`, `humaneval`, `revisions` and `experience`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from proxy.cli.options import AsJson, ConfigOptions, StoreOptions

revisions_app = typer.Typer(help="List, compare and roll back revisions.", no_args_is_help=True)

RevisionId = Annotated[str, typer.Argument(metavar="ID")]
Files = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[FILE]...", help="Ledger files of harness2-recursion. Default: the store."),
]


def run_improvement_cycle(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC.toml")],
    candidate: Annotated[
        Path | None, typer.Option(help="A JSON file with a candidate to test instead of the proposer's.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Apply the edit if it passes the gate.")] = False,
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Run one cycle of Propose, Probe, Compose, or resume it. Exits 1 if it reaches no decision."""
    from proxy.improve.spec import ImproveSpec, read_spec
    from proxy.improve.tasks import read_candidate_file

    settings, spec = options.load_settings(), read_spec(spec_file, ImproveSpec)
    spec = spec.model_copy(update={"observe_only": False}) if apply else spec
    supplied = read_candidate_file(candidate) if candidate else None

    from proxy.improve.cycle import run_cycle
    from proxy.improve.foreground import run_in_foreground

    report = run_in_foreground(
        settings,
        "improve",
        lambda ledger, report_progress: run_cycle(settings, ledger, spec, report_progress, supplied),
        as_json,
    )
    raise typer.Exit(1 if report["ending"]["event"] == "propose/failed" else 0)


def compare_settings(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC.toml")], options: StoreOptions, as_json: AsJson = False
) -> None:
    """Compare Foregone with going direct, or any two settings, in paired attempts on your tasks."""
    from proxy.improve.spec import ProbeSpec, read_spec

    settings, spec = options.load_settings(), read_spec(spec_file, ProbeSpec)

    from proxy.improve.foreground import run_in_foreground
    from proxy.improve.probe import run_probe

    report = run_in_foreground(
        settings, "probe", lambda ledger, report_progress: run_probe(settings, ledger, spec, report_progress), as_json
    )
    raise typer.Exit(0 if report["evidence"]["test"] else 1)


def import_humaneval(
    source: Annotated[
        Path, typer.Argument(metavar="FILE", help="JSON Lines in HumanEval's format, optionally gzipped.")
    ],
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="A new or empty directory.")],
    options: ConfigOptions,
) -> None:
    """Convert a HumanEval file into tasks for `probe` and `improve`, with the tests hidden from the agent."""
    from proxy.improve.tasks import convert_humaneval
    from proxy.system.text import print_lines

    task_file, count = convert_humaneval(source, directory)
    print_lines([f"Wrote {count:,} tasks to {task_file}"])


@revisions_app.command("list")
def list_revisions(options: StoreOptions, as_json: AsJson = False) -> None:
    """List every applied revision, newest first."""
    from proxy.improve.report import format_revisions
    from proxy.improve.store.queries import list_revisions
    from proxy.system.text import print_report

    with options.open_snapshot() as (session, _):
        revisions = list_revisions(session)
    print_report(
        revisions, format_revisions if revisions else lambda _: ["None. Conversations get the default."], as_json
    )


@revisions_app.command("compare")
def compare_revisions(
    old: Annotated[str, typer.Argument(metavar="ID", help="A revision, or `default`.")],
    new: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Without it, ID is compared with its parent.")
    ] = None,
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Print the differences between two revisions. `compare default ID` prints all of one."""
    from proxy.improve.store.queries import get_revision_details
    from proxy.system.errors import UsageError
    from proxy.system.text import print_report

    with options.open_snapshot() as (session, keys):
        details = get_revision_details(session, keys, new, old) if new else get_revision_details(session, keys, old)
    if details is None:
        raise UsageError(f"there is no revision {' or no '.join(filter(None, [old, new]))}; see `revisions list`")
    print_report(details, lambda report: report["diff"] or ["The revisions are identical."], as_json)


@revisions_app.command("rollback")
def roll_back(revision: RevisionId, options: StoreOptions, as_json: AsJson = False) -> None:
    """Roll back a revision and its descendants. New conversations get its parent; running ones are unaffected."""
    from proxy.improve.foreground import roll_back_revision
    from proxy.system import event_loop
    from proxy.system.text import print_report

    payloads = event_loop.run(roll_back_revision(options.load_existing_settings(), revision))
    lines = [
        f"Rolled back {', '.join(payload['rolledBack'])}. New conversations get {payload['revision']}."
        for payload in payloads
    ]
    print_report(payloads, lambda _: lines, as_json)


def list_experiences(
    files: Files = None,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """List the experiences recorded from passing edits and regressions."""
    import sys

    from proxy.improve.library import format_markdown, format_table, read_experience_files
    from proxy.improve.store.experience import load_library
    from proxy.system.text import format_inline, print_report

    report: dict[str, Any]
    if files:
        importer = read_experience_files(files)
        report = {"unsigned": True, "records": importer.records, "skipped": importer.messages}
        report["experiences"] = [entry.as_json() for entry in importer.experiences]
        sys.stderr.writelines(format_inline(message) + "\n" for message in importer.messages)
    else:
        with options.open_snapshot() as (session, keys):
            report = {"unsigned": False, "experiences": load_library(session, keys)}
    print_report(report, format_markdown if as_markdown else format_table, as_json)
