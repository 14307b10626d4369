"""Text output for cycles, probes and revisions. `status` imports this module, so it must not import SciPy."""

from collections.abc import Iterator

from guards.exact_json import Json
from proxy.system.text import format_columns

_PLOT_HALF_WIDTH = 20
_SIGNED_PROFILE_NOTE = (
    "The agent ran with the profile `signed`, so this result applies only under `foregone exec`. For `serve`, set"
    " `harness` in the spec to the profile that it uses there."
)

_REASON_DESCRIPTIONS = {
    "out-of-tokens": "The token budget is exhausted.",
    "no-pairs": "No valid pairs: the edit changes nothing or does not apply to a proxy, or all pairs are invalid.",
    "mixed-token-sources": "Some token counts were measured and some estimated, so they cannot be compared.",
    "harm": "The candidate succeeds less often.",
    "parent-changed": "Another revision became active while the cycle ran.",
    "too-few-pairs": "Too few pairs are valid to rule out a loss as large as the margin.",
    "no-success": "The candidate succeeded in no task, so its cost is irrelevant. Check the tasks' `accept` commands.",
    "margin-not-shown": "A loss of success as large as the margin is not ruled out.",
    "no-gain-shown": "Success holds, but neither lower cost nor higher success is shown.",
    "total-cost-rose": "A typical task is cheaper, but the total cost rose.",
    "higher-success": "The candidate succeeds more often.",
    "lower-cost": "Success holds, and the cost is lower.",
}


def describe_outcome(cycle: Json) -> str:
    if (ending := cycle["ending"]) is None:
        return "unfinished"
    if ending["event"] == "compose/rejected" and ending["reason"] == "observe-only":
        return f"observe-only (verdict: {ending['gate']['verdict']})"
    outcomes = {"compose/applied": "applied", "probe/completed": "probed", "propose/failed": "propose/failed"}
    return outcomes.get(ending["event"]) or str(ending["reason"])


def explain_cycle(cycle: Json) -> Json:
    """Add `outcome`, `evidence` (the gate's report or a probe's comparison) and `words` (its description)."""
    ending = cycle["ending"] or {}
    evidence = ending.get("gate") or ending.get("comparison")
    return cycle | {
        "outcome": describe_outcome(cycle),
        "evidence": evidence,
        "words": _REASON_DESCRIPTIONS.get(evidence["why"]) if evidence else None,
    }


def format_cycle(cycle: Json) -> Iterator[str]:
    """Format the result of `explain_cycle` for a cycle that has ended."""
    ending, evidence = cycle["ending"], cycle["evidence"] or {}
    yield f"{cycle['id']}: {cycle['outcome']}. {cycle['words'] or ''}".rstrip()
    yield from format_columns(
        [(name, value) for name, value in _get_summary_fields(cycle, ending, evidence).items() if value], "  "
    )
    for candidate in cycle["candidates"] or []:
        name, edit = candidate["candidateId"], candidate["edit"]
        yield from ["", f"{name} ({candidate['candidateType']}): {edit['operation']} in {edit['component']}"]
        yield from (f"  | {line}" for line in edit["content"].splitlines())
        yield from _format_comparison("Validation", evidence["validation"].get(name))
        yield from _format_comparison("Test", evidence["test"] if name == evidence["picked"] else None)
    if cycle["kind"] == "probe":
        yield from _format_comparison("Candidate against control", evidence["test"])
    if ending.get("candidateMetrics") and evidence["test"]:
        yield from ["", *format_columns(_format_means(ending["baselineMetrics"], ending["candidateMetrics"]), "  ")]
    if ending["harness"] == "signed":
        yield from ["", _SIGNED_PROFILE_NOTE]
    if cycle["state"] == "held":
        yield from ["", "Nothing was applied. The same command with --apply applies it, without new attempts."]


def _get_summary_fields(cycle: Json, ending: Json, evidence: Json) -> Json:
    return {
        "Error": ending["event"] == "propose/failed" and f"{ending['reason']}: {cycle['error']}",
        "Scope": _format_scope(ending)
        if ending["harness"]
        else evidence and "no request was in planning mode; see `status`",
        "Revision": ending.get("revision") and f"{ending['revision']}, replacing {ending['parentRevision']}",
        "Margin": evidence and f"{evidence['margin']:.0%}, tested at a level of {evidence['level']:.2%}",
        "Invalid pairs": evidence.get("voidPairs"),
        "Spent": "{attempts:,} attempts, {tokens:,} tokens, price {price:,.0f}".format_map(cycle["spent"]),
        "Break-even after": evidence.get("verdict") == "apply"
        and (tasks := evidence["breakEvenTasks"])
        and f"{tasks:,} tasks",
        "Record": ending["record"],
    }


