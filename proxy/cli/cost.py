"""`foregone cost`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from proxy.cli.options import AsJson, StoreOptions
from proxy.system.errors import CommandError, UsageError


def print_cost(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Exports or logs; - is standard input. Default: the store."),
    ] = None,
    since: Annotated[str | None, typer.Option(help="An ISO 8601 time (UTC by default), or an age such as 7d.")] = None,
    until: Annotated[str | None, typer.Option(help="Only calls that ended before this time.")] = None,
    by: Annotated[
        Literal["day", "user", "project", "session", "conversation", "model", "harness"],
        typer.Option(help="What each row adds up."),
    ] = "day",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Print what the provider calls cost at list prices, with cache misses by cause and what fills the context."""
    from proxy.cost.format import format_cost_report, write_csv
    from proxy.cost.logs import add_logs
    from proxy.cost.report import CostAccumulator, load_cost_report
    from proxy.reports.audit import parse_timestamp
    from proxy.reports.sources import scan_files
    from proxy.state.prices import get_price_book
    from proxy.system.text import format_inline, print_report

    if as_csv and as_json:
        raise UsageError("--csv and --json were both given; pass one of them")
    start, end = parse_timestamp(since), parse_timestamp(until)
    if start and end and start >= end:
        raise UsageError(f"--since {since} is not before --until {until}; --until is exclusive")
    price_book = get_price_book(options.load_settings())
    if files:
        accumulator = CostAccumulator(price_book, by, start, end)
        logs = [scan_files([path]) for path in files]
        add_logs(accumulator, logs, lambda warning: print(format_inline(warning), file=sys.stderr))
        report = accumulator.build_report()
    else:
        with options.open_snapshot() as (session, _):
            try:
                report = load_cost_report(session, price_book, by, start, end)
            except ValueError as error:
                raise CommandError(f"the store holds an invalid record: {error}; run `foregone verify`") from None
    if as_csv:
        write_csv(report, sys.stdout)
    else:
        print_report(report, format_cost_report, as_json)
