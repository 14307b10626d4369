"""Fault injection against a real `foregone serve`, on loopback and with a scripted model.

Each scenario asserts its guarantees and prints its measurements. `disk_full` needs root to mount a small file system,
and `clock` needs libfaketime.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import uvloop

from bench.faults import environment, load, peers, store
from proxy.system.process import raise_open_file_limit
from tests.support.deployment import Deployment

SCENARIOS = {
    "crowd": load.run_concurrent_conversations,
    "soak": load.run_soak,
    "kills": load.run_random_kills,
    "disk_full": store.run_disk_full,
    "locked_store": store.run_locked_store,
    "corrupt_store": store.run_corrupt_store,
    "unread_output": environment.run_unread_output,
    "clock": environment.run_clock_jumps,
    "slow_client": peers.run_slow_clients,
    "bad_provider": peers.run_failing_provider,
}


async def run_scenario(name):
    with tempfile.TemporaryDirectory(prefix="foregone-faults-") as directory:
        async with Deployment(Path(directory)) as deployment:
            print(name, json.dumps(await SCENARIOS[name](deployment)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    names = parser.parse_args().only
    raise_open_file_limit()
    logging.getLogger("aiohttp.server").disabled = True  # Otherwise the provider logs every killed proxy.
    for name in names:
        uvloop.run(run_scenario(name))


main()
