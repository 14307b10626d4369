import asyncio
import json
import random
import time

import pytest

from ledger.changes import Claim, Content, Event, RetentionUpdate, TurnRow
from ledger.maintenance import retention
from ledger.queries.records import list_records_after
from ledger.queries.status import list_routes
from proxy.reports.verify import verify_ledger
from proxy.state.stores import open_ledger
from tests.support.ledgers import LedgerBuilder, build_call_completed, list_events, load_stored_records
from tests.support.waiting import wait_until


async def test_every_record_is_stored_printed_and_notified_in_order(settings, capfd):
    notified = []
    async with open_ledger(settings, echo=True) as ledger:
        ledger.subscribe_records(lambda record: notified.append(record.event))
        ledger.write(Event("test/1", {}))
        ledger.write(Claim("a"), Event("test/2", {}))
        ledger.write(Claim("a"), Event("test/dropped", {}))
        ledger.write(Event("test/3", {}))
        assert await ledger.commit(Event("test/4", {}))
        assert list_events(load_stored_records(settings)) == ["test/1", "test/2", "test/3", "test/4"]
    assert notified[-5:] == ["test/1", "test/2", "test/3", "test/4", "proxy/stopped"]
    assert list(map(json.loads, capfd.readouterr().out.splitlines())) == load_stored_records(settings)


@pytest.mark.parametrize(("options", "level"), [({}, 2), ({"is_durable": False}, 0)], ids=["full", "off"])
async def test_commits_fsync_unless_the_store_is_temporary(local, options, level):
    async with open_ledger(local, echo=False, **options) as ledger:
        assert await ledger.transact(lambda work: work.execute("PRAGMA synchronous")) == [(level,)]


async def test_two_writers_racing_for_claims_acquire_each_once(settings):
    async with open_ledger(settings, echo=False) as first, open_ledger(settings, echo=False) as second:
        commits = [
            item.commit(Claim(f"k{n}"), Event("test/acquired", {"n": n}))
            for n in range(100)
            for item in (first, second)
        ]
        assert sum(await asyncio.gather(*commits)) == 100
    acquired = [
        record["payload"]["n"] for record in load_stored_records(settings) if record["event"] == "test/acquired"
    ]
    assert sorted(acquired) == list(range(100))
    assert verify_ledger(settings)["ok"]


async def test_a_batch_acquires_all_of_its_claims_or_none(settings):
    async with open_ledger(settings, echo=False) as ledger:
        assert await ledger.commit(Claim("b", "first"))
        assert not await ledger.commit(Claim("a"), Claim("b", "second"), TurnRow("k", "c", "{}", None))
        assert [await ledger.get_claim(key) for key in "ab"] == [None, "first"]
        assert await ledger.load_turns(["k"]) == {}


async def test_grouped_batches_acquire_claims_as_if_stored_sequentially(settings):
    generator = random.Random(8)
    keys = ["\0", "\ud800", *map(str, range(900))]
    requests = [keys[:1], keys[1:2], keys[:2], *(generator.sample(keys, generator.randint(1, 3)) for _ in range(1500))]
    owners = {}
    for number, requested in enumerate(requests):
        if owners.keys().isdisjoint(requested):
            owners |= dict.fromkeys(requested, str(number))

    async with open_ledger(settings, echo=False) as ledger:
        for number, requested in enumerate(requests):
            ledger.write(*[Claim(key, str(number)) for key in requested], Event("test/acquired", {"n": str(number)}))
        await ledger.commit()
        assert not any([await ledger.commit(Claim(key)) for key in keys[:2]])
        assert {key: await ledger.get_claim(key) for key in owners} == owners
    acquired = [
        record["payload"]["n"] for record in load_stored_records(settings) if record["event"] == "test/acquired"
    ]
    assert acquired == list(dict.fromkeys(owners.values()))


async def test_turns_and_contents_are_loaded_for_any_number_of_keys(settings):
    async with open_ledger(settings, echo=False) as ledger:
        rows = [TurnRow(f"k{n}", "c", "{}", None) for n in range(1200)]
        contents = [Content.create(ledger.keys, b"\xff\0%d" % n, "c") for n in range(1200)]
        await ledger.commit(TurnRow("k0", "old", "[]", "p"))
        await ledger.commit(*rows, *rows[:2], *contents, contents[0])
        assert await ledger.load_turns([f"k{n}" for n in range(70_000)]) == {row.key: row for row in rows}
        assert await ledger.load_contents([item.digest for item in contents]) == {
            item.digest: item.data for item in contents
        }


