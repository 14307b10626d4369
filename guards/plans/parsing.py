"""Parsing the steps that a model wrote. One invalid step rejects the whole plan."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments, Call
from guards.history.tools import PLAN_ARGUMENT, Tool
from guards.plans.guard import Guard
from guards.plans.plan import MAX_PLAN_BYTES, Rejection, Step

_STEP_KEYS = {"tool", "args", "if", "after"}
_MAX_DETAIL_LENGTH = 200

# With any of these values, a HarnessMM candidate declares that it is not ready to run.
_NOT_READY_FLAGS = {
    "args_resolved": False,
    "requires_new_reasoning": True,
    "depends_only_on_public_receipt": False,
    "native_action_is_literal": False,
}


class _InvalidPlan(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        self.rejection = Rejection(reason, detail[:_MAX_DETAIL_LENGTH])


def read_steps(source: Any, call: Call, tools: Mapping[str, Tool], max_steps: int) -> tuple[Step, ...] | Rejection:
    """`source` is the value of `then`, or the text inside the tag. `call` is the call that contained it."""
    steps: list[Step] = []
    try:
        for number, fields in enumerate(_decode_steps(source, max_steps), 1):
            step = _read_step(number, fields, tools)
            predecessor = steps[step.after - 1] if step.after else call
            if predecessor.tool == step.tool and exact_json.is_equal(predecessor.arguments, step.arguments):
                raise _InvalidPlan("repeats-predecessor", f"step {number} repeats the call before it")
            steps.append(step)
            if not exact_json.is_storable(fields):
                raise _InvalidPlan("malformed", f"step {number} has NaN or Infinity, or is nested too deeply")
    except _InvalidPlan as error:
        return error.rejection
    except RecursionError:
        return Rejection("malformed", "it is nested too deeply")
    return tuple(steps)


def _decode_steps(source: Any, max_steps: int) -> list[Any]:
    if len(exact_json.dumps(source)) > MAX_PLAN_BYTES:
        raise _InvalidPlan("too-large", f"it is over {MAX_PLAN_BYTES // 1024} KiB")
    if isinstance(source, str):
        try:
            source = exact_json.loads(source.strip() or "[]")
        except exact_json.InvalidJson:
            raise _InvalidPlan("malformed", "it is not JSON") from None
    if source is None:
        return []
    is_harnessmm = isinstance(source, dict) and "candidates" in source
    entries = source["candidates"] if is_harnessmm else source
    if not isinstance(entries, list) or not all(isinstance(step, dict) for step in entries):
        raise _InvalidPlan("malformed", "it must be a list of objects")
    if len(entries) > max_steps:
        raise _InvalidPlan("too-many-steps", f"it has over {max_steps} steps")
    return _convert_candidates(entries) if is_harnessmm else entries


def _convert_candidates(candidates: list[Json]) -> list[Json]:
    """Convert HarnessMM's candidates to step objects."""
    numbers = {"root": 0}
    ancestors = {"root": {"root"}}
    steps = []
    for number, candidate in enumerate(candidates, 1):
        name, parent = candidate.get("candidate_id"), candidate.get("predecessor_id")
        if not isinstance(name, str) or name in numbers or not isinstance(parent, str) or parent not in numbers:
            raise _InvalidPlan("malformed", f"step {number} needs a new candidate_id and an earlier predecessor_id")
        dependencies = candidate.get("dependency_ids") or []
        if not isinstance(dependencies, list) or not all(
            isinstance(dependency, str) and dependency in ancestors[parent] for dependency in dependencies
        ):
            raise _InvalidPlan("malformed", f"step {number} depends on a step that does not lead to it")
        if any(candidate.get(flag) is value for flag, value in _NOT_READY_FLAGS.items()):
            raise _InvalidPlan("malformed", f"step {number} says that it is not final")
        numbers[name], ancestors[name] = number, ancestors[parent] | {name}
        fields = {"tool": candidate.get("tool"), "args": candidate.get("arguments"), "if": candidate.get("guard")}
        steps.append(fields | {"after": numbers[parent]})
    return steps


def _read_step(number: int, fields: Json, tools: Mapping[str, Tool]) -> Step:
    # An unknown key may be a misspelt guard, and a step must never run without its guard.
    if unknown := fields.keys() - _STEP_KEYS:
        raise _InvalidPlan("malformed", f"step {number} has the unknown key {min(unknown)!r}")
    name = fields.get("tool")
    if not isinstance(name, str) or name not in tools:
        raise _InvalidPlan("unknown-tool", f"step {number} names the unknown tool {name!r}")
    guard = _read_guard(number, fields.get("if"))
    after = fields.get("after")
    if after is None and guard.return_code:
        raise _InvalidPlan("bad-after", f"step {number} has a non-zero return_code, so it needs `after`")
    if after is not None and (type(after) is not int or not 0 <= after < number):
        raise _InvalidPlan("bad-after", f"the `after` of step {number} must be an earlier step's number, or 0")
    arguments = _read_arguments(number, fields.get("args", {}), tools[name])
    return Step(number, number - 1 if after is None else after, name, arguments, guard)


def _read_guard(number: int, source: Any) -> Guard:
    try:
        return Guard.model_validate({} if source is None else source)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = first_error["loc"][0] if first_error["loc"] else "if"
        problem = "an unknown key" if first_error["type"] == "extra_forbidden" else "a wrong value for"
        raise _InvalidPlan("bad-guard", f"the guard of step {number} has {problem} {key!r}") from None


def _read_arguments(number: int, arguments: Arguments, tool: Tool) -> Arguments:
    if isinstance(arguments, dict) and PLAN_ARGUMENT in arguments and not tool.owns_plan_argument:
        raise _InvalidPlan("malformed", f"step {number} has a `then` of its own; write one flat list")
    if violation := tool.validate_arguments(arguments):
        raise _InvalidPlan("bad-arguments", f"step {number} does not fit {tool.name}: {violation}")
    return arguments
