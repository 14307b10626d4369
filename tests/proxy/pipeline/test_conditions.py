"""Each condition of the decision. A test changes one input, and asserts that the unchanged request gets the step."""

import asyncio
import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from guards.history.entries import Call, Result, Turn
from guards.history.exchanges import group_exchanges
from guards.history.tools import Tool
from guards.plans.decision import DecisionContext, Substitute, decide_next_step
from guards.plans.execution import find_plan_executions
from guards.plans.guard import Guard
from guards.plans.plan import Plan, Step
from proxy.demo.scripted import ScriptedTurn
from proxy.profiles import load_profiles
from tests.support.agent import TOOLS, SeenCall, result, schema
from tests.support.provider import Rules
from tests.support.proxy_fixture import DONE, bash, step

LENIENT = Rules(own_turns_only=False, only_grows=False)


async def start_agent(proxy, dialect, *calls, **settings):
    """Return an agent whose first turn's calls have succeeded."""
    first = ScriptedTurn(calls=calls or [bash("make", step("pytest"), step("git commit"))])
    await proxy.start(lambda request: DONE if request.turns else first, LENIENT, **settings)
    agent = proxy.agent(dialect)
    await agent.act()
    return agent


def replace_in_history(agent, old, new):
    text = json.dumps(agent.history)
    assert old in text
    agent.history = json.loads(text.replace(old, new))


async def assert_only_the_change_defers(proxy, agent, changed, reason):
    assert (await changed.ask()).text == "Done."
    assert (await proxy.deferrals())[:1] == [reason]
    assert (await agent.ask()).step


def add_user_message(agent):
    agent.add_message("Stop.")


def start_compaction(agent):
    agent.add_message("CRITICAL: Respond with TEXT ONLY.")


def change_arguments(agent):
    replace_in_history(agent, "make", "make clean")


def change_tool(agent):
    replace_in_history(agent, '"name": "bash"', '"name": "write"')


def restrict_tool_schema(agent):
    agent.tools["bash"] = schema("command") | {"properties": {"command": {"const": "make"}}}


def disable_tools(agent):
    agent.options["tool_choice"] = {"type": "none"} if type(agent).__name__ == "MessagesAgent" else "none"


def force_another_tool(agent):
    kind = "tool" if type(agent).__name__ == "MessagesAgent" else "function"
    agent.options["tool_choice"] = {"type": kind, "name": "edit", "function": {"name": "edit"}}


def change_credential(agent):
    agent.key = "key-2"


def change_model(agent):
    agent.model = "other-model"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_user_message, "interrupted"),
        (start_compaction, "interrupted"),
        (change_arguments, "history-changed"),
        (change_tool, "history-changed"),
        (restrict_tool_schema, "step-invalid"),
        (disable_tools, "step-invalid"),
        (force_another_tool, "step-invalid"),
        (change_credential, "caller-changed"),
        (change_model, "caller-changed"),
    ],
)
async def test_a_changed_request_goes_to_the_provider(proxy, dialect, change, reason):
    agent = await start_agent(proxy, dialect)
    change(changed := agent.fork())
    await assert_only_the_change_defers(proxy, agent, changed, reason)


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [(result(1), "guard-failed"), ("all tests passed", "guard-unknown"), (result(0, "2 skipped"), "guard-failed")],
)
async def test_the_guard_must_pass(proxy, dialect, outcome, reason):
    await proxy.start([ScriptedTurn(calls=[bash("make", step("b", when={"stdout_lacks": "skipped"}))]), DONE])
    agent = proxy.agent(dialect)
    (call,) = (await agent.ask()).calls
    changed = agent.fork()
    changed.answer(call, outcome)
    agent.answer(call, result())
    await assert_only_the_change_defers(proxy, agent, changed, reason)


@pytest.mark.parametrize(
    ("command", "is_served"),
    [("pytest | tail", False), ("a; b", False), ("a && b", True), ("set -eo pipefail; pytest | tail", False)],
)
async def test_a_masked_status_never_passes(proxy, command, is_served):
    agent = await start_agent(proxy, "chat", bash(command, step("next", when={"return_code": 0})))
    assert bool((await agent.ask()).step) == is_served


@pytest.mark.parametrize(
    ("other", "reason"),
    [({}, "several-pass"), ({"json_equals": {"path": [], "value": 1}}, "guard-unknown"), ({"return_code": 1}, None)],
)
async def test_exactly_one_successor_passes_and_none_is_unknown(proxy, other, reason):
    agent = await start_agent(proxy, "chat", bash("a", step("b"), step("c", after=0, when=other)))
    assert (await agent.ask()).commands == ([] if reason else ["b"])
    assert await proxy.deferrals() == ([reason] if reason else [])


async def test_a_changed_step_ends_the_plan_and_the_fold_reports_the_executed_call(proxy, dialect):
    agent = await start_agent(proxy, dialect)
    await agent.act()
    replace_in_history(changed := agent.fork(), "pytest", "pytest -k one")
    await assert_only_the_change_defers(proxy, agent, changed, "history-changed")
    assert '[then 1: ran as bash {"command":"pytest -k one"}' in proxy.provider.requests[-1].results[0]
    assert [payload["reason"] for payload in await proxy.records("step/uncertified")] == ["call-changed"]


async def test_a_step_missing_from_the_history_ends_the_plan(proxy):
    agent = await start_agent(proxy, "chat", bash("a", step("b"), step("c"), step("d")))
    await agent.act()
    await agent.act()
    del (changed := agent.fork()).history[-4:-2]
    await assert_only_the_change_defers(proxy, agent, changed, "history-changed")


