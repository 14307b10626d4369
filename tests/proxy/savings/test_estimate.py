import json
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from proxy.savings.estimate import estimate_savings
from proxy.state.settings import Settings
from tests.support.ledgers import run_foregone

SYSTEM = {"role": "system", "content": "You fix code. " * 2000}


def build_conversation(*turns, failed=(), tool="bash", argument="command", output="ok", **fields):
    """A turn is a command, or several. All but the first are marked, and the last turn is an answer."""
    messages = [SYSTEM, {"role": "user", "content": "Fix it."}]
    for index, turn in enumerate(turns):
        commands = {
            f"call_{index}_{offset}": command
            for offset, command in enumerate([turn] if isinstance(turn, str) else turn)
        }
        functions = {
            call_id: {"name": tool, "arguments": json.dumps({argument: command})}
            for call_id, command in commands.items()
        }
        calls = [{"id": call_id, "type": "function", "function": function} for call_id, function in functions.items()]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": call_id, "content": output} for call_id in commands]
    messages.append({"role": "assistant", "content": "Done."})
    marks = {"plannable": list(range(1, len(turns))), "error_ids": [f"call_{index}_0" for index in failed]}
    return {"messages": messages, "model": "test-model"} | marks | fields


@pytest.fixture
def run_estimate(tmp_path):
    def run(*conversations, **options):
        (path := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, conversations)))
        return estimate_savings({path: True}, Settings(**options), lambda count: None)["total"]

    return run


def get_reason_counts(report):
    return {reason["name"]: reason["count"] for reason in report["remaining_calls"]}


@pytest.mark.parametrize("model", ["test-model", "gemini-3"], ids=["argument", "tag"])
def test_marked_turns_are_served_as_steps_and_the_prefix_is_stable(run_estimate, model):
    report = run_estimate(build_conversation("a", "b", ["c", "d"], "e", model=model))

    assert (report["direct"]["calls"], report["foregone"]["calls"]) == (5, 2)
    assert report["foregone"]["prefix_breaks"] == 0
    assert get_reason_counts(report) == {"new-task": 1, "answer": 1}


@pytest.mark.parametrize(
    ("conversation", "reason"),
    [
        (build_conversation("a", "pytest | tail", "c"), "masked-status"),
        (build_conversation("a", "b", "b"), "repeats-predecessor"),
        (build_conversation(*map(str, range(19))), "too-many-steps"),
        (build_conversation("a", "b", "c", plannable=[1]), "not-foreseeable"),
        (build_conversation(["a", "b"], "c", failed=[0]), "sibling-trouble"),
        (build_conversation(["a", "b"], "c", model="gemini-3"), "no-carrier"),
    ],
)
def test_a_deferred_turn_is_billed_and_has_a_reason(run_estimate, conversation, reason):
    assert get_reason_counts(run_estimate(conversation)) == {"new-task": 1, reason: 1, "answer": 1}


def test_a_user_message_interrupts_a_hindsight_plan(run_estimate):
    conversation = build_conversation("a", "b")
    conversation["messages"].insert(4, {"role": "user", "content": "Wait."})

    assert get_reason_counts(run_estimate(conversation))["interrupted"] == 1


def test_a_nameless_call_and_a_log_that_was_made_behind_foregone_can_be_replayed(run_estimate):
    text = json.dumps(build_conversation("a", "b", "c", plannable=[1, 2])).replace("call_1_0", "foregone" + "x" * 24)

    report = run_estimate(json.loads(text.replace('"bash"', '""', 1)))

    assert get_reason_counts(report) == {"new-task": 1, "no-carrier": 1, "answer": 1}


def test_a_turn_after_a_failure_is_planned_on_its_exit_code(run_estimate):
    assert (run_estimate(build_conversation("a", "b", "c", failed=[0, 1])))["foregone"]["calls"] == 2


def test_a_served_turn_costs_its_step_and_the_cautious_price_adds_its_reasoning(run_estimate):
    usage = [{"output": 100}, {"output": 1000}, {"output": 0}]
    report = run_estimate(build_conversation("a", "b", usage=usage), price_cached=0.5, price_output=2)

    direct, planned = report["direct"], report["foregone"]
    assert direct["output_tokens"] == round(1100 + len("Done.") / 4)
    assert planned["output_tokens"] == round(100 + len(',"then":[{"tool":"bash","args":{"command":"b"}}]Done.') / 4)
    assert planned["cautious_price"] - planned["price"] == 2 * (1000 - len('bash{"command": "b"}') / 4)
    expected_price = direct["input_tokens"] - 0.5 * direct["cached_tokens"] + 2 * direct["output_tokens"]
    assert direct["price"] == pytest.approx(expected_price, abs=2)
    assert direct["cached_tokens"] == pytest.approx(2 * len(SYSTEM["content"]) / 4, rel=0.02)


def test_without_plans_the_prompt_raises_the_price_and_only_trimming_breaks_the_prefix(run_estimate):
    report = run_estimate(build_conversation(*map(str, range(50)), plannable=[], output="x" * 8000))

    assert report["foregone"]["percent_less"]["price"] < 0 < report["trimmed"]["percent_less"]["price"]
    assert report["foregone"]["prefix_breaks"] == 0 < report["trimmed"]["prefix_breaks"]


def test_an_agent_without_a_shell_is_passed_through_byte_for_byte_unless_its_profile_is_named(run_estimate):
    booking = build_conversation("a", "b", tool="book", argument="flight")

    report = run_estimate(booking)
    assert all(
        report["foregone"][name] == report["trimmed"][name] == report["direct"][name] for name in report["direct"]
    )
    assert get_reason_counts(report) == {"unrecognised": 3}
    assert (run_estimate(booking, harness="json"))["foregone"]["calls"] == 2


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "c | d", "\ud83d"]), min_size=1, max_size=3), min_size=1, max_size=8),
    st.sets(st.integers(0, 8)),
    st.sets(st.integers(0, 8)),
)
def test_every_call_has_a_reason_and_only_marked_turns_are_served(run_estimate, turns, marks, failed):
    marks = {mark for mark in marks if mark <= len(turns)}
    report = run_estimate(build_conversation(*turns, failed=failed, plannable=sorted(marks)))

    assert sum(get_reason_counts(report).values()) == report["foregone"]["calls"]
    assert 0 <= report["direct"]["calls"] - report["foregone"]["calls"] <= len(marks)
    assert report["foregone"]["prefix_breaks"] == 0


def test_the_command_writes_a_chart_prints_its_caveat_and_creates_no_state(tmp_path):
    (path := tmp_path / "<b>&\x1b.jsonl").write_text(json.dumps(build_conversation("a", "b", "c")))
    (empty := tmp_path / "empty.jsonl").touch()
    user_settings = Settings(state_dir=tmp_path / "state")

    text = run_foregone(
        user_settings, "estimate", path, empty, "--svg", tmp_path / "chart.svg", "--price-cached", "0.25"
    )

    assert "2 (-50.0%)" in text and "cached input 0.25" in text and "Plans are a" in text and "ceiling" in text
    assert f"no model reply: {empty}" in text and "\x1b" not in text
    texts = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "50.0" in texts and "<b>&\\x1b.jsonl (1 conversation)" in texts
    assert not user_settings.state_dir.exists()
    assert "would overwrite" in run_foregone(user_settings, "estimate", path, "--svg", path, code=2)
