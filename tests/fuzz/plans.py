"""Any plan is either rejected with a reason, or is valid and round-trips through serialization."""

import json

from guards import exact_json
from guards.history.entries import Call
from guards.history.tools import Tool
from guards.plans.parsing import read_steps
from guards.plans.plan import Plan, Rejection
from guards.receipts.receipt import Outcome, Receipt

SCHEMA = {"properties": {"command": {"type": "string"}}, "required": ["command"], "additionalProperties": False}
TOOLS = {"bash": Tool("bash", SCHEMA), "patch": Tool("patch", None)}
CALL = Call("k", "bash", {"command": "a"})
GUARD = {"stdout_contains": ["x"], "stdout_lacks": "y", "stdout_equals": "z", "stderr_empty": True}
CANDIDATE = {"candidate_id": "A", "predecessor_id": "root", "tool": "bash", "arguments": {"command": "b"}}
PLANS = (
    [
        {"tool": "bash", "args": {"command": "b"}, "if": GUARD},
        {"tool": "patch", "args": "a", "after": 0, "if": {"return_code": 1}},
        {"tool": "bash", "args": {"command": "a"}, "if": {"json_equals": {"path": ["x", 0], "value": {"y": 1}}}},
    ],
    {
        "candidates": [
            CANDIDATE | {"guard": GUARD, "args_resolved": True},
            CANDIDATE | {"candidate_id": "B", "predecessor_id": "A", "arguments": {"command": "c"}},
            CANDIDATE | {"candidate_id": "C", "predecessor_id": "B", "dependency_ids": ["A"]},
        ]
    },
)
TOKENS = ("[", "]", "{", "}", '"', ",", "\\ud83d", "1e999", "9" * 30, '"\\ud83d":0,', '"then":[],', "[" * 2000, "null")


def check(choices):
    written = choices.mutate(choices.draw_element(PLANS))
    if choices.draw_integer(2):
        text = json.dumps(written)
        index = choices.draw_integer(len(text))
        written = text[:index] + choices.draw_text(TOKENS, 3) + text[index + choices.draw_integer(4) :]
    parsed = read_steps(written, CALL, TOOLS, 3)
    steps, rejection = ((), parsed) if isinstance(parsed, Rejection) else (parsed, None)

    assert len(steps) <= 3
    assert rejection is None or 0 < len(rejection.detail) <= 200
    for number, step in enumerate(steps, 1):
        predecessor = steps[step.after - 1] if step.after else CALL
        assert 0 <= step.after < step.number == number
        assert (step.tool, step.arguments) != (predecessor.tool, predecessor.arguments)
        assert isinstance(step.arguments if step.tool == "patch" else step.arguments["command"], str)
        assert step.guard.check(Receipt(Outcome.UNKNOWN, 0, "x")) != "pass"
        failed = Receipt(Outcome.FAILED, 1, '{"x":[{"y":1}]}', "")
        assert step.guard.check(failed) != "pass" or step.guard.return_code == 1
    text = exact_json.dumps_text(written)
    plan = Plan("bash", CALL.arguments, "argument", text, steps, rejection, (), "mark", "key", "model", 0, 0)
    assert Plan.from_bytes(plan.to_bytes()) == plan
