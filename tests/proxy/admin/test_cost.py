"""`/api/cost`, the cost metrics and the Cost page, on records with a known bill."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect
from prometheus_client.parser import text_string_to_metric_families

from ledger.changes import Event
from tests.support.browser import open_api_client, open_panel
from tests.support.ledgers import build_call_completed, run_foregone
from tests.support.proxy_fixture import DONE

PRICES = {"priced": {"input": 10, "cache_read": 1, "cache_write": 20, "output": 100}}
MARKUP = "<img src=x onerror=alert(1)>"
EXPECTED_PARTS = {"cache_read": 0.1, "first_write": 2, "input": 0.03, "output": 0.3, "cache_miss": 2, "renewal": 0.1}


def build_usage(cached=0, written=0, uncached=1000, output=1000):
    return {"input": cached + written + uncached, "cached": cached, "cacheWrite": written, "output": output}


def build_call(usage, conversation="conv-1", **fields):
    defaults = {"model": "priced", "dialect": "messages", "addedBytes": 0, "toolsDigest": "a", "user": MARKUP}
    return build_call_completed(conversation, usage=usage, **defaults | fields)


def build_renewal(**fields):
    subject = {"conversation": "conv-1", "harness": "pi", "model": "priced", "provider": "127.0.0.1"}
    outcome = {"status": 200, "error": None, "usage": build_usage(100_000, uncached=0, output=0)}
    return Event(
        "cache/renewed", subject | {"dialect": "messages", "attempt": None, "trigger": "tools"} | outcome | fields
    )


FIRST_CALL = build_call(build_usage(written=100_000), schemaBytes={MARKUP: 4000}, resultBytes={"bash": 800})
MISSED_CALL = build_call(build_usage(written=100_000), toolsDigest="b")
LATER_EVENTS = [build_renewal(), build_call(build_usage(cached=100_000)), MISSED_CALL]
UNPRICED_CALL = build_call(build_usage(), "conv-2", model=MARKUP, user="bob")


@pytest.fixture
async def client(proxy, store):
    await proxy.start([DONE], store=store, prices=PRICES)
    async with open_api_client(proxy.service) as client:
        yield client


async def get_cost(client, status=200, **query):
    response = await client.get("/api/cost", params=query)
    assert response.status == status, await response.text()
    return await response.json()


async def scrape_metrics(client):
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


async def test_the_report_follows_new_records_and_equals_the_command(proxy, client):
    assert (await get_cost(client, by="model"))["rows"] == []
    await proxy.service.ledger.commit(FIRST_CALL)
    assert (await get_cost(client, by="model"))["total"]["usd"] == 2.11
    await proxy.service.ledger.commit(*LATER_EVENTS, UNPRICED_CALL)

    report, concurrent_report = await asyncio.gather(*(get_cost(client, by="model") for _ in range(2)))

    assert report["total"]["parts"] == EXPECTED_PARTS
    assert [(row["key"], row["unpriced_calls"]) for row in report["rows"]] == [("priced", 0), (MARKUP, 1)]
    config = proxy.state_dir / "prices.toml"
    config.write_text("[prices.priced]\n" + "".join(f"{name} = {usd}\n" for name, usd in PRICES["priced"].items()))
    arguments = "cost", "--by", "model", "--json", "--config", config
    assert (
        report
        == concurrent_report
        == json.loads(await asyncio.to_thread(run_foregone, proxy.service.settings, *arguments))
    )
    assert (await get_cost(client, until="1d"))["rows"] == (await get_cost(client, since="2999-01-01"))["rows"] == []


async def test_a_conversation_resumed_from_before_the_range_shows_its_cache_miss(proxy, client):
    await proxy.service.ledger.commit(FIRST_CALL)
    backdate = "UPDATE records SET line = replace(line, ?, ?)", [f'"{datetime.now(UTC).year}-', '"2020-']
    await proxy.service.ledger.transact(lambda transaction: transaction.execute(*backdate))
    since = "2021-01-01"
    assert (await get_cost(client, since=since))["rows"] == []
    await proxy.service.ledger.commit(MISSED_CALL)

    total = (await get_cost(client, since=since))["total"]

    assert (total["calls"], total["misses"]["tools_changed"]) == (1, 2)


async def test_an_invalid_parameter_is_named_in_a_400(client):
    for query in ({"by": "colour"}, {"since": "yesterday"}, {"until": ""}, {"since": "1h", "until": "2h"}):
        assert (await get_cost(client, 400, **query))["error"].startswith(next(iter(query)))
    assert (await get_cost(client, since="0001-01-01", until="9999-12-31T23:59"))["rows"] == []


async def test_an_invalid_record_is_reported_and_does_not_fail_the_scrape(proxy, client):
    await proxy.service.ledger.commit(build_call(build_usage(), toolsDigest=1))

    assert "toolsDigest" in (await get_cost(client, 500))["error"]
    assert (await scrape_metrics(client))["foregone_store_available",] == 1


async def test_the_metrics_have_the_same_figures(proxy, client):
    await proxy.service.ledger.commit(FIRST_CALL)
    assert (await scrape_metrics(client))["foregone_cost_usd_total", "pi", "first_write"] == 2
    await proxy.service.ledger.commit(*LATER_EVENTS, UNPRICED_CALL)

    samples = await scrape_metrics(client)

    assert {part: samples["foregone_cost_usd_total", "pi", part] for part in EXPECTED_PARTS} == EXPECTED_PARTS
    assert samples["foregone_cache_miss_usd_total", "tools_changed", "pi"] == 2
    assert samples["foregone_overhead_usd_total", "pi", "renewals"] == 0.1
    assert samples["foregone_cache_renewals_total", "pi"] == samples["foregone_unpriced_calls_total", "pi"] == 1


@pytest.mark.browser
async def test_the_panel_opens_on_the_cost_page(proxy):
    expect.set_options(timeout=20_000)
    await proxy.start([DONE], prices=PRICES)
    async with open_panel(proxy.service, viewport={"width": 360, "height": 700}) as page:
        await expect(page.get_by_text("foregone exec --upstream")).to_be_visible()
        await proxy.service.ledger.commit(UNPRICED_CALL)
        await expect(page.locator(".stats dd").first).to_have_text("unpriced")
        assert "$" not in await page.inner_text("main")

        await proxy.service.ledger.commit(FIRST_CALL, *LATER_EVENTS, build_renewal(status=429, usage=None))
        await expect(page.locator(".stats dd").first).to_have_text("$4.53")
        await expect(page.get_by_role("img", name="Dollars by day").locator("g")).to_have_count(30)
        await expect(page.get_by_role("row").filter(has_text=MARKUP)).to_contain_text("unpriced")
        await expect(page.locator(".ranking li")).to_contain_text(["The tools changed", "Renewals", MARKUP, "bash"])
        await expect(page.locator(".advice li").first).to_contain_text("$2.00The tools changed")
        text = await page.inner_text("main")
        assert "list prices" in text and "saved" not in text.lower()
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        await page.get_by_label("Group by").select_option("user")
        await expect(page.locator("tbody td:first-child")).to_have_text([MARKUP, "bob", "Total"])
        await expect(page.locator("body img")).to_have_count(0)
        await page.get_by_label("Period").select_option("all")
        await page.get_by_label("Group by").select_option("conversation")
        await page.reload()
        await expect(page.get_by_role("img", name="Dollars by day").locator("g")).to_have_count(1)
        await page.get_by_role("link", name="conv-1").click()
        await expect(page.locator(".timeline li.between")).to_contain_text(["status 429", "100,000 tokens read"])

        await proxy.service.ledger.commit(build_call(build_usage(), "conv-3", mode="holdout"))
        await page.get_by_role("link", name="Savings").click()
        await expect(page.get_by_role("row").filter(has_text="Dollars")).to_contain_text("$0.11")
