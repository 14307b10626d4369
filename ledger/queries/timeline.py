"""One conversation, paginated from its end. The cost of a page does not depend on the conversation's length."""

from collections.abc import Sequence
from functools import cache
from itertools import count

from guards import exact_json
from guards.exact_json import Json
from guards.reasons import Mode
from ledger.keys import Keys
from ledger.queries.plans import describe_reason, get_plan_details
from ledger.queries.records import StoredRecord
from ledger.storage.store import Session

_CALL, _SERVED, _UNCERTIFIED = "call/completed", "step/substituted", "step/uncertified"
_PLANS = ("plan/stored", "plan/rejected")
_PROVIDER = (_CALL, "cache/renewed", "step/deferred", "view/rebuilt", "view/trimmed")
KINDS = {"all": (*_PROVIDER, *_PLANS, _SERVED), "provider": _PROVIDER, "substituted": (_SERVED,), "plans": _PLANS}

_MAX_POSITION = 2**63 - 1
_SUMMARY_CHARACTERS = 200


def describe_conversation(totals: Json) -> Json:
    """Add the mode's description and the turn count: provider calls plus substitutions."""
    description = next((mode.description for mode in Mode if mode == totals["mode"]), None)
    return totals | {"turns": totals["calls"] + totals["substitutions"], "mode_words": description}


def list_calls(session: Session, totals: Json, before: int | None, limit: int) -> Json:
    """Return one page of provider calls, newest first, each with its number."""
    page, next_position = _read_page(session, totals, [_CALL], before, limit)
    newer_count = len(_list_positions(session, totals, [_CALL], before)) if before is not None else 0
    entries = []
    for index, stored in enumerate(page):
        payload = stored.record["payload"]
        entries.append({"call": totals["calls"] - newer_count - index, "usage": payload.get("usage")})
    return {"calls": entries, "next": next_position}


def get_timeline(session: Session, totals: Json, keys: Keys, kind: str, before: int | None, limit: int) -> Json:
    """Return one page of records, newest first, each with its turn number and a summary of its plan or step."""
    page, next_position = _read_page(session, totals, KINDS[kind], before, limit)
    turns = _compute_turn_numbers(session, totals, page[-1].position) if page else {}
    get_plan = cache(lambda digest: get_plan_details(session, keys, digest, with_evidence=False))
    entries = []
    for stored in page:
        record = stored.record
        digest = record["payload"].get("plan")
        entry = {"position": stored.position, "turn": turns.get(stored.position), "record": record}
        entries.append(entry | _get_plan_fields(record["payload"], get_plan(digest) if digest else None))
    return {"entries": entries, "next": next_position}


def _get_plan_fields(payload: Json, plan: Json | None) -> Json:
    if plan is None:
        return {"summary": None, "words": None, "state": None, "result": None}
    step: Json = next((step for step in plan["steps"] if step["step"] == payload.get("step")), {})
    rejection = plan["rejection"] or {}
    return {
        "summary": _summarize_arguments((step or plan)["arguments"]),
        "words": rejection.get("detail") or describe_reason(payload.get("reason") or step.get("reason")),
        "state": step.get("state"),
        "result": step.get("result"),
    }


def summarize_plan(plan: Json) -> Json:
    """Add a one-line summary to the plan and to each step."""
    steps = [step | {"summary": _summarize_arguments(step["arguments"])} for step in plan["steps"]]
    return plan | {"summary": _summarize_arguments(plan["arguments"]), "steps": steps}


def _summarize_arguments(arguments: Json | str | None) -> str | None:
    """Return the command or path argument, or else the first string argument, truncated."""
    if isinstance(arguments, dict):
        preferred = [arguments.get(name) for name in ("command", "cmd", "path", "file_path", "filePath")]
        arguments = next((value for value in (*preferred, *arguments.values()) if isinstance(value, str)), "")
    if arguments and len(arguments) > _SUMMARY_CHARACTERS:
        return arguments[:_SUMMARY_CHARACTERS] + "…"
    return arguments


def _build_event_clause(events: Sequence[str]) -> str:
    # The cast keeps the planner on the conversation's index.
    return f"FROM records WHERE conversation = ? AND event || '' IN ({','.join('?' * len(events))})"


def _read_page(
    session: Session, totals: Json, events: Sequence[str], before: int | None, limit: int
) -> tuple[list[StoredRecord], int | None]:
    query = f"SELECT position, line {_build_event_clause(events)} AND position < ? ORDER BY position DESC LIMIT ?"
    rows = session.execute(query, [totals["id"], *events, _MAX_POSITION if before is None else before, limit + 1])
    return [StoredRecord(*row) for row in rows[:limit]], rows[limit - 1][0] if len(rows) > limit else None


def _list_positions(session: Session, totals: Json, events: Sequence[str], since: int) -> list[int]:
    query = f"SELECT position {_build_event_clause(events)} AND position >= ? ORDER BY position DESC"
    return [position for (position,) in session.execute(query, [totals["id"], *events, since])]


def _compute_turn_numbers(session: Session, totals: Json, since: int) -> dict[int, int]:
    """Return turn numbers by record position, counting down from the last turn."""
    unserved = _find_unserved_positions(session, totals, since)
    turns = [
        position for position in _list_positions(session, totals, [_CALL, _SERVED], since) if position not in unserved
    ]
    return dict(zip(turns, count(describe_conversation(totals)["turns"], -1)))


def _find_unserved_positions(session: Session, totals: Json, since: int) -> set[int]:
    """Return the positions of substitutions that a `not-served` record cancels."""
    if not totals["uncertified"]:
        return set()
    query = f"SELECT position, line {_build_event_clause([_SERVED, _UNCERTIFIED])} AND position >= ?"
    rows = session.execute(query, [totals["id"], _SERVED, _UNCERTIFIED, since])
    payloads = {position: exact_json.loads(line)["payload"] for position, line in rows}
    unserved_ids = {payload["stepId"] for payload in payloads.values() if payload.get("reason") == "not-served"}
    return {position for position, payload in payloads.items() if payload["stepId"] in unserved_ids}
