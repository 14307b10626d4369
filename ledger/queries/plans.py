"""A plan with the state of each step. Fields that require content are None once it is pruned or erased."""

from collections.abc import Iterator

from guards import exact_json
from guards.exact_json import Json
from guards.reasons import Deferral
from ledger.keys import Keys
from ledger.queries.records import find_record
from ledger.storage import tables
from ledger.storage.store import Session

_UNCERTIFIED_DESCRIPTIONS = {
    "call-changed": "The harness executed a call that differs from the served step.",
    "no-result": "The conversation continued without the step's result.",
    "not-served": "The record was not durable within store_timeout, so the step was never served.",
}

# Only a harness that retries indefinitely approaches this limit.
_MAX_RECORDS = 300
_STATES = {
    "step/certified": "certified",
    "step/uncertified": "uncertified",
    "step/substituted": "awaiting",
    "step/deferred": "deferred",
}


def get_plan_details(session: Session, keys: Keys, digest: str, *, with_evidence: bool = True) -> Json | None:
    """Return the plan with `digest`. `with_evidence` includes complete tool results, which can be large."""
    rows = session.execute("SELECT line FROM records WHERE plan = ? ORDER BY position LIMIT ?", [digest, _MAX_RECORDS])
    if not (records := [exact_json.loads(line) for (line,) in rows]):
        return None
    digests = (
        {name for record in records for name in iter_content_digests(record["payload"])} if with_evidence else {digest}
    )
    contents = {name: exact_json.loads(data) for name, data in tables.load_contents(session, keys, digests).items()}
    origin = next((record for record in records if record["event"].startswith("plan/")), records[0])
    payload, stored = origin["payload"], contents.get(digest, {})
    is_rejected = origin["event"] == "plan/rejected"
    return {
        "plan": digest,
        "record": origin["id"],
        "recorded_at": origin["recordedAt"],
        "conversation": payload.get("conversation"),
        "tool": payload.get("tool"),
        "channel": payload.get("channel"),
        "has_content": digest in contents,
        "arguments": stored.get("arguments"),
        "written": stored.get("written"),
        "rejection": stored.get("rejection")
        or ({"reason": payload["reason"], "detail": None} if is_rejected else None),
        "steps": [_describe_step(step, records, contents) for step in stored.get("steps") or payload.get("steps", [])],
    }


def iter_content_digests(payload: Json) -> Iterator[str]:
    if plan := payload.get("plan"):
        yield plan
        yield from (receipt["content"] for receipt in list_receipts(payload))


def list_receipts(payload: Json) -> list[Json]:
    return list(filter(None, (payload.get("receipt"), payload.get("result"), *payload.get("siblings", []))))


def _describe_step(step: Json, records: list[Json], contents: dict[str, Json]) -> Json:
    """Describe one step. Its `state` is certified, uncertified, awaiting, deferred or not-reached."""
    step_records = {
        record["event"]: record for record in reversed(records) if record["payload"].get("step") == step["step"]
    }
    event = next((event for event in _STATES if event in step_records), None)
    latest = step_records[event]["payload"] if event else {}
    decision = (step_records.get("step/substituted") or step_records.get("step/deferred") or {}).get("payload", {})
    return {
        "step": step["step"],
        "after": step["after"],
        "tool": step["tool"],
        "arguments": step.get("args"),
        "guard": step.get("if"),
        "state": _STATES[event] if event else "not-reached",
        "verdict": decision.get("verdict"),
        "reason": latest.get("reason"),
        "words": describe_reason(latest.get("reason")),
        "receipt": _with_evidence(decision.get("receipt"), contents),
        "result": _with_evidence(latest.get("result"), contents),
        "substitution": step_records.get("step/substituted"),
        "certificate": step_records.get("step/certified"),
    }


def _with_evidence(receipt: Json | None, contents: dict[str, Json]) -> Json | None:
    return receipt and receipt | {"evidence": contents.get(receipt["content"])}


def describe_reason(reason: str | None) -> str | None:
    """Return the description of a deferral's or an uncertified step's `reason`."""
    return next(
        (deferral.description for deferral in Deferral if deferral == reason),
        _UNCERTIFIED_DESCRIPTIONS.get(reason or ""),
    )


def get_record_details(session: Session, keys: Keys, id_or_prefix: str) -> Json | None:
    """Return a record with the plan and step that it references. Raise AmbiguousId if several ids match."""
    if (stored_record := find_record(session, id_or_prefix)) is None:
        return None
    payload = stored_record.record["payload"]
    plan = get_plan_details(session, keys, payload["plan"]) if payload.get("plan") else None
    step = next((step for step in plan["steps"] if step["step"] == payload.get("step")), None) if plan else None
    return {"position": stored_record.position, "record": stored_record.record, "plan": plan, "step": step}
