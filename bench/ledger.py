"""The ledger's cost, empty and with a million records, relative to one Ed25519 signature in the same run.

python -m bench.ledger [--records 1000000] [--store postgresql://...]
"""

import argparse
import asyncio
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ledger.changes import Claim, TurnRow
from ledger.queries.conversations import get_conversation_details, list_conversations
from ledger.queries.plans import get_record_details
from ledger.queries.records import list_records_after
from proxy.reports.status import collect_sections
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger, read_store
from tests.support.ledgers import LedgerBuilder, build_call_completed

PIN = '{"mode":"planning","revision":"rev-44136fa355b3678a"}'


def print_figure(name, figure):
    print(f"{name:<58}{figure}", file=sys.stderr)


def measure_cpu(work, repetitions):
    start = time.process_time()
    for _ in range(repetitions):
        work()
    return (time.process_time() - start) / repetitions


async def measure_writes(ledger, label):
    signer = ledger.keys.get_signer(0)
    signature = measure_cpu(lambda: signer.sign("x" * 68), 3000)
    for per_second, count in ((1000, 4000), (5000, 15_000)):
        # Twenty conversations at a time, of twenty calls each.
        names = [secrets.token_hex(8) for _ in range(count)]
        requests = [(secrets.token_hex(16), names[index // 400 * 20 + index % 20]) for index in range(count)]
        idle = await write_at_rate(requests, per_second, lambda key, name: None)
        busy = await write_at_rate(
            requests,
            per_second,
            lambda key, name: ledger.write(build_call_completed(name), TurnRow(key, name, PIN, None)),
        )
        cost = (busy - idle) / count
        print_figure(
            f"record and turn row at {per_second}/s, {label}",
            f"{cost * 1e6:.0f} us CPU, {cost / signature:.1f} signatures",
        )
    latencies = []
    for _ in range(200):
        builder = LedgerBuilder(ledger.keys, secrets.token_hex(8))
        await ledger.commit(*builder.build_stored())
        batch = builder.build_substituted(1)
        start = time.perf_counter()
        await ledger.commit(*batch)
        latencies.append(time.perf_counter() - start)
    print_figure(f"durable substitution, {label}", f"{statistics.median(latencies) * 1e3:.2f} ms median")


async def write_at_rate(requests, per_second, write):
    start = time.process_time()
    for index, request in enumerate(requests):
        write(*request)
        if index % (per_second // 100) == 0:
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.3)
    return time.process_time() - start


async def fill_ledger(ledger, records):
    """Write conversations of 50 records: 44 provider calls, and a plan with two served steps."""
    for number in range(records // 50):
        name = secrets.token_hex(8)
        for batch in LedgerBuilder(ledger.keys, name).build_batches():
            ledger.write(*batch)
        for _ in range(42):
            ledger.write(build_call_completed(name), TurnRow(secrets.token_hex(16), name, PIN, None))
        if number % 20 == 0:
            await ledger.commit(Claim(name))
    await ledger.commit(Claim("filled"))
    return name


async def measure_ledger(settings, records):
    async with open_ledger(settings, echo=True) as ledger:
        await measure_writes(ledger, "empty store")
        name = await fill_ledger(ledger, records)
        await measure_writes(ledger, "full store")
    return name


def measure_library(settings, records, log):
    with log.open("wb") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    return measure_views(settings, asyncio.run(measure_ledger(settings, records)))


def measure_views(settings, name):
    with read_store(settings) as (session, keys):
        record = get_conversation_details(session, keys, name)["records"][3]["id"]
        views = {
            "status": lambda: collect_sections(session, settings),
            "conversations": lambda: list_conversations(session),
            "one conversation": lambda: get_conversation_details(session, keys, name),
            "one certificate": lambda: get_record_details(session, keys, record[:16]),
            "records after a cursor": lambda: list_records_after(session, 500),
        }
        for label, view in views.items():
            start = time.perf_counter()
            view()
            print_figure(f"view: {label}", f"{(time.perf_counter() - start) * 1e3:.1f} ms")
        return collect_sections(session, settings)["counters"]["records"]


def measure_commands(settings, records, log):
    store = ["--store", settings.store.get_secret_value()] if settings.store else []
    for command in (["status"], ["export"], ["audit"], ["verify"], ["verify", str(log)]):
        arguments = [sys.executable, "-m", "proxy", *command, "--state-dir", str(settings.state_dir), *store]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        seconds = usage.ru_utime + usage.ru_stime
        rate = "" if command == ["status"] else f", {records / seconds:,.0f} records/s"
        print_figure(
            f"foregone {command[0]}{' LOG' * (len(command) - 1)}",
            f"{seconds:.2f} s CPU{rate}, {usage.ru_maxrss >> 10} MiB",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--store", help="an empty PostgreSQL database")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(state_dir=Path(directory), store=options.store, store_timeout=60)
        log = settings.state_dir / "log"
        # Use a separate process, because a command's peak RSS would include that of its parent.
        with ProcessPoolExecutor(1) as pool:
            records = pool.submit(measure_library, settings, options.records, log).result()
        print_figure("records", f"{records:,}")
        measure_commands(settings, records, log)


if __name__ == "__main__":
    main()
