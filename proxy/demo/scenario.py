"""The demo's project with its failing test, and the scripted model's turns."""

import shlex
import sys
from pathlib import Path

from guards import fast_json
from guards.exact_json import Json
from proxy.demo.scripted import ReceivedRequest, ScriptedTurn, ToolCall

TASK = "The test fails. Fix it, and note the fix in the changelog."
FILES = {
    "stats.py": """\
def median(values):
    middle = len(values) // 2
    return values[middle]
""",
    "test_stats.py": """\
import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_median(self):
        self.assertEqual(median([3, 1, 2]), 2)
        self.assertEqual(median([1, 2, 3, 4]), 2.5)
""",
}
TEST_COMMAND = f"{shlex.quote(Path(sys.executable).name)} -B -m unittest"

_TEST = ToolCall("bash", {"command": TEST_COMMAND})
_SORT = ToolCall(
    "edit", {"path": "stats.py", "old": "    middle =", "new": "    values = sorted(values)\n    middle ="}
)
_AVERAGE = ToolCall(
    "edit", {"path": "stats.py", "old": "values[middle]", "new": "(values[middle] + values[~middle]) / 2"}
)
_WRITE_CHANGELOG = ToolCall("write", {"path": "CHANGELOG", "content": "Fixed median().\n"})
_READ = ToolCall("bash", {"command": "cat stats.py test_stats.py"})
_DONE = ScriptedTurn("The test passes.")


def _build_planning_turn(text: str, first: ToolCall, *later_calls: ToolCall) -> ScriptedTurn:
    steps = [{"tool": call.tool, "args": call.arguments} for call in later_calls]
    return ScriptedTurn(text, [ToolCall(first.tool, fast_json.loads(first.text) | {"then": steps})])


_READ_TURN = ScriptedTurn("Let me read the code.", [_READ])
_SORT_TEXT = "The values are never sorted."
_AVERAGE_TEXT = "An even count needs the mean of two values."

# Sorting is an incomplete fix, so the first test run fails and the changelog step is deferred.
_TURNS_WITHOUT_PLANS = [
    _READ_TURN,
    ScriptedTurn(_SORT_TEXT, [_SORT]),
    ScriptedTurn(calls=[_TEST]),
    ScriptedTurn(_AVERAGE_TEXT, [_AVERAGE]),
    ScriptedTurn(calls=[_TEST]),
    ScriptedTurn(calls=[_WRITE_CHANGELOG]),
    _DONE,
]
_TURNS_WITH_PLANS = [
    _READ_TURN,
    _build_planning_turn(_SORT_TEXT, _SORT, _TEST, _WRITE_CHANGELOG),
    _build_planning_turn(_AVERAGE_TEXT, _AVERAGE, _TEST, _WRITE_CHANGELOG),
    _DONE,
]


def select_turn(request: ReceivedRequest) -> ScriptedTurn:
    """Return the next turn. It has a plan only if the request's tools have the `then` argument."""
    has_plan_argument = "then" in (request.tools["edit"] or {})["properties"]
    return (_TURNS_WITH_PLANS if has_plan_argument else _TURNS_WITHOUT_PLANS)[request.turns]


def extract_steps(turn: ScriptedTurn) -> list[Json]:
    return [step for call in turn.calls for step in fast_json.loads(call.text).get("then", [])]
