"""Cache renewal and step deferral, through sockets, against the billing provider and in virtual time."""

import asyncio
import functools
import sys
import time
from contextlib import asynccontextmanager

import pytest

from proxy.attempts.attempt import Attempt, count_tokens, open_attempt_runner
from proxy.attempts.models import AgentSpec
from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.model import BadRequestError
from proxy.pipeline.renewal import MAX_HELD_BYTES, HeldRequest, Renewer
from proxy.pipeline.request import Caller
from tests.support.agent import result
from tests.support.billing import BillingProvider
from tests.support.billing_clock import run_in_virtual_time
from tests.support.proxy_fixture import DONE, ProxyFixture, bash, step
from tests.support.waiting import wait_until

MARKER = {"type": "ephemeral"}
CALLS = [ScriptedTurn(calls=[bash("make")])] * 2 + [DONE]
PLAN = [ScriptedTurn(calls=[bash("a", step("b"), step("c"))]), DONE]
PRICES = {"claude-test": {"input": 4, "cache_read": 0.4, "cache_write": 5, "output": 20}}
# The ledger's watchdog compares `store_timeout` with the virtual clock.
SETTINGS = {"prices": PRICES, "store_timeout": 86_400}


def use_virtual_time(test):
    @functools.wraps(test)
    def run_test(*arguments, **keywords):
        run_in_virtual_time(test(*arguments, **keywords))

    return run_test


class RefusingProvider(BillingProvider):
    refused_limits = ()

    def handle_request(self, request):
        super().handle_request(request)
        if request.body["max_tokens"] in self.refused_limits:
            raise BadRequestError("max_tokens is too small")


@asynccontextmanager
async def open_proxy(directory, script=CALLS, provider_ttl=None, **settings):
    provider = RefusingProvider(script, cache_ttl=provider_ttl, clock=time.monotonic)
    async with provider, ProxyFixture(directory) as proxy:
        proxy.provider, proxy.upstream = provider, provider.url
        await proxy.restart(**SETTINGS | settings)
        yield proxy
    assert provider.refusals == []


def create_agent(proxy, token_count=2000, **options):
    agent = proxy.agent("messages", **{"cache_control": MARKER} | options)
    agent.model, agent.system = "claude-test", f"Agent {len(proxy.agents)}. " + "text" * token_count
    return agent


async def sleep(proxy, seconds):
    await proxy.records()  # The writer thread runs in real time.
    await asyncio.sleep(seconds)


def list_renewals(proxy):
    return [request for request in proxy.provider.requests if request.body["max_tokens"] <= 1]


@pytest.mark.parametrize("options", [{}, {"harness": None}, {"safeguards": [{"type": "dangerous_tool_use"}]}])
@use_virtual_time
async def test_last_request_is_repeated_while_a_tool_runs(tmp_path, options):
    async with open_proxy(tmp_path) as proxy:
        agent = create_agent(proxy, **options)
        await agent.act()
        await sleep(proxy, 660)
        await agent.finish()
        await sleep(proxy, 3600)

        original, first, second, following, _ = proxy.provider.charges
        assert [each.started_at - original.started_at for each in (first, second)] == pytest.approx([270, 540], abs=1)
        assert first.request.body == original.request.body | {"max_tokens": 0, "stream": False}
        assert agent.key in str(first.request.headers)
        assert following.usage.cached == original.usage.cache_write > 2000
        records = await proxy.records("cache/renewed")
        assert [(each["trigger"], each["status"], each["usage"]["cached"]) for each in records] == [
            ("tools", 200, following.usage.cached)
        ] * 2


@pytest.mark.parametrize(
    ("settings", "options", "headers"),
    [
        ({"cache_renewal": "off"}, {}, {}),
        ({"enabled": False}, {"harness": None}, {}),
        ({"holdout": 1}, {}, {}),
        ({"holdout": 1}, {"harness": None}, {}),
        ({"price_cache_write": 1}, {}, {}),
        ({}, {"harness": "pi"}, {}),
        ({}, {"cache_control": MARKER | {"ttl": "1h"}}, {}),
        ({}, {"thinking": {"type": "enabled", "budget_tokens": 512}}, {}),
        ({}, {"thread": {"type": "create"}}, {}),
        ({}, {}, {"authorization": "Bearer sk-ant-oat01-dummy"}),
        ({}, {}, {"anthropic-beta": "oauth-2025-04-20"}),
    ],
)
@use_virtual_time
async def test_excluded_request_is_not_renewed(tmp_path, settings, options, headers):
    async with open_proxy(tmp_path, **settings) as proxy:
        agent = create_agent(proxy, **options)
        agent.headers |= headers
        await agent.act()
        await sleep(proxy, 7200)
        assert len(proxy.provider.requests) == 1


