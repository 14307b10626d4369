"""`foregone profile`: lists and tests harness profiles."""

from pathlib import Path
from typing import Annotated, Any

import typer

from proxy.cli.options import AsJson, ConfigOptions

app = typer.Typer(help="List harness profiles, or try one on sample results.", no_args_is_help=True)


@app.command("list")
def list_profiles(as_json: AsJson = False, *, options: ConfigOptions) -> None:
    """List the built-in profiles and your own."""
    from proxy.profiles import load_profiles

    rows = [
        {
            "name": profile.name,
            "title": profile.title,
            "recognised": bool(profile.recognise),
            "tools": profile.planning_tools,
        }
        for profile in load_profiles(options.load_settings().profiles).values()
    ]
    if as_json:
        _print_json(rows)
    else:
        _print_table([row | {"tools": row["tools"] or "all"} for row in rows])


@app.command("try")
def try_on_samples(
    profile: Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="A profile's name, or its TOML file.")],
    samples: Annotated[Path, typer.Argument(help="JSON Lines, each with tool, arguments and result.")],
    as_json: AsJson = False,
    *,
    options: ConfigOptions,
) -> None:
    """Show how a profile reads sample results. Exits 1 if it reads ok where `true_outcome` says otherwise."""
    from proxy.profiles import get_profile, load_profile, load_profiles
    from proxy.profiles.samples import try_profile
    from proxy.system.errors import CommandError

    profiles = load_profiles(options.load_settings().profiles)
    is_file = profile not in profiles and (profile.endswith(".toml") or "/" in profile)
    trials = try_profile(load_profile(Path(profile)) if is_file else get_profile(profile, profiles), samples)
    rows = [trial.as_json() for trial in trials]
    if as_json:
        _print_json(rows)
    else:
        _print_table(list(map(_summarize_trial, rows)))
    if wrong_lines := [str(trial.line) for trial in trials if trial.is_wrong]:
        raise CommandError(f"read as ok, but not truly ok: line {', '.join(wrong_lines)}")


def _summarize_trial(row: dict[str, Any]) -> dict[str, Any]:
    notes = {"WRONG": row["wrong"], row["doubt"]: row["doubt"], "partial": not row["complete"]}
    notes["interrupted"] = row["interrupted"]
    return {
        "line": row["line"],
        "tool": row["tool"],
        "truly": row["true_outcome"],
        "reported": row["reported"],
        "outcome": row["outcome"],
        "code": row["exit_code"],
        "notes": tuple(note for note, applies in notes.items() if applies),
        "stdout": repr(row["stdout"][:30]),
    }


def _print_json(rows: list[dict[str, Any]]) -> None:
    from guards import exact_json
    from proxy.system.text import escape_json

    print(escape_json(exact_json.dumps_text(rows)))


def _print_table(rows: list[dict[str, Any]]) -> None:
    from proxy.system.text import format_columns, print_lines

    print_lines(
        format_columns([[name.upper() for name in rows[0]], *(list(map(_format_cell, row.values())) for row in rows)])
    )


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ", ".join(value) or "-"
    return "-" if value is None else str(value)
