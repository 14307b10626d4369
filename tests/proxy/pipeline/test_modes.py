"""Back-off and the holdout through the real proxy. The scripted model measures usage under an ideal cache."""

import asyncio
import json
import random
from itertools import count

from guards.cost.prices import Prices
from ledger.storage.store import StoreUnavailable
from proxy.demo.scripted import ScriptedTurn
from tests.support.agent import result
from tests.support.ledgers import run_foregone
from tests.support.proxy_fixture import DONE, bash, step

_tasks = count()


class Model:
    """Makes four calls, as one plan if it `plans` and is asked to."""

    def __init__(self, plans=False):
        self.plans = plans

    def __call__(self, request):
        if self.plans and "then" in request.tools["bash"]["properties"]:
            return DONE if request.turns else ScriptedTurn(calls=[bash("0", step("1"), step("2"), step("3"))])
        return ScriptedTurn(calls=[bash(str(request.turns))]) if request.turns < 4 else DONE


def create_agent(proxy, opening=6000):
    agent = proxy.agent(stream=False)
    agent.system = f"Task {next(_tasks)}. ".ljust(opening, "x")
    return agent


async def run_conversations(proxy, conversations, **options):
    """Return whether each was asked for plans."""
    asked = []
    for _ in range(conversations):
        agent = create_agent(proxy, **options)
        while (await agent.act(result(0, "y" * 400))).calls:
            pass
        await proxy.service.ledger.commit()
        asked.append(b'"then"' in proxy.provider.requests[-1].raw)
    return asked


async def price_of(proxy, mode=None):
    calls = [call["usage"] for call in await proxy.records("call/completed") if mode in (None, call["mode"])]
    return sum(Prices().compute_price(usage["input"], usage["cached"], 0, usage["output"]) for usage in calls)


async def command(proxy, *arguments):
    return await asyncio.to_thread(run_foregone, proxy.service.settings, *arguments)


async def test_100_short_conversations_without_a_plan_cost_under_1_percent_more_across_a_restart(proxy):
    await proxy.start(Model(), backoff=True)
    asked = await run_conversations(proxy, 50)
    await proxy.restart(backoff=True)
    asked += await run_conversations(proxy, 50)

    direct = await price_of(proxy, "backoff") / asked.count(False)
    assert await price_of(proxy, "planning") / asked.count(True) > 1.05 * direct
    assert await price_of(proxy) < 1.01 * 100 * direct
    assert asked[0] and any(asked[20:])
    assert "backed-off  Plans have not paid for the instruction" in await command(proxy, "status")


async def test_a_model_that_starts_to_plan_is_noticed(proxy):
    await proxy.start(model := Model(), backoff=True)
    assert (await run_conversations(proxy, 12, opening=60_000))[-1] is False
    model.plans = True

    assert (await run_conversations(proxy, 17, opening=60_000))[-5:] == [True] * 5
    [route] = json.loads(await command(proxy, "status", "--json"))["backoff"]["routes"]
    assert (route["harness"], route["model"], route["decision"]) == ("json", "test-model", "paying")


async def test_conversations_in_progress_are_all_asked_for_plans(proxy):
    await proxy.start(Model(), backoff=True)
    for _ in range(15):
        await create_agent(proxy).act()

    assert {call["mode"] for call in await proxy.records("call/completed")} == {"planning"}


async def test_one_trial_goes_out_of_a_burst_and_other_models_are_not_affected(proxy):
    await proxy.start(Model(), backoff=True)
    assert await run_conversations(proxy, 19, opening=100_000) == [True] * 10 + [False] * 9
    other = create_agent(proxy)
    other.model = "other"

    await asyncio.gather(other.ask(), *(create_agent(proxy).ask() for _ in range(12)))

    asked = [request.body["model"] for request in proxy.provider.requests[-13:] if b'"then"' in request.raw]
    assert sorted(asked) == ["other", "test-model"]


async def test_the_last_decision_stands_while_the_store_hangs_or_fails(proxy, monkeypatch):
    await proxy.start(Model(), backoff=True)
    assert (await run_conversations(proxy, 6))[-1] is False

    async def hung_read(work, timeout=None):
        await asyncio.sleep(0.5)
        raise StoreUnavailable("down")

    monkeypatch.setattr(proxy.service.ledger, "read", hung_read)
    for _ in range(2):
        await create_agent(proxy).ask()

    assert not any(b'"then"' in request.raw for request in proxy.provider.requests[-2:])


async def test_the_holdout_is_drawn_before_back_off_and_measures_a_saving(proxy):
    random.seed(1)
    await proxy.start(Model(plans=True), backoff=True, holdout=0.5)
    asked = await run_conversations(proxy, 4, opening=60_000)
    assert "Not enough data" in await command(proxy, "holdout")
    asked += await run_conversations(proxy, 56, opening=60_000)

    [route] = json.loads(await command(proxy, "holdout", "--json"))["routes"]
    assert (route["control"]["measured"], route["treated"]["measured"]) == (asked.count(False), asked.count(True))
    assert (route["measures"]["calls"]["control"], route["measures"]["calls"]["treated"]) == (5, 2)
    assert route["verdict"] == "cheaper"
