import asyncio
import json

import pytest

from proxy.reports.status import get_status
from proxy.state.stores import open_ledger
from tests.support import sample_conversation
from tests.support.browser import open_api_client
from tests.support.ledgers import LedgerBuilder, build_call_completed, run_foregone


@pytest.fixture
async def client(proxy, store):
    await proxy.start(sample_conversation.SCRIPT, store=store)
    async with open_api_client(proxy.service) as client:
        yield client


async def get_json(client, path, status=200, **query):
    response = await client.get(f"/api/{path}", params=query)
    assert response.status == status, await response.text()
    return await response.json()


async def get_all_pages(client, path, name, **query):
    page = await get_json(client, path, **query)
    return page[name] + (
        await get_all_pages(client, path, name, **query | {"before": page["next"]}) if page["next"] else []
    )


async def read_next_record(stream):
    async with asyncio.timeout(20):
        while b"data: " not in (event := await stream.content.readuntil(b"\n\n")):
            assert event
    fields = dict(line.split(": ", 1) for line in event.decode().strip().split("\n"))
    return fields["id"], json.loads(fields["data"])


async def test_conversations_come_newest_first_with_their_totals(proxy, client):
    ids = [await sample_conversation.run_conversation(proxy) for _ in range(3)]

    rows = await get_all_pages(client, "conversations", "conversations", limit=2)

    assert [row["id"] for row in rows] == ids[::-1]
    assert rows[0] == await get_json(client, f"conversations/{ids[-1][:12]}")
    counts = {"turns": 11, "calls": 7, "substitutions": 4, "certificates": 4, "plans": 3, "rejected_plans": 1}
    counts |= {"guards_passed": 4, "guards_failed": 1, "guards_unknown": 1, "input_tokens": 57_750}
    assert rows[0].items() >= counts.items()
    assert (await get_json(client, "status"))["counters"]["calls"] == 21
    assert (await get_json(client, "conversations", harness="pi"))["conversations"] == []
    assert "more than one" in (await get_json(client, "conversations/conv-", 400))["error"]


@pytest.mark.parametrize("limit", [1, 4, 50])
async def test_turns_keep_their_numbers_under_any_filter_and_page_size(proxy, client, limit):
    base = f"conversations/{await sample_conversation.run_conversation(proxy)}"
    expected = {
        "all": [*range(11, 0, -1)],
        "substituted": [10, 9, 8, 3],
        "provider": [11, 7, 6, 5, 4, 2, 1],
        "plans": [],
    }
    for kind, turns in expected.items():
        entries = await get_all_pages(client, f"{base}/timeline", "entries", kind=kind, limit=limit)
        assert [entry["turn"] for entry in entries if entry["turn"]] == turns
    calls = await get_all_pages(client, f"{base}/calls", "calls", limit=limit)
    assert [(call["call"], call["usage"]["input"]) for call in calls] == [(n + 1, 4200 + 1350 * n) for n in range(7)][
        ::-1
    ]


async def test_a_step_that_was_never_served_is_not_counted_as_a_turn(proxy, client):
    ledger = proxy.service.ledger
    builder = LedgerBuilder(ledger.keys)
    for batch in (
        [build_call_completed()],
        builder.build_stored(),
        builder.build_substituted(1),
        builder.build_uncertified(1),
        [build_call_completed()],
    ):
        await ledger.commit(*batch)

    entries = await get_all_pages(client, "conversations/conv-1/timeline", "entries", limit=1)

    assert [entry["turn"] for entry in entries] == [2, None, None, 1]
    assert "never served" in entries[1]["words"]


async def test_a_plan_links_to_its_evidence_and_certificates(proxy, client):
    await sample_conversation.run_conversation(proxy)
    plan = await get_json(client, f"plans/{(await proxy.records('plan/stored'))[0]['plan']}")

    failed, stopped = plan["steps"]
    assert (failed["summary"], failed["state"], failed["result"]["outcome"]) == ("pytest -q", "certified", "failed")
    assert (stopped["state"], stopped["reason"]) == ("deferred", "guard-failed")
    assert "1 failed" in (await get_json(client, f"evidence/{failed['result']['content']}"))["receipt"]["stdout"]
    assert (await get_json(client, f"records/{failed['certificate']['id'][:16]}"))["record"] == failed["certificate"]


