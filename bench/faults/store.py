"""Scenarios in which the store fails under load and recovers."""

import asyncio
import errno
import random
import sqlite3
import subprocess
from contextlib import closing

from bench.faults.agents import (
    ALLOW_UNFOLDED_STEPS,
    DEFAULT_TIMEOUT,
    Agents,
    assert_verifies,
    plan_two_steps,
    stop_proxy,
)
from proxy.state.stores import SQLITE_FILE


async def start_proxy(deployment, **settings):
    await deployment.start_provider(plan_two_steps, ALLOW_UNFOLDED_STEPS)
    serve = await deployment.serve(**DEFAULT_TIMEOUT | settings)
    return serve, Agents(deployment, serve)


async def check_outage(deployment, serve, agents):
    """Assert that conversations finish, no step is served, and stderr, `status` and the metrics report the cause."""
    metrics = await deployment.wait_for_metric(serve, 0, "foregone_store_available")
    await agents.wait_until_finished(10)
    served = len(agents.served)
    await agents.wait_until_finished(20)
    assert len(agents.served) == served
    assert (await deployment.http.get(f"{serve.url}/readyz")).status_code == 200
    assert "the store is unavailable" in serve.stderr
    status = await asyncio.to_thread(serve.run, "status")
    assert status.returncode == 1 and "UNAVAILABLE" in status.stdout, status
    return {"problems": sorted(problem.rpartition(": ")[2] for problem in metrics.get_label_values("problem"))}


async def check_recovery(serve, agents):
    await stop_proxy(serve)
    assert_verifies(serve, serve.stdout_path)
    return agents.check_ledger() | {"printed": len(serve.read_records())}


async def run_locked_store(deployment, **settings):
    serve, agents = await start_proxy(deployment, **settings)
    async with agents.run_in_background():
        await agents.wait_until_served()
        with closing(sqlite3.connect(deployment.state_dir / SQLITE_FILE, timeout=30)) as other:
            other.execute("BEGIN EXCLUSIVE")
            results = await check_outage(deployment, serve, agents)
        await agents.wait_until_served()
    return results | await check_recovery(serve, agents)


def mount_small_disk(deployment):
    deployment.state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", deployment.state_dir], check=True)
    deployment.callback(subprocess.run, ["umount", deployment.state_dir], check=True)


def fill_disk(path):
    try:
        path.write_bytes(bytes(32 * 2**20))
    except OSError as error:
        assert error.errno == errno.ENOSPC


async def run_disk_full(deployment):
    mount_small_disk(deployment)
    serve, agents = await start_proxy(deployment)
    padding_file = deployment.state_dir / "padding"
    async with agents.run_in_background():
        await agents.wait_until_served()
        fill_disk(padding_file)
        results = await check_outage(deployment, serve, agents)
        padding_file.unlink()
        await agents.wait_until_served()
    await stop_proxy(serve)
    fill_disk(padding_file)
    serve.start()
    async with agents.run_in_background():
        await check_outage(deployment, serve, agents)
        padding_file.unlink()
        await agents.wait_until_served()
    return results | await check_recovery(serve, agents)


def overwrite_with_random_bytes(state_dir):
    for path in (state_dir / SQLITE_FILE, state_dir / f"{SQLITE_FILE}-wal"):
        with path.open("r+b") as file:
            file.write(random.Random(1).randbytes(path.stat().st_size))


async def run_corrupt_store(deployment):
    """Corrupt the store under load, restart the proxy on it, then rename it as an operator would."""
    serve, agents = await start_proxy(deployment)
    async with agents.run_in_background():
        await agents.wait_until_served()
        overwrite_with_random_bytes(deployment.state_dir)
        # The writer may continue for a while with its cached pages.
        await agents.wait_until_finished(30)
    await stop_proxy(serve)
    assert serve.run("verify").returncode == 1
    serve.start()
    async with agents.run_in_background():
        results = await check_outage(deployment, serve, agents)
    await stop_proxy(serve)
    for path in deployment.state_dir.glob(f"{SQLITE_FILE}*"):
        path.rename(path.with_name(f"corrupt-{path.name}"))
    serve.start()
    async with agents.run_in_background():
        await agents.wait_until_served()
    await stop_proxy(serve)
    assert_verifies(serve, serve.stdout_path)
    assert set(agents.served) <= {payload["stepId"] for payload in serve.read_records("step/substituted")}
    return results | {"conversations": agents.finished, "slowest_turn_s": round(agents.slowest_turn_seconds, 2)}
