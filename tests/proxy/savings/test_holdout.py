import asyncio
import json
import re

import pytest

from guards.cost.backoff import WINDOW
from ledger.changes import Event
from tests.support.browser import open_api_client, open_panel
from tests.support.ledgers import build_call_completed, run_foregone
from tests.support.proxy_fixture import DONE

HOSTILE = "<img src=x onerror=alert(1)>\x1b[31m\nforged"


def build_calls(mode, count, tokens, model="scripted", **overrides):
    usages = [{"input": tokens + 10 * (n % 2), "cached": 0, "cacheWrite": 0, "output": 10} for n in range(count)]
    fields = {"mode": mode, "model": model, "answered": True}
    names = [f"conv-{mode}-{len(model)}-{tokens}-{number}" for number in range(count)]
    return [
        build_call_completed(name, **fields | {"usage": usage} | overrides)
        for name, usage in zip(names, usages, strict=True)
    ]


@pytest.fixture
async def store_calls(proxy):
    async def store(*groups):
        await proxy.service.ledger.commit(*(event for group in groups for event in group))

    await proxy.start([DONE], backoff=True)
    return store


async def run_holdout(proxy, *options):
    return await asyncio.to_thread(run_foregone, proxy.service.settings, "holdout", *options)


async def test_randomized_conversations_are_compared_per_model_and_exclusions_are_listed(proxy, store_calls):
    await store_calls(
        build_calls("holdout", 20, 945),
        build_calls("planning", 10, 445),
        build_calls("backoff", 10, 945),
        build_calls("planning", 2, 1, usage=None),
        build_calls("joined-late", 3, 90_000),
        build_calls("planning", 30, 5, model="other"),
    )

    [route] = json.loads(await run_holdout(proxy, "--json"))["routes"]
    price = route["measures"]["price"]
    assert (price["control"], price["treated"], price["saving"]["value"]) == (1000, 750, 0.25)
    assert 0.1 < price["saving"]["low"] < 0.25 < price["saving"]["high"] < 0.4
    text = await run_holdout(proxy)
    assert route["usd"] is None and "unpriced" in text and "$" not in text
    assert "reported no usage: 2 (conv-planning-8-1-1, conv-planning-8-1-0)" in text
    assert "not eligible for plans, or outside the holdout period: 3" in text
    assert "Cost alone cannot show that tasks still succeed" in text
    assert "950.0" in await run_holdout(proxy, "--price-output", "0")
    assert "no conversation has been held out" in await run_holdout(proxy, "--since", "2999-01-01")


async def test_dollars_include_long_writes_and_renewals_at_the_models_prices(proxy, store_calls):
    fields = {"model": "claude-opus-5-6", "provider": "api.anthropic.com"}
    written = {"input": 100_000, "cached": 0, "cacheWrite": 100_000, "output": 1000}
    treated = build_calls("planning", 20, 0, usage=written, **fields)
    read = {"input": 100_000, "cached": 100_000, "cacheWrite": 0, "output": 0}
    renewals = [Event("cache/renewed", call.payload | {"usage": read, "trigger": "tools"}) for call in treated]
    controls = build_calls("holdout", 20, 0, usage=written | {"cacheWriteLong": 100_000}, **fields)
    await store_calls(controls, treated, renewals)

    [route] = json.loads(await run_holdout(proxy, "--json"))["routes"]

    assert (route["usd"]["control"], route["usd"]["treated"]) == pytest.approx((0.82, 0.54))
    assert (route["verdict"], route["prices"]) == ("cheaper", {"cached": 0.05, "cache_write": 1.25, "output": 5})
    assert "$0.8200" in await run_holdout(proxy)


@pytest.mark.parametrize(
    ("controls", "tokens", "verdict"), [(19, 500, "not-enough-data"), (20, 1000, "unclear"), (20, 1200, "dearer")]
)
async def test_the_verdict_follows_the_interval(proxy, store_calls, controls, tokens, verdict):
    await store_calls(build_calls("holdout", controls, 1000), build_calls("planning", 40, tokens))

    async with open_api_client(proxy.service) as client:
        [route] = (await (await client.get("/api/savings")).json())["holdout"]["routes"]
    assert route["verdict"] == verdict


async def test_traffic_from_before_and_after_the_holdout_is_excluded(proxy, store_calls):
    randomized = zip(build_calls("holdout", 25, 1000), build_calls("planning", 25, 1000), strict=True)
    await store_calls(build_calls("planning", 100, 100), *randomized, build_calls("planning", 100, 200))

    async with open_api_client(proxy.service) as client:
        [route] = (await (await client.get("/api/savings")).json())["holdout"]["routes"]
    assert (route["verdict"], route["treated"]["measured"]) == ("unclear", 24)
    assert [note[-6:] for note in route["notes"]] == [": 201."]


@pytest.mark.parametrize("mode", ["reviewed", "unrecognised", "no-tools", "code-mode", "server-state"])
async def test_ineligible_conversations_affect_neither_the_holdout_nor_backoff(proxy, store_calls, mode):
    await store_calls(build_calls("holdout", 20, 945), build_calls("planning", 20, 695))
    await store_calls(build_calls(mode, WINDOW, 90_000), build_calls(mode, 5, 1, harness=None))

    async with open_api_client(proxy.service) as client:
        report = await (await client.get("/api/savings")).json()

    [comparison], [backoff] = report["holdout"]["routes"], report["backoff"]["routes"]
    assert comparison["measures"]["price"]["saving"]["value"] == 0.25
    assert backoff["decision"] == "backed-off"


async def test_a_models_name_stays_text_on_a_terminal(proxy, store_calls):
    await store_calls(build_calls("holdout", 1, 1000, HOSTILE))

    assert "\\x1b[31m\\nforged" in await run_holdout(proxy)


@pytest.mark.browser
async def test_the_panel_shows_the_comparison_and_the_decision_as_they_arrive(proxy, store_calls):
    async with open_panel(proxy.service, "#/savings") as page:
        await page.get_by_text("no conversation has been held out").wait_for()
        await store_calls(build_calls("holdout", 20, 945, HOSTILE), build_calls("planning", 20, 695, HOSTILE))

        await page.get_by_role("row").filter(has_text=re.compile("^Price")).get_by_text("25%", exact=True).wait_for()
        text = await page.inner_text("main")
    assert "Plans have not paid for the instruction" in text
    assert "Cost alone cannot show that tasks still succeed" in text
    assert "<img src=x" in text and "unpriced" in text


@pytest.mark.postgres
async def test_postgresql_gives_the_same_verdict_and_decision(proxy, postgres):
    await proxy.start([DONE], store=postgres.create_database(), backoff=True)
    await proxy.service.ledger.commit(*build_calls("holdout", 20, 945), *build_calls("planning", 20, 695))
    async with open_api_client(proxy.service) as client:
        report = await (await client.get("/api/savings")).json()

    assert report["holdout"]["routes"][0]["measures"]["price"]["saving"]["value"] == 0.25
    assert report["backoff"]["routes"][0]["decision"] == "backed-off"
