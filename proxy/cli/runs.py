"""`foregone run` and `foregone runs`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from proxy.cli.options import AsJson, StoreOptions

if TYPE_CHECKING:
    from guards.exact_json import Json
    from proxy.runs.rules.commands import RunCommand

app = typer.Typer(help="List, inspect and control runs.", no_args_is_help=True, rich_markup_mode=None)

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
ChainFlag = Annotated[bool, typer.Option("--chain", help="Apply to every run of the chain whose state allows it.")]
DetachFlag = Annotated[
    bool | None, typer.Option("--detach/--attach", help="Execute in `serve`, or in this process. [default: unchanged]")
]
Offset = Annotated[int, typer.Option(min=0, help="The offset at which the page starts.")]


@dataclass(kw_only=True)
class RunCommandOptions:
    """The options of every command that modifies a run."""

    id: Annotated[str | None, typer.Option("--id", help="A repeated id returns the first result.")] = None
    expect_revision: Annotated[int | None, typer.Option(help="Fail if the run is at another revision.")] = None
    store_options: StoreOptions
    as_json: AsJson = False

    def send_command(self, run_id: str, action: str, **fields: Any) -> None:
        from proxy.runs import console, report

        summary = console.send_command(
            self.store_options.load_settings(), run_id, self._create_command(action, **fields)
        )
        report.print_summary(summary, self.as_json)

    def resume_run(self, run_id: str, action: str, detach: bool | None, chain: bool = False) -> None:
        from proxy.runs import console

        settings, command = self.store_options.load_settings(), self._create_command(action, chain=chain)
        summary, detached = console.resume_run(settings, run_id, command, detach)
        _report_result(summary, detached, self.as_json)

    def _create_command(self, action: str, **fields: Any) -> RunCommand:
        from proxy.runs.console import create_command

        return create_command(self.id, action=action, expect_revision=self.expect_revision, **fields)


def start_run(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.toml", help="The task, the agent, the checks and the budget.")],
    detach: Annotated[bool, typer.Option("--detach", help="Submit the run to a `serve --enable-runs`.")] = False,
    *,
    store_options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Run an agent on a task in a copy of a project, and check the result.

    Exits 0 only when it is verified (and integrated, if requested). A copy is not a sandbox: the agent runs as you.
    """
    from proxy.runs import console

    _report_result(console.start_run(store_options.load_settings(), spec, detach), detach, as_json)


def _report_result(summary: Json, detached: bool, as_json: bool) -> None:
    from proxy.runs.report import print_summary

    print_summary(summary, as_json)
    if not detached and summary["state"] not in ("verified", "integrated"):
        raise typer.Exit(1)


@app.command("list")
def list_runs(
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The maximum number of chains to list.")] = 50,
    before: Annotated[int | None, typer.Option(min=0, max=2**62, help="The cursor from the previous page.")] = None,
    *,
    store_options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from proxy.runs import reading, report
    from proxy.system.text import print_report

    print_report(reading.list_runs(store_options.load_settings(), before, limit), report.format_run_list, as_json)


@app.command("inspect")
def inspect_run(
    run_id: RunId,
    changes: Annotated[bool, typer.Option("--changes", help="List the files that the candidate changes.")] = False,
    attempt: Annotated[str | None, typer.Option(help="List the changes of this attempt instead.")] = None,
    artifact: Annotated[str | None, typer.Option(help="Print ATTEMPT/agent.log, ATTEMPT/files/PATH, ...")] = None,
    offset: Offset = 0,
    *,
    store_options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Show a run and its attempts, its change list, or one artifact."""
    from proxy.runs import reading, report, views
    from proxy.system.text import print_report

    settings = store_options.load_settings()
    if artifact is not None:
        directory, _, run = reading.load_run(settings, run_id)
        print_report(views.get_artifact_page(directory, run, artifact, offset), report.format_artifact, as_json)
    elif changes or attempt:
        directory, _, run = reading.load_run(settings, run_id)
        print_report(views.get_changes_page(directory, run, attempt, offset), report.format_changes, as_json)
    else:
        print_report(reading.get_run_details(settings, run_id), report.format_run_details, as_json)


@app.command("events")
def print_events(
    run_id: RunId,
    after: Annotated[int, typer.Option(min=0, max=2**62, help="Start after this cursor.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", help="Keep printing until the run is idle.")] = False,
    *,
    store_options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Print the records of a run's chain, each prefixed with its cursor."""
    from proxy.runs import reading, report

    for stored in reading.iter_records(store_options.load_settings(), run_id, after, follow):
        text = f"{stored.position} {report.format_record(stored.record)}"
        print(f'{{"cursor":{stored.position},"record":{stored.line}}}' if as_json else text, flush=True)


@app.command("pause")
def pause_run(
    run_id: RunId,
    interrupt: Annotated[
        bool, typer.Option("--interrupt/--drain", help="Terminate the attempt, or wait for it to exit.")
    ] = False,
    chain: ChainFlag = False,
    *,
    options: RunCommandOptions,
) -> None:
    """Pause a run."""
    options.send_command(run_id, "pause", chain=chain, mode="interrupt" if interrupt else "drain")


@app.command("resume")
def resume_run(
    run_id: RunId, detach: DetachFlag = None, chain: ChainFlag = False, *, options: RunCommandOptions
) -> None:
    """Resume a paused run in a new attempt, or a run whose process was killed."""
    options.resume_run(run_id, "resume", detach, chain)


@app.command("cancel")
def cancel_run(run_id: RunId, chain: ChainFlag = False, *, options: RunCommandOptions) -> None:
    """Cancel a run permanently, and kill its agent's process group."""
    options.send_command(run_id, "cancel", chain=chain)


@app.command("revise")
def revise_run(
    run_id: RunId,
    spec: Annotated[Path, typer.Argument(metavar="SPEC.toml", help="The new spec.")],
    chain: ChainFlag = False,
    *,
    options: RunCommandOptions,
) -> None:
    """Replace a run's spec and baseline. Its evidence is kept, and its verdicts are discarded."""
    from proxy.runs.console import load_revised_spec

    revised_spec = load_revised_spec(options.store_options.load_settings(), run_id, spec)
    options.send_command(run_id, "revise", chain=chain, spec=revised_spec)


@app.command("budget")
def raise_budget(
    run_id: RunId,
    attempts: Annotated[int | None, typer.Option(help="The new attempt limit.")] = None,
    tokens: Annotated[int | None, typer.Option(help="The new token limit.")] = None,
    *,
    options: RunCommandOptions,
) -> None:
    """Raise the budget of a run's chain."""
    options.send_command(run_id, "budget", attempts=attempts, tokens=tokens)


@app.command("resolve")
def resolve_run(run_id: RunId, chain: ChainFlag = False, *, options: RunCommandOptions) -> None:
    """Discard a blocked attempt, and leave its run paused."""
    options.send_command(run_id, "resolve", chain=chain)


@app.command("integrate")
def integrate_run(
    run_id: RunId,
    preview: Annotated[bool, typer.Option("--preview", help="List the changes without writing them.")] = False,
    offset: Offset = 0,
    detach: DetachFlag = None,
    *,
    options: RunCommandOptions,
) -> None:
    """Write a verified candidate back to the project."""
    from proxy.runs import reading, report, views
    from proxy.system.text import print_report

    if preview:
        directory, _, run = reading.load_run(options.store_options.load_settings(), run_id)
        page = views.get_changes_page(directory, run, None, offset, preview=True)
        print_report(page, report.format_changes, options.as_json)
    else:
        options.resume_run(run_id, "integrate", detach)
