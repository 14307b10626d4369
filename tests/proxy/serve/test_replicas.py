"""Several processes on one store."""

import asyncio
import itertools
import json

import pytest

from proxy.demo.scripted import ScriptedTurn
from tests.support.provider import Rules
from tests.support.proxy_fixture import DONE, bash, step
from tests.support.waiting import wait_until

SECRET = "one secret for every replica"


async def start_replicas(deployment, store, **settings):
    """Start two replicas that share only the store and the secret."""
    shared = {"store": store, "secret": SECRET} | settings
    return [await deployment.serve(state_dir=deployment.state_dir / name, **shared) for name in "ab"]


def export_payloads(serve, event):
    records = map(json.loads, serve.run("export").stdout.splitlines())
    return [record["payload"] for record in records if record["event"] == event]


@pytest.mark.postgres
async def test_replicas_that_alternate_on_every_request_finish_a_plan(deployment, postgres):
    plan = ScriptedTurn(calls=[bash("make", step("a"), step("b"), step("c"))], thinking="Hm.")
    await deployment.start_provider([plan, DONE])
    pair = await start_replicas(deployment, postgres.create_database())

    for dialect in ("chat", "messages", "responses"):
        agent, turns = deployment.create_agent(pair[0], dialect), []
        for serve in itertools.islice(itertools.cycle(pair), 5):
            agent.url = serve.url
            turns.append(await agent.act())
        assert [turn.commands for turn in turns] == [["make"], ["a"], ["b"], ["c"], []]

    assert (len(deployment.provider.requests), deployment.provider.refusals) == (6, [])
    assert [serve.stop() for serve in pair] == [0, 0]
    assert len(export_payloads(pair[0], "step/certified")) == 9
    assert "9 derived again" in pair[1].run("verify").stdout


async def test_processes_that_race_for_a_step_serve_it_once(deployment, store):
    servers = await start_replicas(deployment, store) if store else [await deployment.serve(workers=2)]

    for _ in range(10):
        agent = deployment.create_agent(servers[0])
        await agent.act()
        forks = [agent.fork() for _ in range(8)]
        for agent_copy, serve in zip(forks, itertools.cycle(servers)):
            agent_copy.url = serve.url
        turns = await asyncio.gather(*(agent_copy.ask() for agent_copy in forks))
        assert sorted(bool(turn.step) for turn in turns) == [False] * 7 + [True]

    assert {serve.stop() for serve in servers} == {0}
    assert len(export_payloads(servers[0], "step/substituted")) == 10
    assert deployment.provider.refusals == []


@pytest.mark.postgres
@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_restarting_the_database_under_load_loses_no_request_and_no_record(deployment, postgres, mode):
    # With the store down, a replica cannot fold another's plan, and sends its steps as ordinary turns.
    first_turn = ScriptedTurn(calls=[bash("make", step("a"), step("b"))])
    await deployment.start_provider(lambda request: DONE if request.turns else first_turn, Rules(False, False))
    pair = await start_replicas(deployment, postgres.create_database(), store_timeout=1)
    served, finished, stop = [], [], asyncio.Event()

    async def run_agent():
        while not stop.is_set():
            agent = deployment.create_agent(pair[0])
            for serve in itertools.cycle(pair):
                agent.url = serve.url
                turn = await agent.act()
                served.extend(filter(None, [turn.step]))
                if not turn.calls:
                    break
            finished.append(agent)

    async def wait_for_growth(items):
        target_count = len(items) + 12
        await wait_until(lambda: len(items) >= target_count)

    async with asyncio.TaskGroup() as agents:
        for _ in range(6):
            agents.create_task(run_agent())
        await wait_for_growth(served)
        await asyncio.to_thread(postgres.stop, mode)
        try:
            await wait_for_growth(finished)
        finally:
            await asyncio.to_thread(postgres.start)
        await wait_for_growth(served)
        stop.set()

    assert [serve.stop() for serve in pair] == [0, 0]
    assert len(set(served)) == len(served)
    assert set(served) <= {payload["stepId"] for payload in export_payloads(pair[0], "step/substituted")}
    assert len(export_payloads(pair[0], "call/completed")) == len(deployment.provider.requests)
    assert pair[0].run("verify").returncode == 0
    assert deployment.provider.refusals == []
