"""Foregone's overhead relative to a plain relay and other proxies, in one run and against a mock provider.

All processes run in a loopback-only network namespace, with an empty environment and dummy keys.
"""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path

import aiohttp
import uvloop

from bench.overhead import measurements
from bench.overhead.conversation import PATHS
from bench.overhead.proxies import FOREGONE, LOAD_CORE, MOCK, PASSTHROUGH, PEER_PROXIES, RELAY, ROOT, TRIMMING

PARTS = ("memory", "cpu", "substitution", "histories", "stall")


async def run_measurements(options, directory):
    proxies = [RELAY, FOREGONE, *([] if options.no_peers else PEER_PROXIES)]
    processes = [MOCK, *proxies, TRIMMING, PASSTHROUGH]
    try:
        for proxy in processes:
            await proxy.start(directory)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            if "memory" in options.parts:
                await measurements.measure_stream_memory(http)
            for dialect in options.dialects:
                if "cpu" in options.parts:
                    await measurements.measure_request_cpu(http, proxies, dialect, options.rounds)
                if "substitution" in options.parts:
                    await measurements.measure_substitution(http, dialect)
            if "histories" in options.parts:
                await measurements.measure_history_types(http, options.dialects[0], options.rounds)
            if "stall" in options.parts:
                await measurements.measure_stall(http, options.rounds)
    finally:
        for proxy in processes:
            proxy.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dialects", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-peers", action="store_true", help="compare only with the plain relay")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        os.chdir(ROOT)
        unshare = [
            "unshare",
            *("--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *(["--map-root-user"] if os.geteuid() else []),
            "sh",
            "-c",
            'ip link set lo up; exec "$@"',
            "sh",
        ]
        command = [*unshare, sys.executable, "-u", "-m", "bench.overhead", "--isolated", *sys.argv[1:]]
        os.execvpe("unshare", command, {"PATH": os.environ["PATH"]})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.sched_setaffinity(0, {LOAD_CORE})
    with tempfile.TemporaryDirectory() as directory:
        os.environ["HOME"] = directory
        uvloop.run(run_measurements(options, Path(directory)))


main()
