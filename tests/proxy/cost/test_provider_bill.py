"""The report against a provider that bills by the published cache rules."""

from dataclasses import asdict

import pytest

from proxy.cost.report import load_cost_report
from proxy.demo.scripted import ScriptedTurn
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings
from tests.support.agent import result, schema
from tests.support.billing import ANTHROPIC, BillingProvider
from tests.support.provider import Rules
from tests.support.proxy_fixture import bash

PRICE_BOOK = get_price_book(Settings(prices={"test-model": asdict(ANTHROPIC.rates)}))
OUTPUT = result(0, "line of output\n" * 600)


@pytest.mark.parametrize("cause", [None, "expired", "tools_changed", "system_changed"])
async def test_the_report_equals_the_bill_and_finds_only_the_real_miss(proxy, dialect, cause):
    now = 0
    script = [ScriptedTurn("", [bash("make")])] * 5
    provider = BillingProvider(script, rules=Rules(only_grows=False), rates=ANTHROPIC.rates, clock=lambda: now)
    proxy.upstream = (await proxy.enter_async_context(provider)).url
    # To the report, each entry has expired by the next call. Only the provider's clock decides whether it really has.
    await proxy.restart(cache_ttl=1e-6, cache_renewal="off")
    agent = proxy.agent(dialect, **({"cache_control": {"type": "ephemeral"}} if dialect == "messages" else {}))
    await agent.act(OUTPUT)
    await agent.act(OUTPUT)
    await agent.act(OUTPUT)
    side_request = agent.fork()
    side_request.add_message("Summarize the conversation. " * 200)
    await side_request.ask()
    await proxy.service.ledger.commit()  # Records that are sealed together have the same time.
    if cause == "expired":
        now = 86_400
    elif cause == "tools_changed":
        agent.tools["search"] = schema("query")
    elif cause == "system_changed":
        agent.system = "You review code."
    agent.add_message("Continue. " * 2000)
    await agent.ask()

    await proxy.service.ledger.commit()
    total = (await proxy.service.ledger.read(lambda session: load_cost_report(session, PRICE_BOOK)))["total"]
    missed_usd = provider.charges[2].usage.input * ANTHROPIC.rates.cache_write / 1e6
    assert total["usd"] == pytest.approx(provider.total_usd)
    assert {name: usd for name, usd in total["misses"].items() if usd} == (
        {cause: pytest.approx(missed_usd)} if cause else {}
    )
