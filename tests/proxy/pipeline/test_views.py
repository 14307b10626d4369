"""The provider's view is append-only, and the conversation continues if the view cannot be reproduced."""

import json
import shutil

import pytest

from ledger.maintenance.retention import erase
from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.model import BadRequestError
from tests.support.agent import result
from tests.support.provider import Rules, StrictProvider
from tests.support.proxy_fixture import DONE, bash, step

MARKER = {"type": "ephemeral"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def build_planning_turns(turns):
    return [
        ScriptedTurn(calls=[bash(f"a{n}", step(f"b{n}"), step(f"c{n}"))], thinking=f"Turn {n}.") for n in range(turns)
    ]


async def test_the_view_grows_across_restarts_with_other_settings(proxy, dialect):
    await proxy.start([*build_planning_turns(4), DONE])
    agent = proxy.agent(dialect)
    for settings in [{"channel": "text"}, {"max_steps": 1}, {"enabled": False}, {"holdout": 1}, {}, {}]:
        await agent.act()
        await proxy.restart(**settings)
        await agent.act()
    assert (await agent.ask()).text == "Done."
    assert len(proxy.provider.requests) == 5
    assert len({payload["conversation"] for payload in await proxy.records("call/completed")}) == 1


async def test_a_text_only_conversation_keeps_its_revision(proxy, dialect):
    await proxy.start([ScriptedTurn("Which test?", thinking="Hm."), *build_planning_turns(1), DONE])
    agent = proxy.agent(dialect)
    await agent.ask()
    await proxy.restart(channel="text")
    agent.add_message("The first.")
    assert len(await agent.finish()) == 4


@pytest.mark.parametrize("call_id", [None, "call_0"])
@pytest.mark.parametrize("settings", [{"enabled": False}, {"holdout": 1}])
async def test_a_conversation_that_started_as_passthrough_keeps_its_mode(proxy, dialect, settings, call_id):
    await proxy.start([ScriptedTurn(calls=[bash("a", id=call_id)]), DONE], **settings)
    agent = proxy.agent(dialect)
    assert call_id in (None, (await agent.act()).calls[0].id)
    await proxy.restart()
    await agent.ask()
    assert [request.system for request in proxy.provider.requests] == ["You fix code."] * 2


async def test_a_request_without_tools_is_folded_too(proxy, dialect):
    await proxy.start([*build_planning_turns(1), DONE], Rules(binds_thinking=False))
    agent = proxy.agent(dialect)
    await agent.act()
    await agent.act()
    agent.tools, agent.headers = {}, {}
    agent.add_message("Summarise.")
    await agent.ask()
    assert "[then 1: bash" in proxy.provider.requests[-1].results[0]


async def test_a_token_count_is_folded_and_never_answered_with_a_step(proxy):
    await proxy.start([*build_planning_turns(1), DONE])
    agent = proxy.agent("messages")
    await agent.act()
    await agent.act()
    tools = [{"name": name, "input_schema": schema, "strict": False} for name, schema in agent.tools.items()]
    body = {"model": agent.model, "system": agent.system, "messages": agent.history, "tools": tools}
    counted = await proxy.http.post(f"{proxy.url}/v1/messages/count_tokens", json=body, headers={"x-api-key": "key-1"})

    assert counted.json()["input_tokens"] > 0
    assert "[then 1: bash" in proxy.provider.requests[-1].results[0]
    assert (await agent.ask()).commands == ["c0"]
    assert len(await proxy.records("call/completed")) == 1


async def test_images_errors_and_cache_markers_are_folded_with_their_steps(proxy):
    await proxy.start([*build_planning_turns(1), DONE])
    agent = proxy.agent("messages")
    agent.system = [{"type": "text", "text": text, "cache_control": MARKER} for text in ("One.", "Two.", "Three.")]
    await agent.act()
    (call,) = (await agent.ask()).calls
    agent.answer(call, [{"type": "text", "text": result(1)}, IMAGE], is_error=True, cache_control=MARKER)
    agent.history[-1]["content"].append({"type": "text", "text": "Look at that."})
    await agent.ask()

    request = proxy.provider.requests[-1]
    assert request.raw.count(b"cache_control") == 4
    assert [block["text"] for block in request.body["system"][:3]] == ["One.", "Two.", "Three."]
    assert [message["role"] for message in request.body["messages"]] == ["user", "assistant", "user"]
    folded, message = request.body["messages"][-1]["content"]
    assert (folded["cache_control"], folded["content"][1], message["text"]) == (MARKER, IMAGE, "Look at that.")
    assert "[then 1: bash, error #" in folded["content"][0]["text"]
    assert "no result for step 2" in folded["content"][2]["text"]


async def test_an_image_is_not_folded_into_an_error(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b", after=0, when={"return_code": 1}))]), DONE])
    agent = proxy.agent("messages")
    agent.answer(*(await agent.ask()).calls, result(1), is_error=True)
    await agent.act([IMAGE])
    await agent.ask()
    (folded,) = proxy.provider.requests[-1].body["messages"][-1]["content"]
    assert (folded["is_error"], folded["content"][1]) == (False, IMAGE)


@pytest.mark.parametrize("results_before", [0, 1])
@pytest.mark.parametrize("kind", ["tool_reference", "search_result"])
async def test_a_result_that_accepts_no_text_is_not_folded(proxy, kind, results_before):
    turns = iter([*build_planning_turns(2), DONE])
    await proxy.start(lambda request: next(turns), Rules(own_turns_only=False))
    agent = proxy.agent("messages")
    for content in [result()] * results_before + [[{"type": kind}]]:
        await agent.act(content)
    assert [turn.commands for turn in await agent.finish()] == [["a1"], ["b1"], ["c1"], []]
    assert proxy.provider.requests[-1].body["messages"][-3]["content"][0]["content"] == [{"type": kind}]


async def test_a_cache_marker_on_a_chat_part_survives_the_fold(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))]), DONE])
    agent = proxy.agent()
    await agent.act()
    await agent.act([{"type": "text", "text": result(), "cache_control": MARKER}])
    await agent.ask()
    (part,) = proxy.provider.requests[-1].body["messages"][-1]["content"]
    assert part["cache_control"] == MARKER


