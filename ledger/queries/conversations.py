"""Conversations and their totals."""

from typing import Any

from guards.exact_json import Json
from ledger.keys import Keys
from ledger.queries.plans import get_plan_details
from ledger.queries.records import AmbiguousId, list_records_after
from ledger.storage.store import Session
from ledger.storage.totals import COUNTERS, LABELS

_COLUMNS = ("position", "id", "started_at", "last_at", *LABELS, *COUNTERS)
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM conversations"


def list_conversations(
    session: Session,
    before: int | None = None,
    limit: int = 50,
    *,
    harness: str | None = None,
    model: str | None = None,
    attempt: str | None = None,
) -> list[Json]:
    """Return conversations by descending start. For the next page, pass the last `position` as `before`."""
    filters = {"position < ?": before, "harness = ?": harness, "model = ?": model, "attempt = ?": attempt}
    conditions: dict[str, Any] = {condition: value for condition, value in filters.items() if value is not None}
    query = f"{_SELECT} WHERE {' AND '.join(conditions) or 'TRUE'} ORDER BY position DESC LIMIT ?"
    return [dict(zip(_COLUMNS, row, strict=True)) for row in session.execute(query, [*conditions.values(), limit])]


def has_conversation(session: Session, conversation: str) -> bool:
    return bool(session.execute("SELECT 1 FROM conversations WHERE id = ?", [conversation]))


def find_conversation(session: Session, id_or_prefix: str) -> Json | None:
    """Return the conversation's labels and totals. Raise AmbiguousId if several ids match."""
    rows = session.execute(f"{_SELECT} WHERE id >= ? ORDER BY id LIMIT 2", [id_or_prefix])
    matches = [
        dict(zip(_COLUMNS, row, strict=True)) for row in rows if id_or_prefix and row[1].startswith(id_or_prefix)
    ]
    if len(matches) > 1 and matches[0]["id"] != id_or_prefix:
        raise AmbiguousId(id_or_prefix)
    return matches[0] if matches else None


def get_conversation_details(
    session: Session, keys: Keys, id_or_prefix: str, after: int = 0, limit: int = 200
) -> Json | None:
    """Return the totals, one page of records, and the plans that those reference. `next` is the next page's `after`."""
    if (totals := find_conversation(session, id_or_prefix)) is None:
        return None
    matches = list_records_after(session, after, limit + 1, conversation=totals["id"])
    records = [stored.record for stored in matches[:limit]]
    plans = dict.fromkeys(record["payload"]["plan"] for record in records if record["payload"].get("plan"))
    return {
        "conversation": totals,
        "records": records,
        "plans": [plan for digest in plans if (plan := get_plan_details(session, keys, digest))],
        "next": matches[limit - 1].position if len(matches) > limit else None,
    }
