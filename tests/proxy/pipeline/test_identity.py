"""Every call belongs to a conversation; two callers never share one, and its id is stable across requests."""

import json
import re

import pytest

from proxy.demo.scripted import ScriptedTurn
from proxy.relay.service import open_service
from tests.support.agent import result, schema
from tests.support.provider import Rules
from tests.support.proxy_fixture import DONE, bash, step

LENIENT = Rules(own_turns_only=False, only_grows=False, binds_thinking=False)
SHARED_ID = "call_4f9a1c7e2b8d3f6a0e5c"


async def list_conversations(proxy):
    return [call["conversation"] for call in await proxy.records("call/completed")]


def use_other_key(agent):
    agent.key = "key-2"


def use_other_program(agent):
    agent.headers = agent.headers | {"User-Agent": "other/1"}


def use_other_session(agent):
    agent.headers = agent.headers | {"x-session-id": "ses_8Fq2Lm0xVb7Ns4KdTz"}


@pytest.mark.parametrize("distinguish", [use_other_key, use_other_program, use_other_session])
@pytest.mark.parametrize("restarts", [False, True])
async def test_callers_with_the_same_text_share_nothing(proxy, dialect, distinguish, restarts):
    await proxy.start([ScriptedTurn("Hello."), DONE], LENIENT)
    first, second = proxy.agent(dialect), proxy.agent(dialect)
    distinguish(second)
    await first.ask()
    if restarts:
        await proxy.restart(max_steps=3)
    await second.ask()
    for agent in (first, second):
        agent.add_message("Continue.")
        await agent.ask()

    conversations, systems = await list_conversations(proxy), [request.system for request in proxy.provider.requests]
    assert conversations[:2] == conversations[2:]
    assert conversations[0] != conversations[1]
    assert systems[:2] == systems[2:]


@pytest.mark.parametrize("settings", [{}, {"holdout": 1}])
@pytest.mark.parametrize("restarts", [False, True])
async def test_callers_with_the_same_call_id_share_nothing(proxy, dialect, settings, restarts):
    steps = [[step("private-1")], [step("private-2")]] if not settings else [[], []]
    turns = iter([*(ScriptedTurn(calls=[bash("a", *each, id=SHARED_ID)]) for each in steps), DONE, DONE])
    await proxy.start(lambda request: next(turns), LENIENT, **settings)
    first, second = proxy.agent(dialect), proxy.agent(dialect)
    use_other_key(second)
    for agent in (first, second):
        await agent.act(result(1))
        if restarts:
            await proxy.restart(**settings)
    for agent in (first, second):
        await agent.ask()

    conversations = await list_conversations(proxy)
    assert conversations[:2] == conversations[2:]
    assert conversations[0] != conversations[1]
    restored = [re.findall(rb"private-\d", request.raw) for request in proxy.provider.requests[2:]]
    assert restored == ([[], []] if settings else [[b"private-1"], [b"private-2"]])


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_caller_keeps_its_conversation_when_its_token_rotates(proxy, dialect, restarts):
    await proxy.start([ScriptedTurn(calls=[bash(name, step(f"{name}1"))], thinking="Hm.") for name in "abc"] + [DONE])
    agent = proxy.agent(dialect)
    for number in range(3):
        assert [bool((await agent.act()).step) for _ in range(2)] == [False, True]
        agent.key = f"rotated-{number}"
        if restarts:
            await proxy.restart()

    assert (await agent.ask()).text == "Done."
    assert len(set(await list_conversations(proxy))) == 1


async def test_a_signed_answer_identifies_its_conversation_after_a_token_rotates(proxy, stream):
    await proxy.start([ScriptedTurn("Which test?", thinking="Hm."), DONE])
    agent = proxy.agent("messages", stream=stream)
    await agent.ask()
    agent.key = "rotated"
    agent.add_message("The first.")
    await agent.ask()

    assert (proxy.provider.refusals, len(set(await list_conversations(proxy)))) == ([], 1)


async def test_planning_continues_after_a_compaction_that_keeps_a_signed_turn(proxy):
    turns = iter([ScriptedTurn("Done.", thinking="Hm."), ScriptedTurn(calls=[bash("a", step("b"))])])
    await proxy.start(lambda request: next(turns), LENIENT)
    agent = proxy.agent("messages")
    await agent.ask()
    agent.history[0] = {"role": "user", "content": "A summary of the conversation."}
    agent.add_message("Again.")
    await agent.act()

    assert (await agent.ask()).commands == ["b"]


