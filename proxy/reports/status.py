"""`foregone status`. Each entry of `SECTIONS` is one part of the report."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from guards.exact_json import Json
from ledger.queries import status
from ledger.queries.conversations import list_conversations
from ledger.storage.store import Session, StoreRefused, StoreUnavailable
from proxy.improve.report import format_status as format_improvement
from proxy.improve.store import queries as improvement
from proxy.savings import backoff
from proxy.state.health import read_store_errors
from proxy.state.settings import Settings
from proxy.state.stores import has_state, load_keys, open_snapshot, open_store, require_secret
from proxy.system.errors import UsageError
from proxy.system.text import format_columns, format_inline

_SUBSTITUTION_NOTE = (
    "A substitution is one served step; only a holdout measures savings. "
    "Certified means that the step's result was recorded, whether it succeeded or failed."
)


class Section(NamedTuple):
    name: str
    collect: Callable[[Session, Settings], Any]
    """Returns JSON from running totals, without scanning the records."""
    render: Callable[[Any], Iterator[str]]


def collect_sections(session: Session, settings: Settings) -> Json:
    return {section.name: section.collect(session, settings) for section in SECTIONS}


def get_status(settings: Settings) -> Json:
    """Return the report. If the store cannot be read, it has only the `store` key."""
    if has_state(settings):
        require_secret(settings)
    store = open_store(settings, load_keys(settings))
    problems = read_store_errors(settings.state_dir)
    sections: Json = {}
    try:
        with open_snapshot(store) as session:
            sections = collect_sections(session, settings)
    except StoreRefused as error:
        raise UsageError(str(error)) from None
    except StoreUnavailable as error:
        problems = list(dict.fromkeys([str(error), *problems]))
    return {"store": {"name": store.name, "problems": problems}} | sections


def format_status(report: Json) -> Iterator[str]:
    yield f"Store: {format_inline(report['store']['name'])}"
    for problem in report["store"]["problems"]:
        yield f"  UNAVAILABLE, so no step is substituted: {format_inline(problem)}"
    for section in SECTIONS:
        if section.name in report and (lines := list(section.render(report[section.name]))):
            yield from ["", *lines]


def format_counters(counts: Json) -> Iterator[str]:
    if not counts["calls"] and not counts["plans"]:
        yield "No calls yet. Point an agent at `foregone serve`, or try `foregone demo`."
        return
    rows = {
        "Provider calls": "{calls:,} ({failed_calls:,} failed)",
        "Substitutions": "{substitutions:,} ({certificates:,} certified, {uncertified:,} uncertified)",
        "Deferrals": "{deferrals:,}",
        "Plans": "{plans:,} stored, {rejected_plans:,} rejected",
        "Guards": "{guards_passed:,} passed, {guards_failed:,} failed, {guards_unknown:,} unknown",
        "Measured tokens": "{input_tokens:,} input ({cached_tokens:,} cached), {output_tokens:,} output,"
        " in the {measured_calls:,} calls that reported usage",
    }
    yield from format_columns((name, template.format_map(counts)) for name, template in rows.items())
    if counts["substitutions"]:
        yield _SUBSTITUTION_NOTE


def _format_routes(routes: list[Json]) -> Iterator[str]:
    for route in routes:
        counts = route["counters"]
        yield (
            f"{format_inline(route['harness'] or 'Unknown harness')} with {format_inline(route['model'] or None)}: "
            f"{counts['calls']:,} provider calls, {counts['substitutions']:,} substitutions"
        )
        modes = [(entry["count"], "calls", entry["name"], entry["words"]) for entry in route["modes"]]
        deferrals = [(entry["count"], "deferred", entry["name"], entry["words"]) for entry in route["deferrals"]]
        yield from format_columns(modes + deferrals, indent="  ")


def _format_awaiting_steps(awaiting: Json) -> Iterator[str]:
    if awaiting["count"]:
        yield f"Steps awaiting a result: {awaiting['count']:,}"
        rows = [
            (entry["since"], entry["conversation"], f"step {entry['step']}", entry["tool"])
            for entry in awaiting["newest"]
        ]
        yield from format_columns(rows, indent="  ")


def _format_recent_conversations(recent: list[Json]) -> Iterator[str]:
    if recent:
        yield "Newest conversations (`foregone show ID` prints one):"
        names = ("id", "started_at", "harness", "mode", "calls", "substitutions")
        heading = ("ID", "STARTED", "HARNESS", "MODE", "CALLS", "SUBSTITUTIONS")
        yield from format_columns([heading, *([entry[name] for name in names] for entry in recent)], indent="  ")


SECTIONS = [
    Section("counters", lambda session, _: status.get_counters(session), format_counters),
    Section("routes", lambda session, _: status.list_routes(session), _format_routes),
    Section("awaiting", lambda session, _: status.get_awaiting_steps(session), _format_awaiting_steps),
    Section("improvement", lambda session, _: improvement.get_overview(session), format_improvement),
    Section("recent", lambda session, _: list_conversations(session, limit=5), _format_recent_conversations),
    Section("backoff", backoff.list_backoff_states, backoff.format_backoff_states),
]
