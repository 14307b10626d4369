import asyncio
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil

from tests.support.serve import Serve
from tests.support.waiting import wait_until


def list_workers(serve):
    return psutil.Process(serve.process.pid).children()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def run_conversations(deployment, serve, count):
    conversations = await asyncio.gather(*(deployment.create_agent(serve).finish() for _ in range(count)))
    return [sum(bool(turn.step) for turn in turns) for turns in conversations]


async def test_load_is_balanced_and_the_metrics_count_all_of_it(deployment, store):
    serve = await deployment.serve(workers=3, store=store)

    assert await run_conversations(deployment, serve, 30) == [2] * 30

    metrics = await deployment.wait_for_metric(serve, 60, "foregone_steps_total", state="certified")
    await deployment.wait_for_metric(serve, 60, "foregone_provider_calls_total")
    assert metrics.sum_samples("foregone_workers") == 3
    assert serve.stop() == 0
    calls = Counter(record["chain"] for record in serve.read_records() if record["event"] == "call/completed")
    assert len(calls) == 3 and min(calls.values()) >= 4
    assert deployment.provider.refusals == []
    assert serve.run("verify").returncode == serve.run("verify", serve.stdout_path).returncode == 0


async def test_a_dead_worker_is_restarted_without_refusing_connections(deployment):
    serve = await deployment.serve(workers=2)
    await run_conversations(deployment, serve, 5)
    await deployment.wait_for_metric(serve, 10, "foregone_provider_calls_total")
    (first,) = list_workers(serve)

    first.kill()
    await wait_until(lambda: has_exited(first))

    assert await run_conversations(deployment, serve, 5) == [2] * 5
    await deployment.wait_for_metric(serve, 2, "foregone_workers")
    metrics = await deployment.wait_for_metric(serve, 20, "foregone_provider_calls_total")
    assert metrics.sum_samples("foregone_worker_restarts_total") == 1
    assert len(list_workers(serve)) == 1 and "exit status -9" in serve.stderr


async def test_workers_close_their_chains_and_the_port_when_the_parent_is_killed(deployment):
    serve = await deployment.serve(workers=3)
    workers = list_workers(serve)

    serve.process.kill()

    await wait_until(lambda: all(map(has_exited, workers)))
    assert len(workers) == len(serve.read_records("proxy/stopped")) == 2
    assert await run_conversations(deployment, serve.start(), 1) == [2]


async def test_ctrl_c_stops_every_process_quietly(deployment):
    serve = await deployment.serve(workers=2)

    os.killpg(serve.process.pid, signal.SIGINT)

    assert serve.process.wait() == 0
    assert len(serve.read_records("proxy/started")) == len(serve.read_records("proxy/stopped")) == 2
    assert len(serve.stderr.splitlines()) == 4  # Only the start-up message.


def test_a_project_with_a_proxy_directory_does_not_shadow_the_package(tmp_path, monkeypatch):
    (tmp_path / "proxy").mkdir()
    (tmp_path / "proxy/__init__.py").write_text("raise SystemExit('the wrong package')")
    monkeypatch.chdir(tmp_path)

    with Serve(
        "http://127.0.0.1:9", "state", workers=2, command=[Path(sys.executable).with_name("foregone"), "serve"]
    ) as serve:
        assert len(list_workers(serve)) == 1
        assert serve.stop() == 0