async def test_the_model_is_notified_when_the_harness_shortens_call_ids(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))]), DONE], Rules(like="mistral"))
    agent = proxy.agent()
    (call,) = (await agent.act()).calls
    agent.history = json.loads(json.dumps(agent.history).replace(call.id, call.id[:9]))

    assert (await agent.ask()).text == "Done."
    assert "no result for step 1" in proxy.provider.requests[-1].results[0]
    assert len(set(await list_conversations(proxy))) == 1


@pytest.mark.parametrize("call_id", [None, "call_0"])
@pytest.mark.parametrize(("harness", "mode"), [(None, "unrecognised"), ("codex", "no-tools")])
async def test_calls_that_pass_through_belong_to_a_conversation(proxy, dialect, harness, mode, call_id):
    await proxy.start([ScriptedTurn(calls=[bash(name, id=call_id)]) for name in "ab"] + [DONE], LENIENT)
    await proxy.agent(dialect, harness=harness).finish()

    calls = await proxy.records("call/completed")
    assert [(call["conversation"], call["mode"]) for call in calls] == [(calls[0]["conversation"], mode)] * 3
    assert calls[0]["conversation"].startswith("conv-")


@pytest.mark.parametrize("dialect", ["messages", "responses"])
async def test_server_side_state_gets_no_plan_prompt_and_is_one_conversation(proxy, dialect, stream):
    await proxy.start(lambda request: DONE, LENIENT)
    is_messages = dialect == "messages"
    agent = proxy.agent(dialect, stream=stream, **({"thread": {"type": "create"}} if is_messages else {"store": True}))
    for number in range(3):
        previous_id = (await agent.ask()).response_id
        thread = {"type": "continue", "previous_message_id": previous_id}
        agent.options = {"thread": thread} if is_messages else {"previous_response_id": previous_id}
        agent.history, agent.tools = [{"role": "user", "content": f"Question {number}"}], {}

    assert not any(b"then" in request.raw for request in proxy.provider.requests)
    assert {call["mode"] for call in await proxy.records("call/completed")} == {"server-state"}
    assert len(set(await list_conversations(proxy))) == 1


async def test_agents_that_differ_only_in_their_tools_keep_their_own_profiles(proxy):
    await proxy.start([ScriptedTurn("Hello."), DONE], LENIENT)
    tool_sets = (["run_commands", "read_files"], ["terminal", "file_editor", "finish", "think"], ["terminal"])
    agents = [proxy.agent(harness=None, tools=dict.fromkeys(names, schema("command"))) for names in tool_sets]
    for _ in range(2):
        for agent in agents:
            await agent.ask()
            agent.add_message("Continue.")

    calls = [(call["conversation"], call["harness"]) for call in await proxy.records("call/completed")]
    assert calls[:3] == calls[3:]
    assert [harness for _, harness in calls[:3]] == ["cline", "openhands", None]


async def test_a_plan_does_not_enter_another_conversation_with_the_same_named_id(proxy):
    turns = iter([ScriptedTurn(calls=[bash("a", step("private"))]), DONE, ScriptedTurn(calls=[bash("a")]), DONE])
    await proxy.start(lambda request: next(turns), Rules(like="kimi"))
    await proxy.agent().finish()
    await proxy.restart(holdout=1)
    await proxy.agent().finish()

    assert b"private" not in proxy.provider.requests[-1].raw
    assert len(set(await list_conversations(proxy))) == 2


async def test_a_repeated_answer_does_not_restore_an_older_pin_on_another_replica(proxy):
    turns = iter(
        [DONE, ScriptedTurn(calls=[bash("make test", step("b"))]), ScriptedTurn(calls=[bash("c")]), DONE, DONE]
    )
    await proxy.start(lambda request: next(turns), LENIENT)
    agent = proxy.agent()
    await agent.ask()
    agent.add_message("Continue.")
    async with open_service(proxy.service.settings) as replica:
        agent.url = replica.url
        await agent.act()
        agent.history = json.loads(json.dumps(agent.history).replace("make test", "make lint"))
        await agent.finish()
    agent.url = proxy.url
    agent.add_message("Continue.")
    await agent.ask()

    assert [b"this call ran as" in request.raw for request in proxy.provider.requests[2:]] == [True] * 3
