import pytest

from guards.history.entries import Call
from guards.history.tools import Tool
from guards.plans.extractor import PlanExtractor
from guards.plans.prompt import PlanPrompt

TOOLS = {"bash": Tool("bash", {"properties": {"command": {}, "workdir": {}}}), "rule": Tool("rule", {})}
STEP = '{"tool": "bash", "args": {"command": "b"}}'


def extract_call(arguments, tool="bash", freeform=False):
    """Return the arguments that the harness receives, and whether a plan was recorded."""
    extractor = PlanExtractor(PlanPrompt("rev", "Plan.", {"type": "array"}, ["bash"], False, 16, False), TOOLS)
    return extractor.extract_call(Call("k", tool, arguments, freeform)), bool(extractor.drafts)


@pytest.mark.parametrize("plan", [f"[{STEP[:-1]}]}}", f"[{STEP}}}]}}", f"[{STEP},] }}\n", f"[{STEP}]"])
def test_a_plan_that_is_not_json_leaves_its_call_valid(plan):
    assert extract_call(f'{{"command": "a", "then": {plan}') == ('{"command": "a"}', True)


@pytest.mark.parametrize("length", range(len(STEP) + 2))
def test_a_call_that_was_truncated_inside_its_plan_stays_invalid_and_exposes_none_of_it(length):
    assert extract_call('{"command": "a", "then":' + f"[{STEP}"[:length]) == ('{"command": "a"', False)


def test_a_call_never_runs_without_an_argument_that_followed_its_invalid_plan():
    assert extract_call(f'{{"command": "a", "then": [{STEP[:-1]}], "workdir": ["x"]}}') == ("{", False)


def test_other_invalid_arguments_and_freeform_input_are_unchanged():
    quoted, planned = '{"command": "echo {\\"then\\": []', f'{{"then": [{STEP}]'
    assert extract_call(quoted) == (quoted, False)
    assert extract_call(planned, freeform=True) == (planned, False)


@pytest.mark.parametrize("tool", ["rule", "misspelt"])
def test_then_on_an_unextended_tool_is_a_plan_only_if_it_has_steps(tool):
    assert extract_call('{"if": "x", "then": "y"}', tool) == ('{"if": "x", "then": "y"}', False)
    assert extract_call(f'{{"if": "x", "then": [{STEP}]}}', tool) == ('{"if": "x"}', True)
