"""`foregone run` and `foregone runs` as real processes, with and without a real `serve`."""

import asyncio
import json
import os
import re
import signal
import tomllib
from asyncio.subprocess import PIPE
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from proxy.attempts import trees
from proxy.runs.rules.spec import RunSpec
from proxy.runs.specs import read_spec
from proxy.state.settings import load_settings
from proxy.system.errors import UsageError
from tests.support.runs import FIX, is_alive, read_files, write_files
from tests.support.serve import AUTHORIZED, FOREGONE, Serve
from tests.support.waiting import wait_until

HANG_ONCE = f"if [ -e $OUT/started ]; then {FIX}; else sleep 60 & echo $! > $OUT/started; wait; fi"


@pytest.fixture
def cli(settings):
    async def start(*arguments):
        environment = os.environ | {"FOREGONE_STATE_DIR": str(settings.state_dir)}
        return await asyncio.create_subprocess_exec(
            *FOREGONE, *map(str, arguments), env=environment, stdout=PIPE, stderr=PIPE
        )

    async def finish(process, exit_code=0):
        stdout, stderr = await process.communicate()
        assert process.returncode == exit_code, stderr.decode()
        return (stdout or stderr).decode()

    async def run_cli(*arguments, exit_code=0):
        output = await finish(await start(*arguments), exit_code)
        return json.loads(output) if "--json" in arguments else output

    run_cli.start, run_cli.finish = start, finish
    return run_cli


async def test_ctrl_c_pauses_a_run_that_can_be_resumed_inspected_and_integrated(cli, task):
    process = await cli.start("run", task.write_spec(f"printf '\\033[2J'; {HANG_ONCE}"), "--json")
    await wait_until(lambda: task.read_output("started"))
    process.send_signal(signal.SIGINT)
    paused = json.loads(await cli.finish(process, 1))
    assert (paused["state"], is_alive(task.read_output("started"))) == ("paused", False)

    run = paused["id"]
    assert (await cli("runs", "resume", run, "--json"))["state"] == "verified"
    first_attempt = (await cli("runs", "inspect", run, "--json"))["attempts"][0]
    assert await cli("runs", "inspect", run, "--artifact", f"{first_attempt['id']}/agent.log") == "\\x1b[2J\n"
    assert "write  src/a" in await cli("runs", "integrate", run, "--preview")
    assert "is integrated" in await cli("runs", "integrate", run)
    assert "cannot cancel a run that is integrated" in await cli("runs", "cancel", run, exit_code=1)
    cursor = (await cli("runs", "events", run)).splitlines()[-2].split()[0]
    assert (await cli("runs", "events", run, "--after", cursor, "--json"))["record"]["event"] == "run/integrated"


async def test_non_ascii_spec_values_work_under_an_ascii_locale(cli, task, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    task.project = task.project.rename(task.directory / "projé")
    write_files(task.project, {"vérifier": '#!/bin/sh\ntest -e "$1"\n'})
    (task.project / "vérifier").chmod(0o755)
    spec = task.write_spec(
        'echo "$0 $NAME" > résumé; touch ignoré',
        task="Corrigé",
        env={"NAME": "Zoë"},
        scope=["résumé"],
        ignore=["ignoré"],
        accept=[["./vérifier", "résumé"]],
        integrate=True,
    )
    run = await cli("run", spec, "--json")
    assert (run["state"], run["title"], run["project"]) == ("integrated", "Corrigé", str(task.project))
    assert (task.project / "résumé").read_text() == "Corrigé Zoë\n"
    assert not (task.project / "ignoré").exists()
    assert r"Corrig\xe9" in await cli("runs", "list")


async def test_another_process_can_cancel_an_attached_run(cli, task):
    process = await cli.start("run", task.write_spec(HANG_ONCE), "--json")
    await wait_until(lambda: task.read_output("started"))
    (run,) = (await cli("runs", "list", "--json"))["runs"]
    await cli("runs", "cancel", run["id"], "--expect-revision", run["revision"])
    assert not is_alive(task.read_output("started"))
    assert json.loads(await cli.finish(process, 1))["state"] == "cancelled"


async def test_sigkill_kills_the_agent_and_blocks_the_run(cli, task):
    process = await cli.start("run", task.write_spec(HANG_ONCE))
    await wait_until(lambda: task.read_output("started"))
    process.kill()
    await process.communicate()
    await wait_until(lambda: not is_alive(task.read_output("started")))
    (run,) = (await cli("runs", "list", "--json"))["runs"]
    assert run["state"] == "blocked"
    await cli("runs", "resume", run["id"], exit_code=1)
    await cli("runs", "resolve", run["id"])
    await cli("runs", "revise", run["id"], task.write_spec(integrate=True))
    assert "is integrated" in await cli("runs", "resume", run["id"])


async def test_a_detached_run_requires_a_server_with_the_same_upstream_and_survives_a_restart(cli, task, settings):
    spec = task.write_spec(HANG_ONCE, integrate=True)
    assert "--enable-runs" in await cli("run", spec, "--detach", exit_code=2)
    with Serve(task.upstream, settings.state_dir, enable_runs=True, upstream_key="real") as serve:
        run = (await cli("run", spec, "--detach", "--json"))["id"]
        await cli("run", task.write_spec(upstream=task.upstream + "/other"), "--detach", exit_code=2)
        await wait_until(lambda: task.read_output("started"))
        assert serve.stop() == 0
        assert serve.read_records("run/paused")[0]["reasons"] == ["stopped"]
        serve.start()
        assert (await cli("runs", "resume", run, "--json"))["state"] == "queued"
        assert "integrated" in await cli("runs", "events", run, "--follow")
        assert read_files(task.project)["src/a"] == "good\n"


async def test_a_server_controls_an_attached_run_without_executing_it(cli, task, settings):
    with Serve(task.upstream, settings.state_dir, enable_runs=True) as serve:
        process = await cli.start("run", task.write_spec(HANG_ONCE), "--json")
        await wait_until(lambda: task.read_output("started"))
        async with aiohttp.ClientSession(serve.admin_url, headers=AUTHORIZED) as api:
            (run,) = (await (await api.get("/api/runs")).json())["runs"]
            await api.post(f"/api/runs/{run['id']}/commands", json={"action": "pause", "mode": "interrupt"})
        assert json.loads(await cli.finish(process, 1))["state"] == "paused"
        assert serve.read_records("run/attempt-started") == []


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"scopes": ["src"]}, "scopes: unknown key"),
        ({"project": "nowhere"}, "nowhere is not a directory"),
        ({"agent": ["no-such-agent"]}, "cannot start 'no-such-agent'"),
        ({"accept": [["pytest -q"]]}, "each argument as a separate string"),
        ({"accept": []}, "accept: List should have at least 1"),
        ({"scope": ["../other"]}, "inside the project"),
        ({"upstream": "api.example.com"}, "upstream: it must be an http"),
        ({"repair_rounds": 6}, "repair_rounds: it must be 0 to 5"),
        ({"budget": {"tokens": 0}}, "budget.tokens"),
        ({"review": ["true"]}, "review needs requirements"),
        ({"harness": "nope"}, "nope"),
        ({"task": "x" * 70_000}, "exceed 64 KiB"),
    ],
)
def test_an_invalid_spec_is_rejected_with_its_cause(task, settings, overrides, cause):
    with pytest.raises(UsageError, match=cause):
        read_spec(task.write_spec(**overrides), settings)


