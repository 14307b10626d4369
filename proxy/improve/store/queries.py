"""Read models of cycles, revisions and experiences. Only the `get_*_details` functions need keys."""

import difflib
from collections import Counter

from guards import exact_json, fast_json
from guards.exact_json import Json
from guards.plans.revision import Revision
from ledger.keys import Keys
from ledger.maintenance import revisions
from ledger.queries.records import iter_records
from ledger.storage import tables
from ledger.storage.store import Session

_REVISION_COLUMNS = ("id", "parent", "project", "harness", "model", "cycle", "applied_at", "rolled_back_at")
_EXPERIENCE_COLUMNS = ("id", "project", "harness", "model", "confidence", "adoption", "component")
_IS_ACTIVE = """rolled_back_at IS NULL AND NOT EXISTS (
    SELECT 1 FROM revisions AS later WHERE later.rolled_back_at IS NULL AND later.position > revisions.position
    AND (later.project, later.harness, later.model) = (revisions.project, revisions.harness, revisions.model))"""


def get_overview(session: Session, limit: int = 5) -> Json:
    """Return the row counts, the newest cycles and revisions, and the most confident experiences."""
    counts = {
        name: session.execute(f"SELECT count(*) FROM {name}")[0][0] for name in ("cycles", "revisions", "experiences")
    }
    columns = ", ".join(_EXPERIENCE_COLUMNS)
    experience_rows = session.execute(
        f"SELECT {columns} FROM experiences ORDER BY confidence DESC, position DESC LIMIT ?", [limit]
    )
    cycle_rows = session.execute("SELECT facts, spent FROM cycles ORDER BY position DESC LIMIT ?", [limit])
    return {
        "counts": counts,
        "cycles": [_parse_cycle(*row) for row in cycle_rows],
        "revisions": list_revisions(session, limit),
        "experiences": [dict(zip(_EXPERIENCE_COLUMNS, row, strict=True)) for row in experience_rows],
    }


def count_events(session: Session) -> Counter[str]:
    """Count probes and failed proposals by event, and decisions by outcome."""
    query = "SELECT count(*) FROM records WHERE event = ?"
    events = {"probe/completed": "probe/completed", "propose/failed": "propose/failed", "applied": "compose/applied"}
    counts = Counter({name: session.execute(query, [event])[0][0] for name, event in events.items()})
    counts.update(stored.record["payload"]["reason"] for stored in iter_records(session, events=["compose/rejected"]))
    return counts


def list_revisions(session: Session, limit: int = 10_000) -> list[Json]:
    """Newest first. `state` is active, superseded or rolled-back."""
    state = f"CASE WHEN {_IS_ACTIVE} THEN 'active' WHEN rolled_back_at IS NULL THEN 'superseded' ELSE 'rolled-back' END"
    query = f"SELECT {', '.join(_REVISION_COLUMNS)}, {state} FROM revisions ORDER BY position DESC LIMIT ?"
    return [dict(zip((*_REVISION_COLUMNS, "state"), row, strict=True)) for row in session.execute(query, [limit])]


def get_cycle_details(session: Session, keys: Keys, cycle_id: str) -> Json | None:
    """Return a cycle with its candidates and error, which are None after pruning."""
    rows = session.execute("SELECT facts, spent FROM cycles WHERE id = ?", [cycle_id])
    if not rows:
        return None
    cycle = _parse_cycle(*rows[0])
    digests = {"candidates": cycle["proposal"], "error": (cycle["ending"] or {}).get("lastError")}
    texts = tables.load_contents(session, keys, filter(None, digests.values()))
    return cycle | {name: exact_json.loads(texts.get(digest, "null")) for name, digest in digests.items()}


def _parse_cycle(serialized: str, spent: str) -> Json:
    cycle: Json = exact_json.loads(serialized) | {"spent": exact_json.loads(spent)}
    return {name: value for name, value in cycle.items() if name not in ("setup", "testTasks")}


def get_revision_details(session: Session, keys: Keys, revision_id: str, other_id: str | None = None) -> Json | None:
    """Return a revision and its diff against `other_id` (default: its parent), or None if either is missing."""
    applications = [row for row in list_revisions(session) if row["id"] == revision_id]
    other_id = other_id or (applications[0]["parent"] if applications else "default")
    new, old = (revisions.find_revision(session, keys, name) for name in (revision_id, other_id))
    if new is None or old is None:
        return None
    diff = list(difflib.unified_diff(_format_revision(old), _format_revision(new), old.id, new.id, lineterm=""))
    return {"id": new.id, **new.model_dump(), "applications": applications, "comparedWith": old.id, "diff": diff}


def _format_revision(revision: Revision) -> list[str]:
    settings = revision.model_dump(exclude={"sections"}, exclude_none=True)
    lines = [f"{name} = {fast_json.dumps(value).decode()}" for name, value in settings.items()]
    for component, text in revision.sections.items():
        lines += [f"[{component}]", *(f"  {line}" for line in text.splitlines())]
    return lines