async def test_bad_requests_name_their_cause(proxy, client):
    base = f"conversations/{await sample_conversation.run_conversation(proxy)}"
    for value in ("0", "1001", "-1", "x", "", "1.5", "²", "9" * 5000):
        assert "limit must be a whole number" in (await get_json(client, "conversations", 400, limit=value))["error"]
    assert "before must" in (await get_json(client, f"{base}/calls", 400, before=2**63))["error"]
    assert "after must" in (await get_json(client, "events", 400, after="x"))["error"]
    assert "kind must be one of" in (await get_json(client, f"{base}/timeline", 400, kind="x"))["error"]
    for path in ("conversations", "plans", "records", "evidence", "nothing"):
        assert "no such" in (await get_json(client, f"{path}/'%00%FF", 404))["error"]


async def test_an_unavailable_store_returns_503(proxy):
    proxy.state_dir.mkdir()
    (proxy.state_dir / "ledger.sqlite3").write_bytes(b"not a database" * 100)
    await proxy.start([])
    async with open_api_client(proxy.service) as client:
        for path in ("status", "conversations", "events"):
            assert "the store is unavailable: " in (await get_json(client, path, 503))["error"]


async def test_records_are_filtered_by_prefix_and_conversation(proxy, client):
    first, _ = [await sample_conversation.run_conversation(proxy) for _ in range(2)]
    all_records = await proxy.records()

    page = await get_json(client, "records", event=["plan/*", "step/def"], conversation=first)

    expected = [record for record in all_records if record["event"].startswith(("plan/", "step/deferred"))]
    assert page == {"records": expected[: len(expected) // 2], "cursor": len(all_records)}
    assert await get_json(client, "records", event="nothing/") == {"records": [], "cursor": len(all_records)}
    assert await get_json(client, "records", after=3, limit=2) == {"records": all_records[3:5], "cursor": 5}


async def test_the_stream_resumes_with_no_gap_and_no_repeat(proxy, client):
    await sample_conversation.run_conversation(proxy)
    steps = [record for record in await proxy.records() if record["event"].startswith("step/")]
    received, headers = [], {}
    for _ in steps:
        async with client.get("/api/events?after=0&event=step/", headers=headers) as stream:
            headers["Last-Event-ID"], record = await read_next_record(stream)
        received.append(record)
    assert received == steps


@pytest.mark.parametrize("cursor", ["", "&after=999999"])
async def test_the_stream_shows_what_another_writer_adds(proxy, client, cursor):
    await proxy.service.ledger.commit(build_call_completed("mine", model="earlier"))
    async with client.get(f"/api/events?conversation=mine{cursor}") as stream:
        async with open_ledger(proxy.service.settings, echo=False) as other:
            other.write(build_call_completed("theirs"), build_call_completed("mine", model="later\n\ndata: x"))
        assert (await read_next_record(stream))[1]["payload"]["model"] == "later\n\ndata: x"


async def test_the_status_is_what_the_command_prints(proxy, client):
    await sample_conversation.run_conversation(proxy)
    await proxy.records()
    assert await get_json(client, "status") == await asyncio.to_thread(get_status, proxy.service.settings)


async def test_status_and_show_distinguish_certified_from_succeeded(proxy, client):
    conversation = await sample_conversation.run_conversation(proxy)

    status = await asyncio.to_thread(run_foregone, proxy.service.settings, "status")
    details = await asyncio.to_thread(run_foregone, proxy.service.settings, "show", conversation)

    assert "only a holdout measures savings" in status
    assert "step 1, bash: Outcome: failed (exit code 1)" in details
    assert "bash: certified. Outcome: failed (exit code 1)" in details


async def test_status_explains_the_reviewed_mode(proxy, client):
    await proxy.service.ledger.commit(build_call_completed(mode="reviewed"))

    status = await asyncio.to_thread(run_foregone, proxy.service.settings, "status")

    assert "auto mode" in status and "--permission-mode acceptEdits" in status
