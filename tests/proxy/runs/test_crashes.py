import asyncio
import multiprocessing
import signal
from itertools import count

from proxy.runs import views
from proxy.runs.executor import recover_if_unlocked
from proxy.state.stores import open_ledger
from tests.support.runs import (
    FIX,
    PASS_REVIEW,
    RunFixture,
    TaskFixture,
    read_files,
    run_until_killed,
    wrap_script,
    write_files,
)
from tests.support.serve import Serve

LOG_LAUNCH = "dirname $PWD >> $OUT/launched"


async def test_sigkill_before_and_after_every_commit_of_a_run(tmp_path, settings):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.runs"])
    crash_states = set()
    for crash_index in count(1):
        task = TaskFixture(tmp_path / str(crash_index), settings.upstream)
        overrides = {"requirements": ["good"], "review": wrap_script(f"{LOG_LAUNCH}; {PASS_REVIEW}"), "integrate": True}
        process = context.Process(
            target=run_until_killed,
            args=(settings.state_dir, task.write_spec(f"{LOG_LAUNCH}; {FIX}", **overrides), crash_index),
        )
        process.start()
        await asyncio.to_thread(process.join)
        if process.exitcode != -signal.SIGKILL:
            break
        write_files(task.project, {"README": "mine"})
        async with open_ledger(settings, echo=False) as ledger:
            crash_states.add(await recover_and_finish(RunFixture(settings, ledger, task)))
        assert read_files(task.project) == {"src/a": "good\n", "README": "mine", ".env": "secret\n"}

    assert process.exitcode == 0
    assert crash_states == {
        "queued",
        "working",
        "freezing",
        "submitted",
        "reviewing",
        "checking",
        "integrating",
        "integrated",
    }
    verification = Serve(settings.upstream, settings.state_dir).run("verify")
    assert verification.returncode == 0, verification.stdout


async def recover_and_finish(runner):
    controller = runner.controller
    (summary,) = (
        await controller.read_store(lambda session: views.list_runs(session, controller.ledger.keys, None, 1))
    )["runs"]
    runner.id, launched = summary["id"], runner.task.read_output("launched")
    assert await recover_if_unlocked(controller, runner.id)
    run = await runner.execute()
    if summary["state"] in ("working", "reviewing"):
        assert (run.state, run.attempts[-1].ending, runner.task.read_output("launched")) == (
            "blocked",
            "unproven",
            launched,
        )
        await runner.send_command("resolve")
        await runner.send_command("resume")
        run = await runner.execute()
    launches = runner.task.read_output("launched").split()
    assert run.state == "integrated"
    assert len(set(launches)) == len(launches) <= runner.chain.budget.spent_attempts <= 3
    return summary["state"]