def _format_comparison(title: str, comparison: Json | None) -> Iterator[str]:
    if comparison:
        success = "higher" if comparison["succeedsMore"] else "lower" if comparison["harmful"] else None
        margin_status = "within the margin" if comparison["withinMargin"] else "the margin is not ruled out"
        yield f"  {title}: {comparison['pairs']} pairs, {comparison['gains']} gained, {comparison['losses']} lost"
        yield f"    success {_format_interval(comparison['success'])}: {success or margin_status}"
        if comparison["cost"]:
            yield f"    cost    {_format_interval(comparison['cost'])}: {_describe_cost(comparison)}"


def _describe_cost(comparison: Json) -> str:
    """Report the total too: the interval is of a geometric mean, which is insensitive to a few expensive tasks."""
    typical = f"{'lower' if comparison['cheaper'] else 'not shown to be lower'} for a typical task"
    if not comparison["controlPrice"]:
        return typical
    return f"{typical}; the total changed by {comparison['candidatePrice'] / comparison['controlPrice'] - 1:+.1%}"


def _format_interval(interval: Json) -> str:
    return "{estimate:+.1%} ({low:+.1%} to {high:+.1%})".format_map(interval)


def _format_means(control: Json, candidate: Json) -> Iterator[tuple[str, str, str]]:
    yield "MEAN PER TASK", "CONTROL", "CANDIDATE"
    rows = {
        "Success": "{completion:.1%}",
        "Provider calls": "{stepCount:,.1f}",
        "Failed tool calls": "{toolFailures:,.1f}",
        f"Tokens, {control['tokenCostSource']}": "{tokenCost:,.0f}",
        "Of those, cached": "{cachedTokens:,.0f}",
        "Price": "{price:,.0f}",
        "Milliseconds": "{durationMs:,.0f}",
    }
    yield from ((name, template.format_map(control), template.format_map(candidate)) for name, template in rows.items())
    if "usd" in control:  # Version 0.1.0 did not record it.
        yield "Dollars, at list prices", _format_usd(control), _format_usd(candidate)


def _format_usd(means: Json) -> str:
    if means["usd"] is not None:
        return f"${means['usd']:,.4f}"
    return "unpriced" if means["tokenCostSource"] == "measured" else "no usage reported"


def _format_scope(row: Json) -> str:
    return f"{row['harness']} with {row['model']}" + (f" in {row['project']}" if row["project"] else "")


def format_revisions(revisions: list[Json], indent: str = "") -> Iterator[str]:
    rows = [(row["id"], row["state"], row["applied_at"], row["parent"], _format_scope(row)) for row in revisions]
    yield from format_columns([("ID", "STATE", "APPLIED", "PARENT", "SCOPE"), *rows], indent)


def format_status(overview: Json) -> Iterator[str]:
    counts = overview["counts"]
    if counts["cycles"]:
        yield f"Cycles and probes: {counts['cycles']:,}"
        for cycle in map(explain_cycle, overview["cycles"]):
            yield f"  {cycle['id']}  {cycle['startedAt']}  {cycle['outcome']}"
            if cycle["evidence"] and (test := cycle["evidence"]["test"]):
                changes = [name for name in ("success", "cost") if test[name]]
                yield from format_columns(
                    [(name, _plot_interval(test[name]), _format_interval(test[name])) for name in changes], "    "
                )
    if counts["revisions"]:
        yield f"Revisions: {counts['revisions']:,}"
        yield from format_revisions(overview["revisions"], "  ")
    if counts["experiences"]:
        yield f"Experiences: {counts['experiences']:,}"
        names = ("id", "confidence", "adoption", "component")
        yield from format_columns([(*map(row.get, names), _format_scope(row)) for row in overview["experiences"]], "  ")


def _plot_interval(interval: Json) -> str:
    """Plot an interval on an axis from -100% to +100%, with a bar at zero."""
    low, estimate, high = (
        round(_PLOT_HALF_WIDTH * (1 + min(1, interval[name]))) for name in ("low", "estimate", "high")
    )
    cells = ["-" if low <= index <= high else " " for index in range(2 * _PLOT_HALF_WIDTH + 1)]
    cells[_PLOT_HALF_WIDTH] = "|"
    cells[estimate] = "o"
    return f"[{''.join(cells)}]"