async def test_a_listed_reminder_between_steps_is_folded_in_order(proxy):
    tools = {"bash": {"type": "object"}}
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))]), DONE])
    agent = proxy.agent(harness="dsh", tools=tools)
    await agent.act("A\n")
    agent.add_message(
        "background job bash-1 finished [status: completed, exit code: 0]. Read its output with job_output."
    )
    await agent.act("B\n")
    await agent.ask()

    request = proxy.provider.requests[-1]
    assert [message.role for message in request.messages] == ["system", "user", "assistant", "tool"]
    assert request.results[0].startswith("A\nbackground job bash-1 finished")


@pytest.mark.parametrize(("thinking", "is_joined"), [(None, True), ("Hm.", False)])
async def test_an_existing_conversation_gets_the_plan_prompt_only_without_signed_thinking(proxy, thinking, is_joined):
    await proxy.start([ScriptedTurn(calls=[bash("a")], thinking=thinking), DONE], Rules(only_grows=False))
    agent = proxy.agent("messages")
    agent.url = proxy.provider.url.removesuffix("/v1")
    await agent.act()
    agent.url = proxy.url
    await agent.ask()
    assert ("then" in proxy.provider.requests[-1].tools["bash"]["properties"]) == is_joined


# Views that cannot be reproduced


async def erase_plan(proxy, agent):
    conversation = (await proxy.records("plan/stored"))[0]["conversation"]
    await proxy.service.ledger.transact(lambda transaction: erase(transaction, conversation))
    await proxy.restart()


