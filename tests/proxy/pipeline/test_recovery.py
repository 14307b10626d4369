"""A rejected request, a store outage, a harness's edit and an internal error each leave the conversation usable."""

import asyncio
import json
import re

import anthropic
import openai
import pytest
from aiohttp import web

from guards.view.pin import Pin
from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.model import BadRequestError
from proxy.relay.service import open_service
from tests.support.agent import result
from tests.support.provider import Rules, StrictProvider
from tests.support.proxy_fixture import DONE, bash, step, tag
from tests.support.raw import JSON_HARNESS, PATHS, build_first_request, encode_sse

LENIENT = Rules(own_turns_only=False, only_grows=False)
LARGE_COMMAND = "echo " + "x" * 40_000


def build_script(count):
    turns = iter([ScriptedTurn(calls=[bash(f"a{n}", step(f"b{n}"))], thinking=f"Turn {n}.") for n in range(count)])
    return lambda request: next(turns, DONE)


async def start_rejecting(proxy, find_error, rules):
    class RejectingProvider(StrictProvider):
        def handle_request(self, request):
            super().handle_request(request)
            if error := find_error(request):
                raise BadRequestError(error)

    proxy.provider = await proxy.enter_async_context(RejectingProvider(build_script(1), rules=rules))
    proxy.upstream = proxy.provider.url
    await proxy.restart()


@pytest.mark.parametrize("error", ["unsupported schema", "bad request"])
async def test_a_conversation_continues_on_a_model_that_rejects_the_prompt(proxy, dialect, error):
    await start_rejecting(
        proxy, lambda request: request.body["model"] == "other" and b'"then"' in request.raw and error, LENIENT
    )
    agent = proxy.agent(dialect)
    await agent.finish()
    agent.model = "other"
    for _ in range(2):
        agent.add_message("Continue.")
        request_count = len(proxy.provider.requests)
        assert (await agent.ask()).text == "Done."

    assert len(proxy.provider.requests) == request_count + 1
    assert b"then" not in proxy.provider.requests[-1].raw
    assert [record["reason"] for record in await proxy.records("view/rebuilt")] == ["prompt-removed"]


async def test_an_unrelated_rejection_does_not_end_planning(proxy, dialect):
    errors = iter(["Temporary failure. Wait, then try again."])
    await start_rejecting(proxy, lambda request: next(errors, None), Rules())

    assert [turn.commands for turn in await proxy.agent(dialect).finish()] == [["a0"], ["b0"], []]
    assert len({call["conversation"] for call in await proxy.records("call/completed")}) == 1


@pytest.mark.parametrize(("error", "request_count"), [("prompt is too long", 1), ("bad request", 3)])
async def test_a_persistent_rejection_reaches_the_harness_and_pins_nothing(proxy, error, request_count):
    errors = [error]
    await start_rejecting(proxy, lambda request: errors and errors[0], Rules())
    agent = proxy.agent()
    with pytest.raises(openai.BadRequestError, match=error):
        await agent.ask()
    assert len(proxy.provider.requests) == request_count
    errors.clear()

    assert [turn.commands for turn in await agent.finish()] == [["a0"], ["b0"], []]


@pytest.mark.parametrize(
    "turn",
    [
        ScriptedTurn(calls=[bash(LARGE_COMMAND, step("b"))]),
        ScriptedTurn(calls=[bash("a", step(LARGE_COMMAND))]),
        ScriptedTurn(tag(step(LARGE_COMMAND)), [bash("a")]),
    ],
    ids=["call", "step", "step-in-tag"],
)
async def test_the_harness_edit_of_an_old_call_is_kept(proxy, dialect, turn):
    await proxy.start([turn, DONE, DONE], LENIENT, channel="text" if turn.text else "auto")
    agent = proxy.agent(dialect)
    await agent.finish()
    agent.history = json.loads(json.dumps(agent.history).replace(LARGE_COMMAND, "(pruned)"))
    agent.add_message("Continue.")
    await agent.ask()

    request = proxy.provider.requests[-1]
    assert b"xxxx" not in request.raw
    assert request.raw.count(b"(pruned)") == 1
    assert request.results == proxy.provider.requests[-2].results


async def rename_table(service, old, new):
    await service.ledger.transact(lambda transaction: transaction.execute(f"ALTER TABLE {old} RENAME TO {new}"))


async def test_a_store_outage_on_another_replica_changes_nothing_permanently(proxy):
    await proxy.start(build_script(2))
    agent = proxy.agent("messages")
    await agent.act()
    await agent.act()
    async with open_service(proxy.service.settings) as replica:
        agent.url = replica.url
        await rename_table(proxy.service, "turns", "unavailable")
        with pytest.raises(anthropic.APIStatusError, match="Foregone: the store") as failure:
            await agent.ask()
        await rename_table(proxy.service, "unavailable", "turns")

        assert failure.value.status_code == 503
        assert [turn.commands for turn in await agent.finish()] == [["a1"], ["b1"], []]
    assert (proxy.provider.refusals, await proxy.records("view/rebuilt")) == ([], [])


