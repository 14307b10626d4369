import asyncio
import json
import os
import random
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from ledger.changes import Claim, Event
from ledger.storage.store import StoreUnavailable
from ledger.writer import queue
from proxy.reports.status import get_status
from proxy.reports.verify import verify_ledger
from proxy.state.settings import Settings
from proxy.state.stores import SQLITE_FILE, open_ledger
from tests.support.ledgers import list_events, load_stored_records
from tests.support.waiting import wait_until


@pytest.fixture
def short_timeout(local):
    return local.model_copy(update={"store_timeout": 0.4})


@contextmanager
def lock_store(settings):
    with closing(sqlite3.connect(settings.state_dir / SQLITE_FILE, isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def read_verified_log(settings, capfd):
    """Verify the log and the store, and return the printed records."""
    log = settings.state_dir / "log"
    log.write_text(capfd.readouterr().out)
    assert verify_ledger(settings)["fault"] is None
    assert verify_ledger(settings, [log])["fault"] is None
    return list(map(json.loads, log.read_text().splitlines()))


async def test_a_locked_store_fails_claims_but_loses_no_record(short_timeout, capfd):
    notified = []
    async with open_ledger(short_timeout, echo=True) as ledger:
        await wait_until(lambda: not ledger.problem)
        ledger.subscribe_records(lambda record: notified.append(record.event))
        with lock_store(short_timeout):
            for name in ("waits", "fails-at-once"):
                with pytest.raises(StoreUnavailable):
                    await ledger.commit(Claim(name), Event("test/abandoned", {}), if_late=[Event("test/late", {})])
            with pytest.raises(StoreUnavailable):
                await ledger.commit(Event("test/kept", {}))
            ledger.write(Claim("later"), Event("test/claimed-later", {}))
            await wait_until(lambda: "test/kept" in notified)
            assert await ledger.get_claim("waits") is None
            assert get_status(short_timeout)["store"]["problems"]
        await wait_until(lambda: not ledger.problem and not get_status(short_timeout)["store"]["problems"])
    assert read_verified_log(short_timeout, capfd) == load_stored_records(short_timeout)
    assert list_events(load_stored_records(short_timeout)) == ["test/kept", "test/claimed-later"]


async def test_a_step_sealed_before_the_disk_filled_is_followed_by_its_if_late_record(local, capfd):
    async with open_ledger(local, echo=True) as ledger:
        await ledger.transact(lambda transaction: transaction.execute("PRAGMA max_page_count = 1"))
        with pytest.raises(StoreUnavailable, match="full"):
            await ledger.commit(Claim("a"), Event("test/step", {"a": "x" * 99_999}), if_late=[Event("test/late", {})])
        await wait_until(lambda: not ledger.problem)
        assert await ledger.get_claim("a") == ""
    assert (
        list_events(read_verified_log(local, capfd))
        == list_events(load_stored_records(local))
        == ["test/step", "test/late"]
    )


async def test_backlog_overflow_writes_only_to_the_log_and_is_recorded(short_timeout, capfd, monkeypatch):
    monkeypatch.setattr(queue, "MAX_BACKLOG_BYTES", 10_000)
    async with open_ledger(short_timeout, echo=True) as ledger:
        with lock_store(short_timeout):
            for number in range(50):
                ledger.write(Event("test/n", {"n": number}))
            await wait_until(lambda: ledger.problem)
        await wait_until(lambda: not ledger.problem)
    assert list_events(read_verified_log(short_timeout, capfd)).count("test/n") == 50
    stored_count = list_events(load_stored_records(short_timeout)).count("test/n")
    assert 0 < stored_count < 50
    assert f"while the store was down: {50 - stored_count}." in " ".join(verify_ledger(short_timeout)["unproven"])


async def test_records_are_printed_while_the_writer_hangs_and_no_chain_forks(short_timeout, capfd):
    release, notified = threading.Event(), []

    def hang(transaction):
        transaction.apply(Event("test/slow", {}))
        release.wait(30)

    async with open_ledger(short_timeout, echo=True) as ledger:
        await wait_until(lambda: not ledger.problem)
        ledger.subscribe_records(lambda record: notified.append(record.event))
        slow = asyncio.create_task(ledger.transact(hang, timeout=30))
        await wait_until(lambda: ledger.problem)
        ledger.write(Event("test/concurrent", {}))
        await wait_until(lambda: "test/concurrent" in notified)
        release.set()
        await slow
    expected = ["chain/continued", "test/concurrent", "test/slow"]
    assert (
        sorted(list_events(read_verified_log(short_timeout, capfd)))
        == sorted(list_events(load_stored_records(short_timeout)))
        == expected
    )


async def test_a_store_that_is_corrupt_at_startup_recovers_once_it_is_removed(short_timeout, capfd):
    short_timeout.state_dir.mkdir()
    (short_timeout.state_dir / SQLITE_FILE).write_bytes(b"not a database" * 100)
    async with open_ledger(short_timeout, echo=True) as ledger:
        await wait_until(lambda: "not a database" in (ledger.problem or ""))
        assert "not a database" in get_status(short_timeout)["store"]["problems"][0]
        with pytest.raises(StoreUnavailable):
            await ledger.load_turns(["k"])
        ledger.write(Event("test/kept", {}))
        (short_timeout.state_dir / SQLITE_FILE).unlink()
        await wait_until(lambda: not ledger.problem)
    assert read_verified_log(short_timeout, capfd) == load_stored_records(short_timeout)


@pytest.mark.postgres
async def test_crashes_of_postgres_under_load_lose_no_acknowledged_record(local, postgres, capfd):
    settings = Settings(state_dir=local.state_dir, store=postgres.create_database())
    served, written, running = [], [], True

    async def serve(ledger, name):
        while running:
            key = f"{name}-{len(written)}"
            written.append(key)
            ledger.write(Event("test/call", {"key": key}))
            with suppress(StoreUnavailable):
                late = [Event("test/late", {"key": key})]
                assert await ledger.commit(Claim(key), Event("test/step", {"key": key}), if_late=late)
                served.append(key)
            await asyncio.sleep(0.002)

    async with open_ledger(settings, echo=True) as first, open_ledger(settings, echo=True) as second:
        load = asyncio.gather(*(serve(ledger, name) for name, ledger in enumerate([first, second] * 3)))
        for _ in range(3):
            target_count = len(served) + 50
            await wait_until(
                lambda target_count=target_count: len(served) > target_count and not (first.problem or second.problem)
            )
            await asyncio.to_thread(postgres.stop)
            await asyncio.to_thread(postgres.start)
        running = False
        await load
        await wait_until(lambda: not (first.problem or second.problem))

    records = load_stored_records(settings)
    keys = {
        name: [record["payload"]["key"] for record in records if record["event"] == f"test/{name}"]
        for name in ("call", "step", "late")
    }
    assert sorted(keys["call"]) == sorted(written)
    assert sorted(keys["step"]) == sorted(served + keys["late"])
    assert {record["id"] for record in read_verified_log(settings, capfd)} == {record["id"] for record in records}


WRITER = """
import asyncio, itertools, os, sys
from ledger.changes import Claim, Event
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger

async def main(state_dir, count, size):
    async with open_ledger(Settings(state_dir=state_dir, store_timeout=20), echo=True) as ledger:
        for number in range(int(count)):
            if await ledger.commit(Claim(str(number)), Event("test/step", {"n": number, "pad": "x" * int(size)})):
                os.write(2, b"%d\\n" % number)

asyncio.run(main(*sys.argv[1:]))
"""


def start_writer(settings, count, size, stdout):
    command = [sys.executable, "-c", WRITER, settings.state_dir, str(count), str(size)]
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE)


def test_kills_lose_no_acknowledged_claim(local):
    acknowledged = []
    for _ in range(4):
        with start_writer(local, 10**6, 0, subprocess.DEVNULL) as process:
            acknowledged += [int(process.stderr.readline()) for _ in range(random.randrange(1, 40))]
            process.kill()
            acknowledged += map(int, process.stderr)
    stored = [record["payload"]["n"] for record in load_stored_records(local) if record["event"] == "test/step"]
    assert stored == list(range(len(stored)))
    assert sorted(set(acknowledged) & set(stored)) == acknowledged
    assert verify_ledger(local)["ok"]


def test_processes_that_start_together_share_a_secret_and_never_interleave_lines(local):
    read_fd, write_fd = os.pipe()
    processes = [start_writer(local, 200, 100_000, write_fd) for _ in range(3)]
    os.close(write_fd)
    with os.fdopen(read_fd) as pipe:
        printed = [json.loads(line)["id"] for line in pipe]
    assert sorted(int(n) for process in processes for n in process.communicate()[1].split()) == list(range(200))
    assert sorted(printed) == sorted(record["id"] for record in load_stored_records(local))
    assert local.state_dir.stat().st_mode & 0o777 == 0o700
    assert {(local.state_dir / name).stat().st_mode & 0o777 for name in ("secret", SQLITE_FILE)} == {0o600}


def test_unread_output_does_not_block_the_writer(local):
    with start_writer(local, 200, 100_000, subprocess.PIPE) as process:
        assert b"the output buffer is full" in process.stderr.read()
        assert process.wait() == 0
    assert len(list_events(load_stored_records(local))) == 200
