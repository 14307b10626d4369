import json
import re

import pytest
from aiohttp import web

from proxy.cost.report import load_cost_report
from proxy.demo.scripted import ScriptedTurn
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings
from tests.support.agent import DIALECTS, schema
from tests.support.provider import Rules
from tests.support.proxy_fixture import DONE, bash


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_records_hold_labels_digests_and_new_sizes(proxy, dialect):
    await proxy.start([ScriptedTurn("", [bash("ls"), bash("pwd")]), DONE], project_label="shop")
    agent = proxy.agent(dialect)
    agent.tools |= {"mcp__docs__search": schema("query"), "mcp__docs__fetch": schema("url")}
    agent.headers |= {"x-foregone-user": "alice", "session-id": "s" * 300}
    await agent.act("first output", "second output")
    await agent.fork().ask()
    await agent.ask()

    first, side, second = records = await proxy.records("call/completed")
    assert {(each["user"], each["project"], each["session"]) for each in records} == {("alice", "shop", "s" * 200)}
    assert [each["toolCalls"] for each in records] == [2, 0, 0]
    assert len({(each["toolsDigest"], each["systemDigest"]) for each in records}) == 1
    assert first["turnDigest"] == side["parentDigest"] == second["parentDigest"]
    assert first["schemaBytes"].keys() == {"bash", "edit", "write", "mcp__docs"}
    assert ["schemaBytes" in each for each in records] == [True, False, False]
    assert [each.get("resultBytes") for each in records] == [None, {"bash": 25}, None]
    assert "first output" not in json.dumps(records)

    price_book = get_price_book(Settings(prices={"test-model": {"input": 1, "output": 5}}))
    report = await proxy.service.ledger.read(lambda session: load_cost_report(session, price_book, "user"))
    assert [(row["key"], row["calls"]) for row in report["rows"]] == [("alice", 3)]
    assert report["total"]["usd"] > 0
    assert report["total"]["context"]["results"] == {"bash": 7}


async def test_changed_tools_and_system_prompt_change_their_digests(proxy):
    await proxy.start([ScriptedTurn("", [bash("ls")])] * 3, enabled=False, rules=Rules(only_grows=False))
    agent = proxy.agent("messages")
    await agent.act()
    agent.tools["edit"] = schema("path", "patch")
    await agent.act()
    agent.system = "You review code."
    await agent.act()

    first, second, third = await proxy.records("call/completed")
    assert first["toolsDigest"] != second["toolsDigest"] == third["toolsDigest"]
    assert first["systemDigest"] == second["systemDigest"] != third["systemDigest"]
    assert second["schemaBytes"]["edit"] < first["schemaBytes"]["edit"]
    assert "schemaBytes" not in third


async def test_the_default_user_is_a_digest_of_the_key_in_any_header(proxy):
    await proxy.start([DONE])
    chat, messages, other = proxy.agent("chat"), proxy.agent("messages"), proxy.agent("chat")
    other.key = "key-2"
    for agent in (chat, messages, other):
        await agent.ask()

    records = await proxy.records("call/completed")
    assert records[0]["user"] == records[1]["user"] != records[2]["user"]
    assert re.fullmatch("key-[0-9a-f]{12}", records[0]["user"])
    assert not records[0].keys() & {"project", "session", "retry", "cacheTtl", "parentDigest"}


async def test_labels_do_not_go_upstream_and_a_retry_is_marked(proxy):
    header_names = []

    async def reject_plan_prompt(request):
        header_names.extend(name.lower() for name in request.headers)
        if "CHISEL_PLAN" in await request.text() or '"then"' in await request.text():
            return web.json_response({"error": {"message": "invalid schema"}}, status=400)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
        return web.json_response({"id": "1", "object": "chat.completion", "choices": [choice]})

    await proxy.start_with(reject_plan_prompt)
    agent = proxy.agent("chat", stream=False)
    agent.headers |= {"x-foregone-user": "alice", "x-foregone-project": "shop"}
    await agent.ask()

    rejected, retry = await proxy.records("call/completed")
    assert [name for name in header_names if name.startswith("x-foregone")] == []
    assert (rejected["project"], rejected.get("retry"), retry["retry"]) == ("shop", None, True)
    assert ["schemaBytes" in each for each in (rejected, retry)] == [False, True]


@pytest.mark.parametrize(
    ("dialect", "options", "settings", "expected"),
    [
        ("messages", {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, {}, 3600),
        ("messages", {"system": [{"type": "text", "text": "x", "cache_control": {"ttl": "1h"}}]}, {}, 3600),
        ("responses", {"prompt_cache_options": {"ttl": "12h"}}, {}, 43_200),
        ("chat", {"prompt_cache_retention": "24h"}, {"cache_ttl": 20}, 20),
        ("chat", {"cache_control": {"ttl": ["1h"]}}, {}, None),
    ],
)
async def test_the_cache_lifetime_is_recorded(proxy, dialect, options, settings, expected):
    await proxy.start([DONE], **settings)
    await proxy.agent(dialect, **options).ask()
    assert [each.get("cacheTtl") for each in await proxy.records("call/completed")] == [expected]
