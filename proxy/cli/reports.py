"""The commands that read the ledger: `status`, `show`, `panel`, `mcp`, `audit` and `verify`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from proxy.cli.options import AsJson, StoreOptions

LogFiles = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[FILE]...", help="Exports or logs, oldest first; - is standard input. Default: the store."),
]


def print_status(options: StoreOptions, as_json: AsJson = False) -> None:
    """Print the counters, and why calls got no plans. Exits 1 while the store is unavailable."""
    from proxy.reports.status import format_status, get_status
    from proxy.system.text import print_report

    report = get_status(options.load_settings())
    print_report(report, format_status, as_json)
    raise typer.Exit(1 if report["store"]["problems"] else 0)


def show_details(
    id_or_prefix: Annotated[str, typer.Argument(metavar="ID", help="A conversation or record id, or a prefix of one.")],
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Print one conversation, certificate or other record, with its commands and results."""
    from guards import exact_json
    from proxy.reports.show import find_details, format_details
    from proxy.system.text import escape_json, print_lines

    with options.open_snapshot() as (session, keys):
        details = find_details(session, keys, id_or_prefix)
    if as_json:
        print(escape_json(exact_json.dumps_text(details)))
    else:
        print_lines(format_details(details))


def open_panel(
    browser: Annotated[bool, typer.Option("--open/--no-open", help="Whether to start a browser.")] = True,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to serve on if no proxy is running.")] = 0,
    token: Annotated[bool, typer.Option("--token", help="Only print the admin port's token.")] = False,
    *,
    options: StoreOptions,
) -> None:
    """Open the running proxy's panel, or serve one from the store. Prints its URL."""
    from proxy.state.stores import get_admin_token, has_state, require_secret

    settings = options.load_settings()
    if has_state(settings):
        require_secret(settings)
    if token:
        print(get_admin_token(settings))
        return
    from proxy.admin.launcher import launch_panel
    from proxy.system.event_loop import run

    run(launch_panel(settings, port, browser))


def serve_mcp(options: StoreOptions) -> None:
    """Run an MCP server with one read-only status tool, on standard input and output."""
    from importlib.util import find_spec

    from proxy.system.errors import MissingExtra

    if find_spec("mcp") is None:
        raise MissingExtra("MCP", "mcp")
    from proxy.server.mcp_server import create_status_server

    create_status_server(options.load_settings()).run()


def print_audit(
    files: LogFiles = None,
    since: Annotated[str | None, typer.Option(help="An ISO 8601 time (UTC by default), or an age such as 2h.")] = None,
    until: Annotated[str | None, typer.Option(help="Only decisions before this time.")] = None,
    conversation: Annotated[str | None, typer.Option(help="A conversation id, or a prefix of one.")] = None,
    tool: Annotated[str | None, typer.Option(help="The step's tool.")] = None,
    verdict: Annotated[Literal["pass", "fail", "unknown"] | None, typer.Option(help="The guard's verdict.")] = None,
    output_format: Annotated[Literal["table", "jsonl", "csv"], typer.Option("--format")] = "table",
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """List substitutions and deferrals. It verifies nothing: run `verify` first."""
    from proxy.reports import audit

    row_filter = audit.Filter(audit.parse_timestamp(since), audit.parse_timestamp(until), conversation, tool, verdict)
    rows = audit.iter_rows(options.load_settings(), files or [], row_filter)
    printers = {"table": audit.print_table, "jsonl": audit.print_json_lines, "csv": audit.print_csv}
    printers["jsonl" if as_json else output_format](rows)


def verify_ledger(
    files: LogFiles = None,
    key_files: Annotated[list[Path] | None, typer.Option("--public-key", help="PEM, from `foregone key`.")] = None,
    heads: Annotated[list[str] | None, typer.Option("--head", help="The id of a record that must be present.")] = None,
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Check a ledger's signatures, chains and substitutions. Exits 1 at the first invalid record."""
    from proxy.reports import verify
    from proxy.system.text import print_report

    report = verify.verify_ledger(options.load_settings(), files or [], key_files or [], heads or [])
    print_report(report, verify.render_report, as_json)
    raise typer.Exit(0 if report["ok"] else 1)