async def replace_store(proxy, agent):
    await proxy.stop()
    shutil.rmtree(proxy.state_dir)
    await proxy.restart()


async def compact_planning_call(proxy, agent):
    first_step = next(index for index, entry in enumerate(agent.history) if "foregone" in json.dumps(entry))
    agent.history[:first_step] = [{"role": "user", "content": "Summary of the work so far."}]


PROVIDERS = [("chat", name) for name in ("deepseek", "kimi", "gemini", "mistral", "openai")]
PROVIDERS += [("messages", "anthropic"), ("responses", "openai")]


@pytest.mark.parametrize("loss", [erase_plan, replace_store, compact_planning_call])
@pytest.mark.parametrize(("dialect", "provider"), PROVIDERS)
async def test_lost_steps_go_upstream_as_valid_turns_and_the_view_grows_again(proxy, dialect, provider, loss):
    turns = iter([*build_planning_turns(4), DONE])
    await proxy.start(lambda request: next(turns), Rules(own_turns_only=False, like=provider))
    agent = proxy.agent(dialect)
    if provider == "anthropic":
        agent.options["thinking"] = {"type": "enabled", "budget_tokens": 500}
    for _ in range(6):
        await agent.act()

    await loss(proxy, agent)
    proxy.provider.rules = Rules(own_turns_only=False, only_grows=False)
    await agent.act()
    proxy.provider.rules = Rules(own_turns_only=False)
    proxy.provider.refusals.clear()
    await proxy.restart()
    turns = await agent.finish()

    assert [turn.commands for turn in turns] == [["b2"], ["c2"], ["a3"], ["b3"], ["c3"], []]
    assert not proxy.provider.refusals
    assert b"foregone" not in proxy.provider.requests[-1].raw
    assert (await proxy.records("view/rebuilt"))[0]["reason"] == "plan-missing"


async def test_thinking_that_the_provider_no_longer_accepts_is_dropped_once(proxy):
    await proxy.start(
        [ScriptedTurn(calls=[bash(name)], thinking="Hm.") for name in "abc"] + [DONE], Rules(False, False)
    )
    agent = proxy.agent("messages")
    await agent.act()
    await replace_store(proxy, agent)

    assert (await agent.finish())[-1].text == "Done."
    assert len(proxy.provider.refusals) == 1
    assert [message.thinking for message in proxy.provider.requests[-1].messages if message.calls] == [
        None,
        *["Hm."] * 2,
    ]
    assert [payload["reason"] for payload in await proxy.records("view/rebuilt")] == ["thinking-refused"]


async def test_a_result_that_the_harness_rewrites_stays_folded(proxy, dialect):
    await proxy.start(
        [ScriptedTurn(calls=[bash("a", step("b"))]), ScriptedTurn(calls=[bash("c")]), DONE], Rules(only_grows=False)
    )
    agent = proxy.agent(dialect)
    for outcome in (result(), result(0, "long output"), result()):
        await agent.act(outcome)
    agent.history = json.loads(json.dumps(agent.history).replace("long output", "[pruned]"))
    await agent.ask()
    assert "[pruned]" in proxy.provider.requests[-1].results[0]


async def test_a_plan_prompt_that_the_provider_rejects_is_omitted_from_later_requests(proxy, dialect):
    class SchemaRejectingProvider(StrictProvider):
        def handle_request(self, request):
            super().handle_request(request)
            if b'"then"' in request.raw:
                raise BadRequestError("unsupported schema")

    provider = await proxy.enter_async_context(SchemaRejectingProvider([ScriptedTurn(calls=[bash("a")]), DONE]))
    proxy.upstream = provider.url
    await proxy.restart()
    agent = proxy.agent(dialect)
    await agent.act()
    await proxy.restart()
    await agent.ask()

    assert [b'"then"' in request.raw for request in provider.requests] == [True, False, False]
    assert [payload["mode"] for payload in await proxy.records("call/completed")] == ["planning", "refused", "refused"]