async def test_a_sibling_missing_from_the_history_ends_the_plan(proxy):
    agent = await start_agent(proxy, "chat", bash("a", step("a1")), bash("b"))
    changed = agent.fork()
    del changed.history[-1], changed.history[-2]["tool_calls"][1]
    await assert_only_the_change_defers(proxy, agent, changed, "history-changed")


@pytest.mark.parametrize("sibling", ["b", "b && c"])
async def test_a_failed_sibling_stops_the_plan(proxy, dialect, sibling):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("a1")), bash(sibling)]), DONE])
    agent = proxy.agent(dialect)
    changed = agent.fork()
    planned, other = (await agent.ask()).calls
    changed.history = agent.fork().history
    for item, code in ((agent, 0), (changed, 1)):
        item.answer(planned, result())
        item.answer(other, result(code))
    await assert_only_the_change_defers(proxy, agent, changed, "sibling-trouble")


@pytest.mark.parametrize("first_plan", [[step("a1")], [step("a1"), step("a2")]])
async def test_an_earlier_plan_that_fails_stops_the_later_one(proxy, first_plan):
    agent = await start_agent(proxy, "chat", bash("a", *first_plan), bash("b", step("b1")))
    (call,) = (await agent.ask()).calls
    changed = agent.fork()
    changed.answer(call, result(1))
    agent.answer(call, result())

    assert (await changed.ask()).text == "Done."
    assert (await proxy.deferrals())[-1] == "earlier-plan-stopped"
    assert (await agent.finish())[-2].commands == ["b1"]


async def test_a_rejected_plan_stops_the_later_one(proxy):
    agent = await start_agent(proxy, "chat", bash("a", step("a")), bash("b", step("b1")))
    assert (await agent.ask()).text == "Done."
    assert await proxy.deferrals() == ["earlier-plan-stopped"]


async def test_a_user_message_inside_a_result_ends_the_plan(proxy):
    await proxy.start([ScriptedTurn(calls=[replace(bash("a", step("b") | {"tool": "Bash"}), tool="Bash")]), DONE])
    agent = proxy.agent("messages", harness="claude-code", tools={"Bash": TOOLS["bash"]})
    (call,) = (await agent.ask()).calls
    changed = agent.fork()
    reminder = "built\n\n<system-reminder>\n{}\n</system-reminder>"
    changed.answer(call, reminder.format("The user sent a new message while you were working:\nstop"), is_error=False)
    agent.answer(call, reminder.format("<total_tokens>900 tokens left</total_tokens>"), is_error=False)
    await assert_only_the_change_defers(proxy, agent, changed, "interrupted")


async def test_a_repeated_request_is_deferred_also_after_a_restart(proxy, dialect):
    agent = await start_agent(proxy, dialect)
    retry, late_retry = agent.fork(), agent.fork()
    assert (await agent.ask()).commands == ["pytest"]
    assert (await retry.ask()).text == "Done."
    await proxy.restart()
    late_retry.url = proxy.url
    assert (await late_retry.ask()).text == "Done."
    assert await proxy.deferrals() == ["already-served"] * 2


async def test_racing_requests_get_the_step_once(proxy):
    agent = await start_agent(proxy, "chat")
    turns = await asyncio.gather(*(agent.fork().ask() for _ in range(8)))
    assert sum(bool(turn.step) for turn in turns) == len(await proxy.records("step/substituted")) == 1


async def test_no_step_is_served_without_its_record(proxy):
    agent = await start_agent(proxy, "chat", store_timeout=0.5)
    with closing(sqlite3.connect(proxy.state_dir / "ledger.sqlite3")) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        assert (await agent.fork().ask()).text == "Done."
        assert (await proxy.http.get(f"{proxy.url}/readyz")).status_code == 200
    while proxy.service.ledger.problem:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert await proxy.deferrals() == ["store-unavailable"]


async def test_a_result_that_comes_in_several_requests_is_certified_once(proxy):
    agent = await start_agent(proxy, "chat", bash("a", step("b")))
    await agent.act(result(3))
    for _ in range(2):
        await agent.fork().ask()

    (served,), (certificate,) = await proxy.records("step/substituted"), await proxy.records("step/certified")
    assert (certificate["receipt"], certificate["arguments"]) == (served["receipt"], served["arguments"])
    assert (certificate["result"]["outcome"], certificate["result"]["exitCode"]) == ("failed", 3)


async def test_a_result_for_a_call_that_was_never_made_ends_the_plan(proxy):
    agent = await start_agent(proxy, "chat")
    (changed := agent.fork()).answer(SeenCall("stray", "bash", {}), result())
    with pytest.raises(Exception, match="follows no such call"):
        await changed.ask()
    assert await proxy.deferrals() == ["history-changed"]
    assert (await agent.ask()).step


@pytest.mark.parametrize(("age", "is_served"), [(0, True), (3599, True), (3600, False), (-7200, False)])
def test_a_plan_must_be_under_an_hour_old(age, is_served):
    steps = (Step(1, 0, "bash", {"command": "b"}, Guard()),)
    plan = Plan("bash", {"command": "a"}, "argument", "", steps, None, ("s1",), "m", "key", "model", 10_000, 0, ("c",))
    exchange = group_exchanges([Turn("", [Call("c", "bash", {"command": "a"})]), Result("c", [result()])])[-1]
    tools = {"bash": Tool("bash", TOOLS["bash"])}
    context = DecisionContext(load_profiles([])["json"], tools, lambda tool: True, "key", "model", 10_000 + age)

    decision = decide_next_step(exchange, find_plan_executions(exchange, {"c": plan}), context)
    assert isinstance(decision, Substitute) if is_served else [item.reason for item in decision] == ["expired"]
