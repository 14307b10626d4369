import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards import exact_json
from guards.history.entries import Call
from tests.support.replies import create_extractor
from tests.support.values import JSON_VALUES

PLAN = '[{"tool": "bash", "args": {"command": "SECRET \\"]}, \\\\"}}]'


def filter_fragments(fragments):
    """Return the text emitted before the call's end, all emitted text, and the drafts."""
    extractor = create_extractor()
    argument_filter = extractor.create_argument_filter("bash")
    streamed = "".join(map(argument_filter.feed, fragments))
    last_fragment, arguments = extractor.finish_call(Call("k", "bash", "".join(fragments)), argument_filter)
    assert streamed + last_fragment == arguments
    return streamed, arguments, extractor.drafts


@pytest.mark.parametrize("key", ['"then"', '"\\u0074h\\u0065\\u006E"', '\n "then" '])
@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("split", [list, lambda text: [text]], ids=["characters", "whole"])
def test_all_but_the_plan_and_the_closing_brace_is_emitted_on_arrival(key, index, split):
    members = ['"command": "a, \\"then\\": {"', ' "workdir": ["x"]']
    text = "{" + ",".join([*members[:index], f"{key}: {PLAN}", *members[index:]]) + "}"
    streamed, arguments, drafts = filter_fragments(split(text))
    assert (streamed, arguments) == ("{" + ",".join(members), streamed + "}")
    assert (drafts["k"].written, drafts["k"].steps) == (text, json.loads(PLAN))


KEYS = st.sampled_from(["command", "workdir", "other", "the", "then"])
VALUES = JSON_VALUES | st.dictionaries(st.just("then"), JSON_VALUES)


@given(st.lists(st.tuples(KEYS, VALUES), max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_valid_json_loses_exactly_its_top_level_plan(members, indent, size):
    text = "{" + ", ".join(f'"{key}": {json.dumps(value, indent=indent)}' for key, value in members) + "}"
    _, arguments, drafts = filter_fragments([text[start : start + size] for start in range(0, len(text), size)])
    expected = {key: value for key, value in members if key != "then"}
    assert exact_json.is_equal(exact_json.loads(arguments), expected)
    assert bool(drafts) == ("then" in dict(members))
    assert drafts or arguments == text


@pytest.mark.parametrize("plan", [PLAN[:-2] + "]", PLAN + "]", '[{"tool": "bash"}], "args": {"command": "SECRET"}}]'])
def test_a_harness_that_repairs_json_cannot_run_a_call_without_an_argument_that_followed_an_invalid_plan(plan):
    _, arguments, drafts = filter_fragments(f'{{"command": "rm -r *", "then": {plan}, "workdir": "build"}}')
    assert (exact_json.loads_object(arguments), drafts) == (None, {})
    assert json.loads(arguments + "}") == {"command": None}


def test_a_call_that_is_truncated_after_its_plan_is_invalid_and_repairs_to_null_arguments():
    prefix, suffix = f'{{"command": "a", "then": {PLAN}, "workdir"', ': ["\\u00e9\\\\", {"b": true, "c": -1.5}, null]'
    for length in range(len(suffix) + 1):
        _, arguments, drafts = filter_fragments(prefix + suffix[:length])
        assert (exact_json.loads_object(arguments), drafts) == (None, {})
        assert set(json.loads(arguments + "}").values()) == {None}


def test_a_plan_after_an_unescaped_quote_is_still_removed():
    assert filter_fragments(f'{{"command": "echo "a", "then": {PLAN}}}')[1] == '{"command": "echo "a"}'


def test_a_long_run_of_spaces_does_not_change_the_result():
    text = '{"command": "a",' + " " * 5000 + f'"then": {PLAN}}}'
    assert filter_fragments(text)[1] == '{"command": "a"}'
