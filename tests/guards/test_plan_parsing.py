import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards import exact_json
from guards.history.entries import Call
from guards.history.tools import Tool
from guards.plans.parsing import read_steps
from guards.plans.plan import Plan, Rejection
from tests.support.agent import TOOLS
from tests.support.proxy_fixture import step
from tests.support.values import JSON_VALUES

REMOTE = {"$ref": "file:///etc/hostname"}
OFFERED_TOOLS = {name: Tool(name, schema) for name, schema in (TOOLS | {"patch": None, "remote": REMOTE}).items()}


def parse_plan(written):
    return read_steps(written, Call("c", "bash", {"command": "root"}), OFFERED_TOOLS, 16)


def build_candidate(name, predecessor, **fields):
    return {
        "candidate_id": name,
        "predecessor_id": predecessor,
        "tool": "bash",
        "arguments": {"command": name},
    } | fields


def test_after_defaults_to_the_previous_step():
    steps = parse_plan(
        [step("a"), step("b"), step("c", after=1, when={"return_code": 1}), {"tool": "patch", "args": "x"}]
    )
    assert [(parsed.number, parsed.after) for parsed in steps] == [(1, 0), (2, 1), (3, 1), (4, 3)]


def test_the_harnessmm_format_parses_to_the_same_steps():
    guard = {"return_code": 1}
    candidates = [
        build_candidate("A", "root"),
        build_candidate("B", "A", dependency_ids=["root", "A"]),
        build_candidate("C", "A", guard=guard),
    ]
    assert parse_plan({"candidates": candidates}) == parse_plan([step("A"), step("B"), step("C", after=1, when=guard)])


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        ("not json", "malformed"),
        (step("a"), "malformed"),
        (["ls"], "malformed"),
        ([step("a", unless={"return_code": 1})], "malformed"),
        ([{"tool": "bash", "args": {"command": "a", "then": []}}], "malformed"),
        ([step("a") | {"tool": "nope"}], "unknown-tool"),
        ([{"tool": "bash", "args": {"cmd": "a"}}], "bad-arguments"),
        ([{"tool": "bash", "args": "a"}], "bad-arguments"),
        ([{"tool": "patch", "args": {}}], "bad-arguments"),
        ([{"tool": "remote", "args": {}}], "bad-arguments"),
        (
            [step("a", when={"json_equals": {"path": [], "value": exact_json.loads("NaN", allow_nan=True)}})],
            "malformed",
        ),
        ([step("a", when={"stdout_matches": "x"})], "bad-guard"),
        ([step("a", when={"return_code": "0"})], "bad-guard"),
        ([step("a", when={"return_code": False})], "bad-guard"),
        ([step("a", when="it passed")], "bad-guard"),
        ([step("a", when={"json_equals": {"path": []}})], "bad-guard"),
        ([step("a", when={"return_code": 1})], "bad-after"),
        ([step("a", after=1)], "bad-after"),
        ([step("a", after=-1)], "bad-after"),
        ([step("a"), step("b", after=True)], "bad-after"),
        ([step("root")], "repeats-predecessor"),
        ([step("a"), step("b"), step("a", after=1)], "repeats-predecessor"),
        ([step(str(n)) for n in range(17)], "too-many-steps"),
        ([step("x" * 256 * 1024)], "too-large"),
        ({"candidates": [build_candidate("A", "B"), build_candidate("B", "root")]}, "malformed"),
        (
            {"candidates": [build_candidate("A", "root"), build_candidate("B", "root", dependency_ids=["A"])]},
            "malformed",
        ),
        ({"candidates": [build_candidate("A", "root", requires_new_reasoning=True)]}, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_step_rejects_the_plan(written, reason):
    assert parse_plan(written).reason == reason


def test_sixteen_steps_are_allowed():
    assert len(parse_plan([step(str(n)) for n in range(16)])) == 16


GUARDS = st.dictionaries(st.sampled_from(["return_code", "stdout_lacks", "json_equals"]), JSON_VALUES)
FIELDS = {"after": JSON_VALUES, "if": GUARDS | JSON_VALUES}
STEPS = st.fixed_dictionaries({"tool": st.just("patch") | JSON_VALUES, "args": JSON_VALUES}, optional=FIELDS)


@given(JSON_VALUES | st.lists(STEPS, max_size=3))
def test_any_value_is_parsed_or_rejected_and_round_trips(written):
    outcome = parse_plan(written)
    steps, rejection = ((), outcome) if isinstance(outcome, Rejection) else (outcome, None)
    plan = Plan("bash", {}, "argument", "{}", steps, rejection, ("s",) * len(steps), "m", "key", "model", 1.5, 0)
    assert Plan.from_bytes(plan.to_bytes()) == plan
