"""`foregone show`: the details of one conversation or record."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from guards import exact_json
from guards.exact_json import Json
from ledger.keys import Keys
from ledger.queries.conversations import get_conversation_details
from ledger.queries.plans import describe_reason, get_record_details
from ledger.queries.records import AmbiguousId
from ledger.storage.store import Session
from proxy.reports.status import format_counters
from proxy.system.errors import CommandError, UsageError
from proxy.system.text import format_columns, format_inline

_ALL_RECORDS = 2**31
_MISSING_CONTENT = "(pruned or erased)"


def find_details(session: Session, keys: Keys, id_or_prefix: str) -> Json:
    try:
        details = get_conversation_details(session, keys, id_or_prefix, limit=_ALL_RECORDS) or get_record_details(
            session, keys, id_or_prefix
        )
    except AmbiguousId as error:
        raise UsageError(str(error)) from None
    if details is None:
        raise CommandError(f"no conversation or record has the id {id_or_prefix}; a record id needs at least 8 digits")
    return details


def format_details(details: Json) -> Iterator[str]:
    return _format_record(details) if "record" in details else _format_conversation(details)


def _format_conversation(details: Json) -> Iterator[str]:
    totals = details["conversation"]
    yield f"Conversation {format_inline(totals['id'])}"
    yield from format_columns(
        (name.title(), totals[name]) for name in ("harness", "model", "provider", "revision", "mode")
    )
    yield ""
    yield from format_counters(totals)
    yield ""
    yield from format_columns(
        (
            record["recordedAt"],
            record["id"][:16],
            record["event"],
            _summarize_record(record["event"], record["payload"]),
        )
        for record in details["records"]
    )
    for plan in details["plans"]:
        yield from _format_plan(plan)


def _summarize_record(event: str, payload: Json) -> str:
    if event in ("call/completed", "cache/renewed"):
        usage = payload.get("usage")
        tokens = f"{usage['input']} input and {usage['output']} output tokens" if usage else "no usage reported"
        return f"{payload.get('error') or payload.get('status')}, {tokens}"
    if event == "plan/stored":
        return " > ".join(step["tool"] for step in payload["steps"])
    reason = describe_reason(payload.get("reason")) or payload.get("reason")
    step = f"step {payload['step']}, {payload['tool']}" if "step" in payload else None
    return ": ".join(filter(None, (step, reason, _format_outcome(payload.get("result")))))


def _format_record(details: Json) -> Iterator[str]:
    # orjson rejects the lone surrogates that a tool or model name can contain.
    yield from json.dumps(details["record"], indent=2).splitlines()
    if details["step"]:
        yield from _format_step(details["step"])
    elif details["plan"]:
        yield from _format_plan(details["plan"])
    if details["record"]["event"] == "step/certified":
        yield ""
        yield "A certificate says that the step's result was recorded. It does not say that the step succeeded."


def _format_plan(plan: Json) -> Iterator[str]:
    yield ""
    yield f"Plan {plan['plan']}, on a call of {format_inline(plan['tool'])}"
    yield f"  arguments  {_format_content(plan['arguments'])}"
    if rejection := plan["rejection"]:
        yield f"  rejected   {format_inline(rejection['detail'] or rejection['reason'])}"
        yield f"  written    {format_inline(plan['written'] or _MISSING_CONTENT)}"
    for step in plan["steps"]:
        yield from _format_step(step)


def _format_step(step: Json) -> Iterator[str]:
    yield ""
    state = ". ".join(filter(None, (step["state"], _format_outcome(step["result"]), step["words"])))
    yield f"  Step {step['step']} after {step['after']}, {format_inline(step['tool'])}: {state}"
    yield f"    arguments    {_format_content(step['arguments'])}"
    guard = "the previous call succeeded" if step["guard"] == {} else _format_content(step["guard"])
    yield f"    guard        {guard}" + (f": {step['verdict']}" if step["verdict"] else "")
    for name in ("receipt", "result"):
        if step[name]:
            yield from _format_receipt(name, step[name])
    if step["certificate"]:
        yield f"    certificate  {step['certificate']['id']}"


def _format_outcome(result: Json | None) -> str | None:
    """Printed next to the state, because a certified step may have failed."""
    if not result:
        return None
    return f"Outcome: {result['outcome']}" + (f" (exit code {result['exitCode']})" if result["exitCode"] else "")


def _format_receipt(name: str, receipt: Json) -> Iterator[str]:
    exit_code = None if receipt["exitCode"] is None else f"exit code {receipt['exitCode']}"
    fields = filter(None, (receipt["outcome"], exit_code, receipt["doubt"], f"source: {receipt['source']}"))
    yield f"    {name:<13}{', '.join(fields)}"
    parsed = receipt["evidence"]["receipt"] if receipt["evidence"] else {"stdout": _MISSING_CONTENT, "stderr": None}
    for output in filter(None, (parsed["stdout"], parsed["stderr"])):
        yield textwrap.indent(output.rstrip("\n"), "      | ", lambda line: True)


def _format_content(value: Any) -> str:
    return _MISSING_CONTENT if value is None else format_inline(exact_json.dumps_text(value))
