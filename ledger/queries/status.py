"""Ledger-wide counters, for `foregone status`."""

from collections import defaultdict

from guards import exact_json
from guards.exact_json import Json
from guards.reasons import Deferral, Mode
from ledger.storage.store import Session
from ledger.storage.tables import get_last_position
from ledger.storage.totals import COUNTERS

_MAX_AWAITING_STEPS = 10


def get_counters(session: Session) -> dict[str, int]:
    totals = {name: int(total) for name, total in session.execute("SELECT name, sum(total) FROM tallies GROUP BY name")}
    return {"records": get_last_position(session)} | {
        name: totals.get(name, 0) for name in ("conversations", *COUNTERS)
    }


def list_routes(session: Session) -> list[Json]:
    """Return the counters, calls by mode and deferrals by reason of each harness and model, by descending calls."""
    tallies: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for harness, model, name, total in session.execute("SELECT harness, model, name, total FROM tallies"):
        tallies[harness, model][name] = total
    routes: list[Json] = [
        {
            "harness": harness or None,
            "model": model,
            "counters": {name: totals.get(name, 0) for name in ("conversations", *COUNTERS)},
            "modes": _rank_reasons(totals, "mode/", Mode),
            "deferrals": _rank_reasons(totals, "deferral/", Deferral),
        }
        for (harness, model), totals in tallies.items()
    ]
    return sorted(routes, key=lambda route: -route["counters"]["calls"])


def _rank_reasons(totals: dict[str, int], prefix: str, reasons: type[Mode | Deferral]) -> list[Json]:
    descriptions = {reason.value: reason.description for reason in reasons}
    counts = {name.removeprefix(prefix): total for name, total in totals.items() if name.startswith(prefix)}
    ranked = sorted(counts, key=lambda name: -counts[name])
    return [{"name": name, "count": counts[name], "words": descriptions.get(name, "")} for name in ranked]


def get_policy(session: Session) -> Json | None:
    """Return the policy of the most recently started proxy."""
    query = "SELECT line FROM records WHERE event = 'proxy/started' AND line LIKE ? ORDER BY position DESC LIMIT 1"
    rows = session.execute(query, ['%"policy":%'])
    return exact_json.loads(rows[0][0])["payload"]["policy"] if rows else None


def get_awaiting_steps(session: Session) -> Json:
    """Return the count of served steps that have no result yet, and the newest of them."""
    query = "SELECT line FROM records WHERE position IN (SELECT position FROM awaiting ORDER BY position DESC LIMIT ?)"
    records = [
        exact_json.loads(line) for (line,) in session.execute(f"{query} ORDER BY position DESC", [_MAX_AWAITING_STEPS])
    ]
    newest = [
        {"record": record["id"], "since": record["recordedAt"]}
        | {name: record["payload"].get(name) for name in ("conversation", "harness", "step", "tool")}
        for record in records
    ]
    return {"count": session.execute("SELECT count(*) FROM awaiting")[0][0], "newest": newest}
