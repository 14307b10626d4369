"""The commands that demonstrate and measure plans: `demo`, `estimate` and `holdout`."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from proxy.cli.options import AsJson, ConfigOptions, StoreOptions


@dataclass
class PriceOptions:
    price_cached: Annotated[
        float | None, typer.Option(help="A cached input token, relative to an uncached one. [default: the model's]")
    ] = None
    price_cache_write: Annotated[
        float | None, typer.Option(help="An input token written to the cache. [default: the model's]")
    ] = None
    price_output: Annotated[float | None, typer.Option(help="An output token. [default: the model's]")] = None


def run_demo(options: ConfigOptions) -> None:
    """Fix a failing test with a scripted model, direct and through the proxy. Needs no key and no network.

    Its ledger is temporary unless --state-dir is given.
    """
    import asyncio

    from proxy.demo import runner
    from proxy.system.text import escape_control_codes

    persistent_settings = options.load_settings() if options.state_dir else None
    asyncio.run(runner.run_demo(lambda line: print(escape_control_codes(line), flush=True), persistent_settings))


def print_estimate(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Log files or directories. Default: your own Claude Code, Codex, OpenCode and pi logs."),
    ] = None,
    harness: Annotated[str | None, typer.Option(help="The profile for the results in Chat-format files.")] = None,
    svg: Annotated[Path | None, typer.Option(help="Write a chart to this file.")] = None,
    cache_ttl: Annotated[
        float | None, typer.Option(help="Price Anthropic's cache with this lifetime in seconds; 300 for an API key.")
    ] = None,
    no_plans: Annotated[bool, typer.Option("--no-plans", help="Exclude the plans made in hindsight.")] = False,
    lists_files: Annotated[
        bool, typer.Option("--files", help="Also print each file, and the reason for each provider call.")
    ] = False,
    *,
    prices: PriceOptions,
    options: ConfigOptions,
    as_json: AsJson = False,
) -> None:
    """Print the bill in your agents' logs, and what each setting would change."""

    from rich.console import Console
    from rich.progress import Progress

    from proxy.savings.estimate import estimate_savings
    from proxy.savings.estimate_format import format_estimate, render_chart
    from proxy.savings.logs import find_log_files, list_default_locations
    from proxy.system.errors import UsageError
    from proxy.system.text import print_report

    settings = options.load_settings(harness=harness, cache_ttl=cache_ttl, **vars(prices))
    locations = paths or list_default_locations()
    files = find_log_files(paths or [path for path in locations if path.exists()])
    if not files:
        raise UsageError(f"no log was found in {', '.join(map(str, locations))}; pass a log file or its directory")
    if svg and svg.resolve() in map(Path.resolve, files):
        raise UsageError(f"--svg would overwrite the input file {svg}; choose another path")
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(files))
        report = estimate_savings(files, settings, lambda count: progress.update(task, completed=count), not no_plans)
    print_report(report, lambda report: format_estimate(report, lists_files), as_json)
    if svg:
        try:
            svg.write_text(render_chart(report), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {svg}: {error.strerror}") from None


def print_holdout(
    since: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S"], help="Exclude conversations before this time (UTC)."),
    ] = None,
    *,
    prices: PriceOptions,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Compare the measured usage of the `serve --holdout` control group with that of the other conversations."""
    from proxy.savings.holdout import build_holdout_report, format_holdout_report
    from proxy.state.prices import get_price_book
    from proxy.state.stores import read_store
    from proxy.system.text import print_report

    settings = options.load_existing_settings(**vars(prices))
    with read_store(settings) as (session, _):
        report = build_holdout_report(session, get_price_book(settings), f"{since.isoformat()}.000Z" if since else "")
    print_report(report, format_holdout_report, as_json)