@pytest.mark.parametrize(
    ("script", "mode", "token_count", "expected_triggers"),
    [
        (CALLS, "tools", 2000, ["tools"] * 6),
        ([DONE], "tools", 60_000, []),
        ([DONE], "idle", 60_000, ["idle"] * 3),
        ([DONE], "idle", 40_000, []),
    ],
)
@use_virtual_time
async def test_renewals_of_an_abandoned_conversation_end(tmp_path, script, mode, token_count, expected_triggers):
    async with open_proxy(tmp_path, script, cache_renewal=mode) as proxy:
        await create_agent(proxy, token_count).act()
        await sleep(proxy, 7200)
        assert [record["trigger"] for record in await proxy.records("cache/renewed")] == expected_triggers


@pytest.mark.parametrize(
    ("options", "refused_limits", "expected_limits"),
    [({"tool_choice": {"type": "any"}}, (), [1, 1]), ({}, (0,), [0, 1, 1]), ({}, (0, 1), [0, 1])],
)
@use_virtual_time
async def test_output_limit_is_the_least_that_is_accepted(tmp_path, options, refused_limits, expected_limits):
    async with open_proxy(tmp_path) as proxy:
        proxy.provider.refused_limits = refused_limits
        agent = create_agent(proxy, **options)
        await agent.act()
        await sleep(proxy, 660)
        assert (await agent.finish())[-1].text == "Done."
        assert [request.body["max_tokens"] for request in list_renewals(proxy)] == expected_limits
        statuses = [record["status"] for record in await proxy.records("cache/renewed")]
        assert statuses == [400 if limit in refused_limits else 200 for limit in expected_limits]


@use_virtual_time
async def test_renewal_that_writes_is_the_last(tmp_path):
    async with open_proxy(tmp_path, provider_ttl=60) as proxy:
        await create_agent(proxy).act()
        await sleep(proxy, 3600)
        assert [record["usage"]["cached"] for record in await proxy.records("cache/renewed")] == [0]


@use_virtual_time
async def test_newer_request_on_another_replica_stops_renewals(tmp_path):
    async with open_proxy(tmp_path) as proxy, ProxyFixture(tmp_path) as replica:
        replica.upstream = proxy.upstream
        await replica.restart(**SETTINGS)
        agent = create_agent(proxy)
        await agent.act()
        await sleep(proxy, 280)
        agent.url = replica.url
        await agent.finish()
        await sleep(replica, 3600)
        assert len(list_renewals(proxy)) == 1


@use_virtual_time
async def test_shutdown_cancels_renewals(tmp_path):
    async with open_proxy(tmp_path) as proxy:
        await create_agent(proxy).act()
        await proxy.stop()
        assert not [task for task in asyncio.all_tasks() if "run_logged" in repr(task)]
        await asyncio.sleep(3600)
        assert list_renewals(proxy) == []


@pytest.mark.parametrize(("tool_seconds", "expected_count"), [(280, 5), (400, 7)])
@use_virtual_time
async def test_renewals_stop_only_where_they_have_not_paid(tmp_path, tool_seconds, expected_count):
    async with open_proxy(tmp_path, [CALLS[0], DONE]) as proxy:
        for _ in range(7):
            agent = create_agent(proxy)
            await agent.act()
            await sleep(proxy, tool_seconds)
            await agent.act()
        assert len(list_renewals(proxy)) == expected_count


@pytest.mark.parametrize(
    ("settings", "restarts", "command_seconds", "expected_steps", "expected_triggers"),
    [
        ({}, False, 110, 2, ["step"]),
        ({"cache_renewal": "off"}, False, 110, 0, []),
        ({"cache_renewal": "off"}, False, 10, 2, []),
        ({}, True, 110, 0, []),
        ({}, True, 10, 2, []),
    ],
)
@use_virtual_time
async def test_step_is_renewed_or_deferred(
    tmp_path, settings, restarts, command_seconds, expected_steps, expected_triggers
):
    async with open_proxy(tmp_path, PLAN, **settings) as proxy:
        agent, step_count = create_agent(proxy), 0
        while (turn := await agent.act()).calls:
            step_count += turn.step is not None
            if restarts and not turn.step:
                await proxy.restart(**SETTINGS)
            await sleep(proxy, command_seconds)
        assert step_count == expected_steps
        assert await proxy.deferrals() == ([] if expected_steps else ["cache-aging"])
        assert [record["trigger"] for record in await proxy.records("cache/renewed")] == expected_triggers
        assert proxy.provider.charges[-1].usage.cached > 2000


