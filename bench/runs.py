"""Foregone's own cost per attempt, against one plain copy of the same project.

The agent only appends to a file and the acceptance command is `false`, so every round is all overhead: reserve, copy,
launch, freeze, copy again, check, judge, clean up. CPU time includes child processes.

Run: python -m bench.runs
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from proxy.runs.control import RunController, generate_run_id
from proxy.runs.executor import execute_chain
from proxy.runs.specs import validate_spec
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger
from proxy.system import event_loop

FILES_AND_ROUNDS = [(5, 50), (2_000, 4), (20_000, 2)]


@contextmanager
def measure_time():
    """Yield a list that receives the CPU and wall-clock milliseconds on exit."""
    elapsed_ms, cpu, wall = [], sum(os.times()[:4]), time.monotonic()
    yield elapsed_ms
    elapsed_ms += [(sum(os.times()[:4]) - cpu) * 1000, (time.monotonic() - wall) * 1000]


def create_project(project, file_count):
    for index in range(file_count):
        (project / str(index // 100)).mkdir(parents=True, exist_ok=True)
        (project / str(index // 100) / f"{index}.py").write_bytes(os.urandom(2048))
    subprocess.run(["git", "init", "-q", project], check=True)


def measure_plain_copy(project, repetitions):
    with measure_time() as elapsed_ms:
        for _ in range(repetitions):
            shutil.rmtree(shutil.copytree(project, project.with_name("copy"), symlinks=True))
    return elapsed_ms[0] / repetitions


async def measure_run(controller, project, attempts):
    values = {"project": str(project), "task": "t", "agent": ["sh", "-c", "echo >> 0/0.py"], "accept": [["false"]]}
    spec = validate_spec(
        values | {"repair_rounds": "budget", "budget": {"attempts": attempts}}, None, controller.settings
    )
    run_id = generate_run_id()
    await controller.create_run(run_id, spec, False, run_id)
    with controller.directory.lock_chain(run_id), measure_time() as elapsed_ms:
        await execute_chain(controller, run_id)
    assert len((await controller.load_run(run_id))[1].attempts) == attempts
    return elapsed_ms


async def measure_project(directory, file_count, rounds):
    """Subtract a run with one attempt, because the baseline is created once per run."""
    create_project(project := directory / "project", file_count)
    settings = Settings(upstream="http://127.0.0.1/unused", state_dir=directory / "state", store_timeout=30)
    async with open_ledger(settings, echo=False) as ledger:
        short_run, long_run = [
            await measure_run(RunController(settings, ledger), project, attempts) for attempts in (1, 1 + rounds)
        ]
    cpu, wall = ((longer - shorter) / rounds for shorter, longer in zip(short_run, long_run, strict=True))
    copy_cpu = await asyncio.to_thread(measure_plain_copy, project, rounds)
    ratio = cpu / copy_cpu
    print(f"{file_count:>7,} {cpu:>10,.0f} {wall:>10,.0f} {copy_cpu:>12,.1f} {ratio:>8.1f} {short_run[0]:>20,.0f}")


def main():
    print(f"{'files':>7} {'CPU ms':>10} {'wall ms':>10} {'copy CPU ms':>12} {'copies':>8} {'run of one, CPU ms':>20}")
    for file_count, rounds in FILES_AND_ROUNDS:
        with tempfile.TemporaryDirectory() as directory:
            event_loop.run(measure_project(Path(directory), file_count, rounds))


if __name__ == "__main__":
    main()