def test_a_project_over_the_limit_is_rejected(task, settings):
    with (task.project / "large").open("wb") as sparse:
        sparse.truncate(trees.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="exceeds the limit"):
        read_spec(task.write_spec(), settings)


def test_a_spec_with_a_bom_and_crlf_parses_identically(task, settings):
    path = task.write_spec(project="project")
    expected = read_spec(path, settings)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_spec(path, settings) == expected


def test_the_example_spec_names_every_key():
    example = Path(__file__).parents[3] / "config/run.toml"
    values = tomllib.loads(re.sub(r"(?m)^# (\w+ = )", r"\1", example.read_text()))
    assert RunSpec.model_validate(values).model_fields_set == RunSpec.model_fields.keys()


async def test_an_attached_run_delivers_its_own_events(cli, task, aiohttp_server, monkeypatch):
    events = []

    async def receive(request):
        events.append((await request.json())["event"])
        return web.Response()

    app = web.Application()
    app.router.add_post("/", receive)
    monkeypatch.setenv("FOREGONE_WEBHOOK_URL", str((await aiohttp_server(app)).make_url("/")))
    monkeypatch.setenv("FOREGONE_WEBHOOK_SECRET", "shared")
    await cli("run", task.write_spec())
    assert (events[0], events[-1]) == ("run/created", "run/verified")


async def test_the_upstream_key_is_not_in_the_process_environment(cli, task, monkeypatch):
    monkeypatch.setenv("FOREGONE_UPSTREAM_KEY", "the-real-key")
    await cli("run", task.write_spec(f"cat /proc/$PPID/environ > $OUT/environ; {FIX}"))
    assert "FOREGONE_STATE_DIR" in task.read_output("environ") and "the-real-key" not in task.read_output("environ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [('upstream_key = "k"', "key, in foregone.toml"), ('secret_file = "README"', "secret, in README")],
)
def test_a_project_that_contains_the_upstream_key_or_the_secret_is_rejected(task, line, cause):
    config = write_files(task.project, {"foregone.toml": line}) / "foregone.toml"
    with pytest.raises(UsageError, match=cause):
        read_spec(task.write_spec(), load_settings(config, state_dir=task.directory / "state"))


async def test_an_agent_cannot_rewrite_the_spec_in_its_project(cli, task):
    spec = task.write_spec(f"{FIX}; echo > run.toml", scope=["."], integrate=True).rename(task.project / "run.toml")
    original = spec.read_text()
    await cli("run", spec)
    assert (spec.read_text(), read_files(task.project)["src/a"]) == (original, "good\n")


@pytest.mark.postgres
async def test_reading_runs_without_the_secret_does_not_report_an_empty_store(cli, settings, postgres):
    settings.state_dir.mkdir()
    assert "no secret" in await cli("runs", "list", "--store", postgres.create_database(), exit_code=2)
    assert not (settings.state_dir / "secret").exists()
