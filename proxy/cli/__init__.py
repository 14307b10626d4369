"""The `foregone` command.

Command modules are imported on demand, and import their dependencies inside the command functions, so that `--help`
and `status` start quickly.
"""

import gc
import importlib
import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from proxy.cli.options import flatten_option_groups
from proxy.system.errors import CommandError
from proxy.system.text import escape_control_codes

# Each value is "module:attribute" in this package: a function, or a `typer.Typer` of subcommands.
COMMANDS = {
    "serve": "serve:serve_proxy",
    "exec": "serve:exec_agent",
    "demo": "savings:run_demo",
    "setup": "serve:print_setup",
    "profile": "profile:app",
    "status": "reports:print_status",
    "cost": "cost:print_cost",
    "show": "reports:show_details",
    "panel": "reports:open_panel",
    "mcp": "reports:serve_mcp",
    "audit": "reports:print_audit",
    "verify": "reports:verify_ledger",
    "export": "maintenance:export_records",
    "key": "maintenance:print_public_keys",
    "prune": "maintenance:prune_content",
    "erase": "maintenance:erase_content",
    "estimate": "savings:print_estimate",
    "holdout": "savings:print_holdout",
    "run": "runs:start_run",
    "runs": "runs:app",
    "probe": "improve:compare_settings",
    "humaneval": "improve:import_humaneval",
    "improve": "improve:run_improvement_cycle",
    "revisions": "improve:revisions_app",
    "experience": "improve:list_experiences",
}


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        target = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        parent = typer.Typer(add_completion=False, rich_markup_mode=None)
        if isinstance(target, typer.Typer):
            for command in target.registered_commands:
                command.callback = command.callback and flatten_option_groups(command.callback)
            parent.add_typer(target, name=cmd_name)
        else:
            parent.command(cmd_name)(flatten_option_groups(target))
        return typer.main.get_group(parent).commands[cmd_name]


app = typer.Typer(
    cls=_LazyGroup, add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"foregone {version('foregone')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A proxy that serves the tool calls a coding agent's model has planned, and signs the evidence."""


def main() -> None:
    # A task, path or log can contain characters that the locale's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="foregone")
    except CommandError as error:
        print(f"foregone: {escape_control_codes(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    finally:
        gc.freeze()  # Garbage collection at exit would take a fifth of a short command's run time.