async def test_a_transaction_that_raises_is_rolled_back(settings, capfd):
    def fail(transaction):
        assert transaction.apply(Claim("a"))
        transaction.apply(Event("test/undone", {}))
        raise KeyError("mine")

    async with open_ledger(settings, echo=True) as ledger:
        with pytest.raises(KeyError, match="mine"):
            await ledger.transact(fail)
        record = await ledger.transact(lambda transaction: transaction.apply(Event("test/done", {})))
        assert (record.seq, ledger.problem, await ledger.get_claim("a")) == (2, None, None)
    assert list(map(json.loads, capfd.readouterr().out.splitlines())) == load_stored_records(settings)
    assert list_events(load_stored_records(settings)) == ["test/done"]


async def test_untrusted_names_and_numbers_cannot_block_the_store(settings):
    models = ["\ud800", "\\ud800", "a\0b", "é?'%s", "x" * 100_000]
    async with open_ledger(settings, echo=False) as ledger:
        usage = {"input": 10**30, "cached": -1, "cacheWrite": 0, "output": 3}
        await ledger.commit(*(build_call_completed(model=model, usage=usage) for model in models))
        assert sum(route["counters"]["output_tokens"] for route in await ledger.read(list_routes)) == 15
    assert [record["payload"]["model"] for record in load_stored_records(settings)[1:-1]] == models
    assert verify_ledger(settings)["ok"]


def test_a_payload_that_is_not_json_raises_immediately():
    with pytest.raises(ValueError, match="float"):
        Event("test/nan", {"value": float("nan")})


async def test_a_cursor_misses_no_record_with_concurrent_writers(settings):
    async def write(ledger):
        for _ in range(40):
            await ledger.commit(Event("test/n", {}))

    seen = []
    async with open_ledger(settings, echo=False) as first, open_ledger(settings, echo=False) as second:
        writers = asyncio.gather(write(first), write(second))
        while len(seen) < 82:
            seen.extend(await first.read(lambda session: list_records_after(session, seen[-1].position if seen else 0)))
        await writers
    assert [stored.record for stored in seen] == load_stored_records(settings)[:82]


async def test_one_process_is_elected_until_it_stops(settings):
    async with open_ledger(settings, echo=False) as second:
        async with open_ledger(settings, echo=False) as first:
            assert [await item.is_elected() for item in (first, second, first)] == [True, False, True]
        await wait_until(second.is_elected, timeout=10)


async def test_pruning_deletes_only_unused_conversations(settings):
    async with open_ledger(settings, echo=False) as ledger:
        old, used = LedgerBuilder(ledger.keys, "old"), LedgerBuilder(ledger.keys, "used")
        pinned = Content.create(ledger.keys, b"instruction", None)
        await old.commit_batches(ledger)
        await used.commit_batches(ledger)
        await ledger.commit(pinned, TurnRow("k", "old", "{}", old.content.digest))
        await ledger.transact(lambda transaction: transaction.execute("UPDATE retention SET used_at = 0"))
        await ledger.commit(RetentionUpdate("used"))
        assert [await retention.prune(ledger, 30) for _ in range(2)] == [1, 0]
        remaining = await ledger.load_contents([old.content.digest, used.content.digest, pinned.digest])
        assert remaining.keys() == {used.content.digest, pinned.digest}
        assert [await ledger.get_claim(builder.plan.step_ids[0]) for builder in (old, used)] == [None, ""]
        assert "k" in await ledger.load_turns(["k"])
        assert verify_ledger(settings)["rederived"] == 2
        assert await retention.prune(ledger, 1e-9) == 1
        assert not await ledger.commit(*used.build_substituted(1))
    report = verify_ledger(settings)
    assert (report["ok"], report["substitutions"], report["rederived"]) == (True, 4, 0)


async def test_with_a_retention_below_one_day_claims_are_pruned_a_day_after_the_last_use(settings, monkeypatch):
    async def list_claim_owners():
        return await ledger.read(lambda session: session.execute("SELECT DISTINCT conversation FROM claims"))

    def advance_clock(days):
        monkeypatch.setattr(time, "time", lambda: start + days * retention.DAY)

    start = time.time()
    async with open_ledger(settings, echo=False) as ledger:
        idle, resumed = LedgerBuilder(ledger.keys, "idle"), LedgerBuilder(ledger.keys, "resumed")
        await idle.commit_batches(ledger)
        await resumed.commit_batches(ledger)

        advance_clock(0.9)
        assert [await retention.prune(ledger, 0.5) for _ in range(2)] == [2, 0]
        assert [await ledger.commit(*builder.build_substituted(1)) for builder in (idle, resumed)] == [False, False]
        await ledger.commit(RetentionUpdate("resumed"))

        for days, pruned_count in ((1.1, 0), (1.5, 1)):
            advance_clock(days)
            assert await retention.prune(ledger, 0.5) == pruned_count
            assert await list_claim_owners() == [("resumed",)]
            assert not await ledger.commit(*resumed.build_substituted(1))

        advance_clock(2)
        assert await retention.prune(ledger, 0.5) == 0
        assert await list_claim_owners() == []
    assert list_events(load_stored_records(settings)).count("content/pruned") == 2
