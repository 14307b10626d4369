"""The commands that connect an agent to a proxy: `serve`, `exec` and `setup`."""

from typing import Annotated

import typer

from proxy.cli.options import AsJson, Config, ConfigOptions, Harness, StateDir, Store, Upstream, get_single_upstream

Url = Annotated[str | None, typer.Option("--url", help="The proxy's URL, as seen from the harness.")]


def serve_proxy(
    upstream: Upstream = None,
    host: Annotated[str | None, typer.Option(help="The proxy's address. [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="The proxy's port; 0 picks a free one. [default: 8787]")] = None,
    admin_host: Annotated[str | None, typer.Option(help="The admin port's address. [default: 127.0.0.1]")] = None,
    admin_port: Annotated[int | None, typer.Option(help="For the panel, /metrics and /api. [default: 8788]")] = None,
    harness: Harness = None,
    channel: Annotated[
        str | None, typer.Option(help="`text` asks for plans in the reply's text. [default: auto]")
    ] = None,
    holdout: Annotated[float | None, typer.Option(help="The fraction of conversations in the control group.")] = None,
    trim: Annotated[bool | None, typer.Option(help="Replace old results with stubs when that lowers the cost.")] = None,
    workers: Annotated[int | None, typer.Option(help="The number of worker processes. [default: 1]")] = None,
    enable_runs: Annotated[bool | None, typer.Option("--enable-runs", help="Execute detached runs.")] = None,
    log_level: Annotated[str | None, typer.Option(help="debug, info, warning or error. [default: info]")] = None,
    store: Store = None,
    state_dir: StateDir = None,
    config: Config = None,
) -> None:
    """Run the proxy. Each ledger record is also a line on standard output."""
    flags = dict(locals())
    flags["upstream"] = get_single_upstream(upstream)
    from proxy.system.process import import_structlog_without_rich

    import_structlog_without_rich()
    from proxy.server.serve import serve_until_stopped
    from proxy.state.settings import load_settings
    from proxy.system.event_loop import run

    run(serve_until_stopped(load_settings(**flags)))


def exec_agent(
    agent: Annotated[list[str], typer.Argument(help="The agent's command, after `--`.")],
    upstream: Upstream = None,
    harness: Harness = None,
    channel: Annotated[str | None, typer.Option(help="`text` asks for plans in the reply's text.")] = None,
    trim: Annotated[bool | None, typer.Option(help="Replace old results with stubs when that lowers the cost.")] = None,
    store: Store = None,
    state_dir: StateDir = None,
    config: Config = None,
) -> None:
    """Run an agent behind a dedicated proxy, with signed receipts."""
    flags = {name: value for name, value in locals().items() if name != "agent"}
    flags["upstream"] = get_single_upstream(upstream)
    from proxy.attempts.launcher import launch_agent
    from proxy.state.settings import load_settings
    from proxy.system.event_loop import run

    raise typer.Exit(run(launch_agent(load_settings(**flags, host="127.0.0.1", port=0, drain_timeout=1), agent)))


def print_setup(
    harness: Annotated[str, typer.Argument(help="A name from `foregone profile list`.")],
    url: Url = None,
    as_json: AsJson = False,
    *,
    options: ConfigOptions,
) -> None:
    """Print a harness's configuration and limits."""
    from proxy.profiles import get_profile, load_profiles
    from proxy.profiles.setup import format_script, get_local_url, render_setup
    from proxy.system.text import print_report

    settings = options.load_settings()
    profile = get_profile(harness, load_profiles(settings.profiles))
    rendered = render_setup(profile, url or get_local_url(settings))
    report = {"harness": profile.name} | rendered.model_dump()
    print_report(report, lambda _: format_script(rendered).split("\n"), as_json)
