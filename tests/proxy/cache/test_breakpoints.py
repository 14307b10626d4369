"""The cache markers that the provider receives."""

import copy
import json

import pytest

from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.model import BadRequestError
from tests.support.agent import result
from tests.support.billing import BillingProvider
from tests.support.provider import STRICT, Rules
from tests.support.proxy_fixture import DONE, bash, step

SHORT = {"cache_control": {"type": "ephemeral"}}
LONG = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
OPENAI_MARKER = {"prompt_cache_breakpoint": {"mode": "explicit"}}
CALL = ScriptedTurn(calls=[bash("make")])
SYSTEM = "text" * 2000


class MarkerRefusingProvider(BillingProvider):
    def handle_request(self, request):
        super().handle_request(request)
        if b"cache_control" in request.raw:
            raise BadRequestError("messages.2.content.0.cache_control: Extra inputs are not permitted")


async def start_agent(
    proxy, script, dialect="messages", provider=BillingProvider, rules=STRICT, settings=(), **options
):
    proxy.provider = await proxy.enter_async_context(provider(script, rules=rules))
    proxy.upstream = proxy.provider.url
    await proxy.restart(**dict(settings))
    agent = proxy.agent(dialect, **options)
    agent.system, agent.history = SYSTEM, [{"role": "user", "content": [{"type": "text", "text": "task" * 500}]}]
    return agent


def list_marker_counts(proxy, key=b'"cache_control"'):
    return [request.raw.count(key) for request in proxy.provider.requests]


def assert_each_call_reads_the_previous_one(charges):
    assert [charge.usage.cached for charge in charges[1:]] == [charge.usage.input for charge in charges[:-1]]


async def act_with_markers(agent, *markers):
    """Send one request with `markers` on the last block of the newest messages."""
    history = copy.deepcopy(agent.history)
    for message, marker in zip(reversed(agent.history), reversed(markers), strict=False):
        message["content"][-1] |= marker
    turn = await agent.act()
    agent.history[: len(history)] = history
    return turn


@pytest.mark.parametrize("harness", ["json", None])
async def test_markers_are_added_from_the_first_tool_result(proxy, harness):
    wide_turn = ScriptedTurn(calls=[bash(f"edit {index}") for index in range(12)], thinking="Hm.")
    agent = await start_agent(proxy, [CALL, CALL, wide_turn, CALL, DONE], harness=harness)
    await agent.finish()
    assert list_marker_counts(proxy) == [0, 2, 2, 3, 2]
    assert_each_call_reads_the_previous_one(proxy.provider.charges[1:])
    assert [record["reason"] for record in await proxy.records("cache/marked")] == ["missing"]


@pytest.mark.parametrize("settings", [{"enabled": False}, {"holdout": 1}])
@pytest.mark.parametrize("harness", ["json", None])
async def test_control_conversation_gets_no_marker(proxy, settings, harness):
    await (await start_agent(proxy, [CALL, DONE], settings=settings, harness=harness)).finish()
    assert list_marker_counts(proxy) == [0, 0]
    assert [record.get("retry") for record in await proxy.records("call/completed")] == [None, None]


async def test_marker_inside_the_cached_prefix_is_noticed(proxy):
    agent = await start_agent(proxy, lambda _: CALL, harness=None)
    agent.answer((await agent.ask()).calls[0], "text" * 4000, **SHORT)
    for _ in range(6):
        await agent.act()
    assert list_marker_counts(proxy) == [0] + [1] * 6


async def test_rejected_markers_are_not_sent_again(proxy):
    agent = await start_agent(proxy, [CALL, CALL, CALL, DONE], provider=MarkerRefusingProvider)
    assert (await agent.finish())[-1].text == "Done."
    assert list_marker_counts(proxy) == [0, 2, 0, 0, 0]
    assert [record.get("retry") for record in await proxy.records("call/completed")] == [None, None, True, None, None]
    assert {record["mode"] for record in await proxy.records("call/completed")} == {"planning"}


async def test_markers_that_are_never_read_are_dropped(proxy):
    agent = await start_agent(proxy, lambda _: CALL, rules=Rules(only_grows=False))
    for index in range(7):
        agent.system = f"It is {index} o'clock. {SYSTEM}"
        await agent.act()
    assert list_marker_counts(proxy) == [0, 2, 2, 2, 2, 0, 0]


@pytest.mark.parametrize(
    ("markers", "system_count", "planning_index"),
    [([SHORT, SHORT], 2, 11), ([LONG, SHORT], 0, 11), ([LONG, LONG], 2, 11), ([SHORT], 1, 11), ([LONG], 1, 2)],
)
async def test_fold_after_parallel_calls_keeps_every_marker_and_the_previous_entry(
    proxy, markers, system_count, planning_index
):
    calls = [bash(f"edit {index}", *([step("test")] if index == planning_index else [])) for index in range(12)]
    agent = await start_agent(proxy, [CALL, ScriptedTurn(calls=calls), CALL, DONE])
    agent.system = [{"type": "text", "text": SYSTEM} | (markers[0] if index < system_count else {}) for index in (0, 1)]
    turns = [await act_with_markers(agent, *markers) for _ in range(5)]
    assert [turn.step is not None for turn in turns] == [False, False, True, False, False]
    assert_each_call_reads_the_previous_one(proxy.provider.charges)
    folded = proxy.provider.requests[2].raw
    assert system_count + len(markers) <= folded.count(b'"cache_control"') <= 4
    assert (b'"1h"' in folded) == (LONG in markers)


@pytest.mark.parametrize(
    ("dialect", "marker"), [("chat", SHORT), ("chat", OPENAI_MARKER), ("responses", OPENAI_MARKER)]
)
async def test_fold_keeps_the_markers_of_openai_dialects(proxy, dialect, marker):
    agent = await start_agent(proxy, [ScriptedTurn(calls=[bash("a", step("b"))]), DONE], dialect)
    agent.history = [{"role": "user", "content": "Fix the test."}]
    for _ in range(2):
        await agent.act([{"type": "text" if dialect == "chat" else "input_text", "text": result()} | marker])
    await agent.ask()
    body = proxy.provider.requests[-1].body
    *_, task, _, folded = body.get("messages") or body["input"]
    assert json.dumps(body).count(*marker) == 2
    for item in (task, folded):
        assert (item.get("content") or item["output"])[-1].items() >= marker.items()