async def test_without_signed_thinking_an_outage_gives_a_provisional_view(proxy):
    await proxy.start(build_script(1), LENIENT)
    agent = proxy.agent()
    await agent.act()
    await agent.act()
    await proxy.restart()
    await rename_table(proxy.service, "turns", "unavailable")
    assert (await agent.ask()).text == "Done."
    await rename_table(proxy.service, "unavailable", "turns")
    agent.add_message("Continue.")
    await agent.ask()

    assert [b"[then 1: bash" in request.raw for request in proxy.provider.requests] == [False, False, True]
    assert [record["reason"] for record in await proxy.records("view/rebuilt")] == ["store-unavailable"]


async def set_transform_state(proxy, key, state):
    def update_pins(transaction):
        for (text,) in transaction.execute("SELECT DISTINCT pin FROM turns"):
            pin = Pin.from_text(text).with_transforms({key: state})
            transaction.execute("UPDATE turns SET pin = ? WHERE pin = ?", [pin.to_text(), text])

    await proxy.service.ledger.transact(update_pins)
    await proxy.restart()


async def test_a_transform_of_a_newer_version_rebuilds_the_view(proxy):
    await proxy.start(build_script(2), LENIENT)
    agent = proxy.agent("messages")
    await agent.act()
    await set_transform_state(proxy, "trim/99", {})

    assert [turn.commands for turn in await agent.finish()] == [["b0"], ["a1"], ["b1"], []]
    (record,) = await proxy.records("view/rebuilt")
    assert (record["reason"], record["droppedThinking"]) == ("unknown-transform", 1)


async def test_an_error_in_a_transform_names_foregone_and_sends_nothing(proxy, dialect):
    await proxy.start(build_script(1))
    agent = proxy.agent(dialect)
    await agent.act()
    await agent.act()
    await set_transform_state(proxy, "fold/1", {"plain": 7})

    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError), match="Foregone: internal error"):
        await agent.ask()
    assert len(proxy.provider.requests) == 1


async def test_an_outage_of_one_table_does_not_block_a_request(proxy):
    await proxy.start(build_script(1), LENIENT)
    agent = proxy.agent()
    await agent.act(result(1))
    agent.add_message("An interrupted reply", "assistant")
    agent.add_message("Continue.")
    await proxy.restart()
    await rename_table(proxy.service, "contents", "unavailable")

    assert (await agent.ask()).text == "Done."


async def test_plans_are_restored_at_once_after_a_request_that_passed_through(proxy):
    await proxy.start(build_script(1), LENIENT)
    agent = proxy.agent("responses")
    await agent.act(result(1))
    for store in (True, False, False):
        agent.options = {"store": store}
        await agent.ask()
        agent.add_message("Continue.")

    assert [b"no result for step 1" in request.raw for request in proxy.provider.requests[1:]] == [False, True, True]


async def test_the_thinking_of_an_interrupted_first_reply_keeps_its_view(proxy):
    await proxy.start([ScriptedTurn("Let me look.", thinking="Hm."), DONE], LENIENT)
    url, signatures = proxy.upstream + "/messages", []

    async def truncate_first_reply(request):
        body = (await proxy.http.post(url, content=await request.read())).content
        if not signatures:
            signatures.append(re.search(rb'"signature": ?"(\w+)"', body)[1].decode())
            body = body[: body.index(b"event: message_delta")]
        return web.Response(body=body, content_type="text/event-stream")

    await proxy.start_with(truncate_first_reply)
    agent = proxy.agent("messages")
    with pytest.raises(anthropic.APIConnectionError):
        await agent.ask()
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": signatures[0]}
    agent.add_message([thinking, {"type": "text", "text": "Let me"}], "assistant")
    agent.add_message("No, the other test.")
    await agent.ask()

    assert proxy.provider.refusals == []
    assert [call["mode"] for call in await proxy.records("call/completed")] == ["planning"] * 2


async def test_a_plan_in_an_event_after_the_final_one_does_not_reach_the_harness(proxy):
    call = {"type": "function_call", "call_id": "call_1", "name": "bash", "arguments": bash("a", step("b")).text}

    async def repeat_final_event(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for kind in ("response.completed", "response.done"):
            await response.write(encode_sse({"type": kind, "response": {"status": "completed", "output": [call]}}))
            await asyncio.sleep(0.1)
        return response

    await proxy.start_with(repeat_final_event)
    body = build_first_request("responses", True)
    reply = await proxy.http.post(proxy.url + PATHS["responses"], json=body, headers=JSON_HARNESS)

    assert "response.completed" in reply.text
    assert "then" not in reply.text
