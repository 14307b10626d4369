"""Trimming from end to end."""

import json
from itertools import pairwise

import pytest

from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.model import BadRequestError
from proxy.demo.scripted.wire import canonicalize
from proxy.relay.service import open_service
from tests.support.agent import result
from tests.support.provider import Rules
from tests.support.proxy_fixture import bash, step

TRIMMING_RULES = Rules(only_grows=False)
STUB_MARKER = "characters left out"
TRIMMING = {"trim": True, "prices": {"test-model": {"input": 1, "cache_read": 0.1, "output": 5}}}


def build_long_result(number, code=0):
    return result(code, f"start-{number} {'x' * 2000} middle-{number} {'y' * 2000} end-{number}")


def build_turns(count, thinking_from=None):
    has_thinking = [thinking_from is not None and number >= thinking_from for number in range(count)]
    return [
        ScriptedTurn(calls=[bash(f"cat {number}")], thinking="Hm." if has_thinking[number] else None)
        for number in range(count)
    ]


async def run_turns(agent, count, start=0):
    for number in range(start, start + count):
        await agent.act(build_long_result(number, code=number % 2))


def find_cache_breaks(requests):
    views = [[canonicalize(list(message.wire)) for message in request.messages] for request in requests]
    return [index for index, (before, after) in enumerate(pairwise(views), 1) if after[: len(before)] != before]


async def test_old_results_become_stubs_in_rare_batches_and_each_is_a_record(proxy, dialect):
    await proxy.start(build_turns(50), TRIMMING_RULES, **TRIMMING)
    await run_turns(proxy.agent(dialect), 50)

    results, records = proxy.provider.requests[-1].results, await proxy.records("view/trimmed")
    stubs = [text for text in results if STUB_MARKER in text]
    assert 2 <= len(records) == len(find_cache_breaks(proxy.provider.requests)) <= 5
    assert results == stubs + [build_long_result(number, number % 2) for number in range(len(stubs), 49)]
    assert 20 <= len(stubs) == sum(record["results"] for record in records) <= 39
    dropped = sum(len(build_long_result(number)) - len(stub) for number, stub in enumerate(stubs))
    assert sum(record["droppedBytes"] for record in records) == dropped
    assert stubs[1].split("\n") == [
        '{"return_code": 1, "stdout": "start-1 xxxxxxxxxxxx',
        "[exit 1; 3970 characters left out; rerun, if safe, to see them]",
        'yyyyyyyyyyyyyyyyyyyyyyyyyyyy end-1", "stderr": ""}',
    ]


@pytest.mark.parametrize("settings", [{}, {"trim": True, "price_cached": 0}, {"trim": True, "holdout": 1}])
async def test_nothing_is_trimmed_by_default_or_without_a_saving_or_in_a_control(proxy, settings):
    await proxy.start(build_turns(30), **settings)
    await run_turns(proxy.agent(), 30)

    assert STUB_MARKER.encode() not in proxy.provider.requests[-1].raw


async def test_batches_are_the_same_across_restarts_and_replicas(proxy, dialect):
    await proxy.start(build_turns(32), TRIMMING_RULES, **TRIMMING)
    await run_turns(proxy.agent(dialect), 32)
    expected = [request.results for request in proxy.provider.requests]
    proxy.provider.requests.clear()

    agent = proxy.agent(dialect)
    async with open_service(proxy.service.settings) as replica:
        for number in range(32):
            if number % 8 == 7:
                await proxy.restart(**TRIMMING | {"trim": False})
            agent.url = replica.url if number % 2 else proxy.url
            await run_turns(agent, 1, number)
            await (replica if number % 2 else proxy.service).ledger.commit()

    assert STUB_MARKER in expected[-1][0]
    assert [request.results for request in proxy.provider.requests] == expected


async def test_nothing_is_trimmed_under_signed_thinking(proxy):
    await proxy.start(build_turns(30, thinking_from=0), **TRIMMING)
    await run_turns(proxy.agent("messages"), 30)

    assert await proxy.records("view/trimmed") == []


async def test_stubs_are_unchanged_once_signed_thinking_follows_them(proxy):
    await proxy.start(build_turns(45, thinking_from=20), TRIMMING_RULES, **TRIMMING)
    agent = proxy.agent("messages")
    await run_turns(agent, 25)
    await proxy.restart()
    await run_turns(agent, 20, 25)

    assert proxy.provider.refusals == []
    assert len(find_cache_breaks(proxy.provider.requests)) == 1
    assert STUB_MARKER in proxy.provider.requests[-1].results[0]


async def test_new_results_are_read_untrimmed_and_folded_ones_are_trimmed_later(proxy, dialect):
    steps = [step(f"cat {number}", when={"stdout_contains": f"middle-{number - 1} "}) for number in range(1, 17)]
    await proxy.start(
        [ScriptedTurn(calls=[bash("cat 0", *steps)]), *build_turns(5)], TRIMMING_RULES, trim=True, price_cached=1
    )
    agent = proxy.agent(dialect)
    for number in range(19):
        await agent.act(build_long_result(number))

    _, untrimmed, later = proxy.provider.requests
    assert all(build_long_result(number) in untrimmed.results[0] for number in range(17))
    assert later.results[0].count(STUB_MARKER) == 8
    assert later.results[0].count("[then ") == 16


async def test_images_flags_and_user_messages_are_preserved(proxy):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    message = (
        "z" * 500 + "<system-reminder>The user sent a new message while you were working: no sudo</system-reminder>"
    )
    await proxy.start(build_turns(25), TRIMMING_RULES, **TRIMMING)
    agent = proxy.agent("messages", harness="claude-code", tools={"Bash": {}, "bash": {}})
    agent.answer((await agent.ask()).calls[0], [{"type": "text", "text": "z" * 900}, image])
    await agent.act(message)
    agent.answer((await agent.ask()).calls[0], "z" * 900, is_error=True)
    await run_turns(agent, 22)

    first, second, third = (proxy.provider.requests[-1].body["messages"][index]["content"][0] for index in (2, 4, 6))
    assert STUB_MARKER in first["content"][0]["text"]
    assert (first["content"][1], STUB_MARKER in third["content"], third["is_error"]) == (image, True, True)
    assert second["content"] == message


async def test_an_existing_history_with_repeated_ids_is_trimmed_only_once(proxy):
    await proxy.start(lambda request: ScriptedTurn(calls=[bash("ls")]), Rules(False, False), **TRIMMING)
    agent = proxy.agent()
    for number in range(30):
        call = {"id": f"call_{number % 18}", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
        agent.history.append({"role": "assistant", "content": None, "tool_calls": [call]})
        agent.history.append({"role": "tool", "tool_call_id": call["id"], "content": build_long_result(number)})
    await run_turns(agent, 3)

    assert find_cache_breaks(proxy.provider.requests) == []
    assert json.dumps(proxy.provider.requests[-1].results).count(STUB_MARKER) == 18


async def test_a_conversation_without_the_plan_prompt_is_trimmed_too(proxy):
    turns = iter(build_turns(30))

    def reject_plan_prompt(request):
        if b'"then"' in request.raw:
            raise BadRequestError("unsupported schema")
        return next(turns)

    await proxy.start(reject_plan_prompt, TRIMMING_RULES, trim=True, price_cached=0.1, price_cache_write=1)
    await run_turns(proxy.agent(), 30)

    assert (await proxy.records("call/completed"))[-1]["mode"] == "refused"
    assert STUB_MARKER in proxy.provider.requests[-1].results[0]
