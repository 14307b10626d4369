"""The billing provider follows the published cache rules, and the virtual clock waits for pending work."""

import asyncio
import time

import pytest

from proxy.demo.scripted import ScriptedTurn
from tests.support.agent import AGENTS, http_client
from tests.support.billing import BillingProvider
from tests.support.billing_clock import run_in_virtual_time
from tests.support.raw import PATHS, parse_events

MARKER = {"cache_control": {"type": "ephemeral"}}
MARKER_1H = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
OPENAI_MARKER = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def build_block(token_count, marker=None):
    """The two quotation marks count as bytes."""
    return {"type": "text", "text": "x" * (4 * token_count - 2)} | (marker or {})


def build_body(*blocks, **fields):
    return {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": list(blocks)}]} | fields


class Client:
    def __init__(self, http):
        self.now, self.http = 0, http
        self.provider = BillingProvider([ScriptedTurn("x" * 40)], clock=lambda: self.now)

    async def send_request(self, body, dialect="messages"):
        return await self.http.post(self.provider.url.removesuffix("/v1") + PATHS[dialect], json=body)

    async def measure_cache(self, body, dialect="messages"):
        """Return the tokens read and written."""
        (await self.send_request(body, dialect)).raise_for_status()
        usage = self.provider.charges[-1].usage
        return usage.cached, usage.cache_write


@pytest.fixture
async def client():
    async with http_client() as http, (client := Client(http)).provider:
        yield client


async def test_entries_exist_only_at_breakpoints(client):
    first, second = build_block(1000), build_block(200)
    assert await client.measure_cache(build_body(first, second)) == (0, 0)
    assert await client.measure_cache(build_body(first, second | MARKER)) == (0, 1200)
    assert await client.measure_cache(build_body(first, second)) == (0, 0)
    assert await client.measure_cache(build_body(first, second, **MARKER)) == (1200, 0)
    assert await client.measure_cache(build_body(first, build_block(300, MARKER))) == (0, 1300)


@pytest.mark.parametrize(("token_count", "expected"), [(511, 0), (512, 512)])
async def test_minimum_length(client, token_count, expected):
    assert await client.measure_cache(build_body(build_block(token_count, MARKER))) == (0, expected)


@pytest.mark.parametrize(("added_count", "expected"), [(19, (1000, 19)), (20, (0, 1020))])
async def test_lookback_covers_20_positions(client, added_count, expected):
    await client.send_request(build_body(build_block(1000, MARKER)))
    assert (
        await client.measure_cache(build_body(build_block(1000), *[build_block(1)] * added_count, **MARKER)) == expected
    )


@pytest.mark.parametrize(("marker", "ttl"), [(MARKER, 300), (MARKER_1H, 3600)])
async def test_lifetime_counts_from_the_last_use(client, marker, ttl):
    for delay, expected in [(0, (0, 1000)), (ttl - 1, (1000, 0)), (ttl - 1, (1000, 0)), (ttl, (0, 1000))]:
        client.now += delay
        assert await client.measure_cache(build_body(build_block(1000, marker))) == expected


@pytest.mark.parametrize(
    ("change", "cached_layer_count"),
    [
        ({"model": "other"}, 0),
        ({"tools": [{"name": "other", "input_schema": {}}]}, 0),
        ({"system": [build_block(1001, MARKER)]}, 1),
        ({"speed": "fast"}, 1),
        ({"tool_choice": {"type": "any"}}, 2),
        ({"thinking": {"type": "adaptive"}}, 2),
        ({"output_config": {"effort": "low"}}, 2),
        ({"max_tokens": 7}, 3),
    ],
)
async def test_a_change_invalidates_its_layer_and_later_ones(client, change, cached_layer_count):
    tool = {"name": "bash", "description": "x" * 4000, "input_schema": {}} | MARKER
    body = build_body(build_block(1000, MARKER), tools=[tool], system=[build_block(1000, MARKER)])
    await client.send_request(body)
    read_tokens, _ = await client.measure_cache(body | change)
    assert read_tokens // 1000 == cached_layer_count


async def test_max_tokens_0_renews_for_one_read(client):
    body = build_body(build_block(1000, MARKER))
    await client.send_request(body)
    client.now = 290
    assert (await client.send_request(body | {"max_tokens": 0})).json()["content"] == []
    assert client.provider.charges[-1].usd == pytest.approx(1000 * 0.2 / 1e6)
    client.now = 580
    assert await client.measure_cache(body) == (1000, 0)
    assert [charge.is_renewal for charge in client.provider.charges] == [False, True, False]


@pytest.mark.parametrize(
    "body",
    [
        build_body(build_block(9), max_tokens=0, stream=True),
        build_body(build_block(9), max_tokens=0, thinking={"type": "enabled", "budget_tokens": 1024}),
        build_body(build_block(9), max_tokens=0, output_config={"format": {"type": "json_schema"}}),
        build_body(build_block(9), max_tokens=0, tool_choice={"type": "any"}),
        build_body(build_block(9, MARKER), build_block(9, MARKER_1H)),
        build_body(*[build_block(9, MARKER)] * 4, **MARKER),
    ],
)
async def test_a_refused_request_is_not_billed(client, body):
    assert (await client.send_request(body)).status_code == 400
    assert client.provider.charges == []


async def test_messages_usage_and_bill(client, stream):
    await client.send_request(build_body(build_block(1000, MARKER)))
    blocks = [build_block(1000), build_block(200, MARKER_1H), build_block(30, MARKER), build_block(4)]
    response = await client.send_request(build_body(*blocks, stream=stream))
    usage = (parse_events(response.content)[0]["message"] if stream else response.json())["usage"]
    assert usage | {"output_tokens": None} == {
        "input_tokens": 4,
        "cache_read_input_tokens": 1000,
        "cache_creation_input_tokens": 230,
        "cache_creation": {"ephemeral_5m_input_tokens": 30, "ephemeral_1h_input_tokens": 200},
        "output_tokens": None,
    }
    first_bill, second_bill = 1000 * 5 + 10 * 20, 1000 * 0.2 + 200 * 8 + 30 * 5 + 4 * 4 + 10 * 20
    assert client.provider.total_usd == pytest.approx((first_bill + second_bill) / 1e6)


def build_openai_body(dialect, *blocks, **fields):
    items = [{"role": "user", "content": [block]} for block in blocks]
    return {"model": "m", "messages" if dialect == "chat" else "input": items} | fields


@pytest.mark.parametrize("dialect", ["chat", "responses"])
@pytest.mark.parametrize(("added_count", "is_hit"), [(20, True), (21, False)])
async def test_openai_implicit_breakpoint(client, dialect, added_count, is_hit):
    usage = (await client.send_request(build_openai_body(dialect, build_block(2000)), dialect)).json()["usage"]
    written_tokens = usage["prompt_tokens_details" if dialect == "chat" else "input_tokens_details"][
        "cache_write_tokens"
    ]
    assert written_tokens > 2000
    client.now = 1799
    body = build_openai_body(dialect, build_block(2000), *[build_block(1)] * added_count)
    assert (await client.measure_cache(body, dialect))[0] == (written_tokens if is_hit else 0)


@pytest.mark.parametrize("dialect", ["chat", "responses"])
async def test_openai_explicit_mode_caches_only_at_markers(client, dialect):
    def build_explicit_body(*blocks):
        return build_openai_body(dialect, *blocks, prompt_cache_options={"mode": "explicit"})

    assert await client.measure_cache(build_explicit_body(build_block(2000)), dialect) == (0, 0)
    marked = build_block(2000, OPENAI_MARKER)
    _, written_tokens = await client.measure_cache(build_explicit_body(marked, build_block(500)), dialect)
    assert 2000 < written_tokens < 2500
    assert await client.measure_cache(build_explicit_body(marked, build_block(9)), dialect) == (written_tokens, 0)


def test_virtual_time_advances_only_when_no_work_is_pending():
    async def measure_intervals():
        async with BillingProvider([ScriptedTurn("Done.")]) as provider, http_client() as http:
            started_at, timer = time.monotonic(), asyncio.create_task(asyncio.sleep(3600))
            await asyncio.to_thread(time.sleep, 0.05)
            await AGENTS["chat"](http, provider.url.removesuffix("/v1")).ask()
            work_seconds = time.monotonic() - started_at
            await timer
            return work_seconds, time.monotonic() - started_at

    assert run_in_virtual_time(measure_intervals()) == pytest.approx((0, 3600))
