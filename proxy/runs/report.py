"""Formatting runs for a terminal."""

from collections.abc import Iterator
from datetime import datetime

from guards import exact_json
from guards.exact_json import Json
from proxy.system.text import escape_json, format_columns, format_inline, print_lines

_STATE_HINTS = {
    "verified": "The candidate is not written back. Preview that with: foregone runs integrate {id} --preview",
    "paused": "Resume it with: foregone runs resume {id}",
    "blocked": "Inspect the attempt's files, then discard the attempt with: foregone runs resolve {id}",
    "conflict": "Your files are unchanged. Compare with: foregone runs integrate {id} --preview",
}
_BUDGET_HINT = "Raise the budget with: foregone runs budget {id} --attempts N --tokens N"
_EVENT_TEMPLATES = {
    "run/attempt-started": "attempt {number} started ({role}): {attempt}",
    "run/attempt-ended": "attempt ended: {ending}, exit code {exitCode}, calls {calls}, tokens {tokens}",
    "run/frozen": "candidate frozen, changed files: {changes}",
    "run/reviewed": "reviewed: {passed} passed, {failed} failed",
    "run/write-back-started": "writing back, files: {files}",
    "run/delayed": "an effect failed; retrying in {seconds} s",
}


def print_summary(run: Json, as_json: bool) -> None:
    print_lines([escape_json(exact_json.dumps_text(run))] if as_json else format_summary(run))


def format_summary(run: Json) -> Iterator[str]:
    yield f"{run['id']} is {run['state']}{', and pauses when its attempt ends' if run['draining'] else ''}"
    for reason in run["reasons"]:
        first_line, *other_lines = reason["detail"].splitlines() or [""]
        yield f"  {reason['code']}: {first_line}"
        yield from (f"    | {line}" for line in other_lines)
    yield format_budget(run["budget"])
    if any(reason["code"] == "budget-empty" for reason in run["reasons"]):
        yield _BUDGET_HINT.format(id=run["id"])
    if hint := _STATE_HINTS.get(run["state"]):
        yield hint.format(id=run["id"])


def format_budget(budget: Json) -> str:
    token_limit = f" of {budget['tokens']:,}" if budget["tokens"] else ""
    return "Spent {spent_attempts} of {attempts} attempts and {spent_tokens:,}{} tokens".format(token_limit, **budget)


def format_record(record: Json) -> str:
    event, payload = record["event"], record["payload"]
    template = _EVENT_TEMPLATES.get(event, event.removeprefix("run/").replace("-", " "))
    message = template.format_map({name: format_inline(value) for name, value in payload.items()})
    reasons = f": {', '.join(payload['reasons'])}" if payload.get("reasons") else ""
    return f"{datetime.fromisoformat(record['recordedAt']).astimezone():%H:%M:%S} {payload['run']} {message}{reasons}"


def format_run_list(page: Json) -> Iterator[str]:
    rows = [
        (run["id"], run["state"], run["created_at"][:19], run["budget"]["spent_tokens"], run["title"])
        for run in page["runs"]
    ]
    yield from format_columns([("RUN", "STATE", "CREATED (UTC)", "TOKENS", "TASK"), *rows]) if rows else ["No runs."]
    yield from _format_next_page(page, "--before")


def format_run_details(run: Json) -> Iterator[str]:
    yield from format_summary(run)
    if run["unattended"]:
        yield f"No local process is executing it. {_STATE_HINTS['paused'].format(id=run['id'])}"
    rows = [("Task", run["title"]), ("Project", run["project"]), ("Revision", run["revision"])]
    chain = ", ".join(f"{member['id']} ({member['state']})" for member in run["chain"])
    yield from ["", *format_columns([*rows, ("Chain", chain), ("Files", run["directory"])])]
    for attempt in run["attempts"]:
        yield from ["", f"{attempt['id']} ({attempt['role']}, spec {attempt['edition']})"]
        yield from format_columns(_iter_attempt_rows(attempt), "  ")


def format_changes(page: Json) -> Iterator[str]:
    rows = [
        (row.get("action", row["kind"]), row["path"], "" if row["in_scope"] else "(out of scope)")
        for row in page["changes"]
    ]
    yield from format_columns(rows)
    yield f"Changed files: {page['total']:,}" + (f"; conflicts: {page['conflicts']:,}" if "conflicts" in page else "")
    yield from _format_next_page(page, "--offset")


def format_artifact(page: Json) -> Iterator[str]:
    yield page["text"].removesuffix("\n")
    yield from _format_next_page(page, "--offset")


def _iter_attempt_rows(attempt: Json) -> Iterator[tuple[str, object]]:
    ending = attempt["ending"]
    yield "Ended", f"{ending}, exit code {format_inline(attempt['exit_code'])}" if ending else "not yet"
    yield from ((name.capitalize().replace("_", " "), count) for name, count in attempt["metered"].items() if count)
    if attempt["refused_for"] is not None:
        yield "Gate", ", ".join(attempt["refused_for"]) or "passed"
    yield from (("Conversation", conversation) for conversation in attempt["conversations"])
    yield from (("Artifact", f"{attempt['id']}/{name}") for name in attempt["artifacts"])


def _format_next_page(page: Json, option: str) -> Iterator[str]:
    if page["next"] is not None:
        yield f"Next page: {option} {page['next']}"