@use_virtual_time
async def test_step_is_deferred_when_an_openai_entry_is_aging(tmp_path):
    async with ProxyFixture(tmp_path) as proxy, BillingProvider(PLAN, clock=time.monotonic) as provider:
        proxy.upstream = provider.url
        await proxy.restart(**SETTINGS)
        agent = proxy.agent("responses")
        agent.system = "text" * 2000
        await agent.act(result())
        await sleep(proxy, 110)
        assert (await agent.act()).step
        await sleep(proxy, 110)
        assert (await agent.act()).text == "Done."
        assert await proxy.deferrals() == ["cache-aging"]


def test_requests_are_held_only_within_the_memory_limit():
    renewer, request = Renewer(None, ""), HeldRequest({}, Caller(), None, bytes(MAX_HELD_BYTES // 2), 0)
    assert [renewer.reserve_memory(request), renewer.reserve_memory(request)] == [True, False]
    renewer.release_memory(request)
    assert renewer.reserve_memory(request)


WAITING_AGENT = """
import json, os, time, urllib.request
tools = [{"name": "bash", "input_schema": {"type": "object"}}]
messages = [{"role": "user", "content": "text" * 2000}]
body = {"model": "claude-test", "max_tokens": 99, "tools": tools, "messages": messages}
data = json.dumps(body | {"cache_control": {"type": "ephemeral"}}).encode()
headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/messages", data, headers)).read()
while not os.path.exists("exit"):
    time.sleep(0.05)
"""


async def test_renewal_counts_toward_an_attempt_and_ends_with_it(tmp_path):
    """This runs in real time, because the agent is a process."""
    (work := tmp_path / "attempt/work").mkdir(parents=True)
    async with (
        open_proxy(tmp_path, cache_ttl=4, upstream_key="real-key") as proxy,
        open_attempt_runner(proxy.service.settings, proxy.service.ledger) as runner,
    ):
        calls, spec = [], AgentSpec(agent=[sys.executable, "-ISc", WAITING_AGENT])
        attempt = asyncio.create_task(runner.run(Attempt("att-1", spec, "task", work, on_call=calls.append)))
        await wait_until(lambda: len(calls) > 1, timeout=60)
        (work / "exit").touch()
        await attempt
        assert not [task for task in asyncio.all_tasks() if "run_logged" in repr(task)]
        assert count_tokens(calls[1]) == proxy.provider.charges[1].usage.input
        assert list_renewals(proxy)[0].headers["x-api-key"] == "real-key"
        assert (await proxy.records("cache/renewed"))[0]["attempt"] == "att-1"


@use_virtual_time
async def test_burst_of_abandoned_conversations_is_renewed_only_as_a_sample(tmp_path):
    """An application that uses a tool call as structured output never sends a result."""
    async with open_proxy(tmp_path) as proxy:
        for _ in range(12):
            await create_agent(proxy, harness=None).act()
        await sleep(proxy, 7200)
        assert len({record["conversation"] for record in await proxy.records("cache/renewed")}) == 5


@use_virtual_time
async def test_gpt_model_behind_a_messages_gateway_is_not_renewed(tmp_path):
    async with open_proxy(tmp_path, provider_ttl=1800, prices={"gpt-test": PRICES["claude-test"]}) as proxy:
        agent = create_agent(proxy)
        agent.model = "gpt-test"
        await agent.act()
        await sleep(proxy, 660)
        assert proxy.provider.charges[0].usage.cache_write > 0
        assert len(list_renewals(proxy)) == 0


@use_virtual_time
async def test_conversation_without_a_reported_write_is_not_renewed(tmp_path):
    """A gateway that maps Claude's model names to a model with an implicit cache reports only reads."""
    async with open_proxy(tmp_path) as proxy:
        writer, reader = create_agent(proxy, harness=None), create_agent(proxy, harness=None)
        reader.system, reader.key = writer.system, writer.key
        await writer.finish()
        await reader.act()
        await sleep(proxy, 660)
        usage = proxy.provider.charges[len(CALLS)].usage
        assert (usage.cached > 0, usage.cache_write) == (True, 0)
        assert len(list_renewals(proxy)) == 0


@use_virtual_time
async def test_renewal_that_produces_a_reply_is_the_last(tmp_path):
    async with open_proxy(tmp_path) as proxy:
        handle_request = proxy.provider.handle_request

        def ignore_output_limit(request):
            request.body["max_tokens"] = 1000
            handle_request(request)

        proxy.provider.handle_request = ignore_output_limit
        await create_agent(proxy).act()
        await sleep(proxy, 900)
        assert [record["usage"]["output"] > 1 for record in await proxy.records("cache/renewed")] == [True]
