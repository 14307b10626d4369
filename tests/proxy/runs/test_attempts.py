import json
import os
import sys

import pytest
from aiohttp import web

from proxy.attempts.attempt import Attempt, create_temporary_copy, open_attempt_runner, run_acceptance_commands
from proxy.attempts.models import AgentSpec
from proxy.attempts.processes import MAX_OUTPUT_BYTES, check_program
from proxy.system.errors import UsageError
from tests.support.runs import is_alive, write_files
from tests.support.waiting import wait_until

CLIENT_SOURCE = """
import json, os, sys, urllib.error, urllib.request
def post(path, key=os.environ["OPENAI_API_KEY"], header="Authorization"):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
    headers = {header: "Bearer " + key if header == "Authorization" else key}
    try:
        request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, body, headers)
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code
"""


@pytest.fixture
async def launch(proxy, tmp_path):
    async def handle_request(request):
        launch.received_keys.append(request.headers.get("Authorization") or request.headers.get("x-api-key"))
        if "refuse" in request.query:
            return web.Response(status=401, text=f"bad key: {launch.received_keys[-1]}")
        choice = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})

    async def launch(agent, task="the task", spec=(), **options):
        async with (
            open_attempt_runner(proxy.service.settings, proxy.service.ledger) as attempt_runner,
            create_temporary_copy(tmp_path / "project", tmp_path / "attempt/work") as copy,
        ):
            return await attempt_runner.run(
                Attempt("att-1", AgentSpec(agent=agent, **dict(spec)), task, copy, **options)
            )

    (tmp_path / "project").mkdir()
    launch.received_keys = []
    await proxy.start_with(handle_request, upstream_key="real-key")
    return launch


def build_python_command(code):
    return [sys.executable, "-ISc", CLIENT_SOURCE + code]


async def test_the_upstream_key_is_sent_only_for_the_token_on_a_model_route(launch, proxy):
    result = await launch(
        build_python_command(
            "print([post('/chat/completions'), post('/chat/completions', header='x-api-key'), post('/files'),"
            "post('/chat/completions', 'wrong'), post('/files%3F/chat/completions'), post('/../x/chat/completions')])"
        )
    )
    assert json.loads(result.exit.output) == [200, 200, 403, 401, 403, 403]
    assert launch.received_keys == ["Bearer real-key", "real-key"]
    assert [(call["attempt"], call["usage"]["input"]) for call in result.calls] == [("att-1", 7)] * 2

    await proxy.http.post(f"{proxy.url}/v1/chat/completions", json={}, headers={"Authorization": "Bearer own"})
    assert launch.received_keys[-1] == "Bearer own"


async def test_the_upstream_key_is_redacted_from_an_error_response(launch):
    code = CLIENT_SOURCE.replace("error.code", "error.read().decode()") + "print(post('/chat/completions?refuse'))"
    assert (await launch([sys.executable, "-ISc", code])).exit.output == "bad key: Bearer (the key)\n"


async def test_an_exhausted_budget_terminates_the_attempt(launch):
    calls = []
    agent = build_python_command("while True: post('/chat/completions')")
    result = await launch(agent, on_call=calls.append, has_tokens=lambda: len(calls) < 2)
    assert (result.out_of_tokens, len(launch.received_keys), result.exit.timed_out) == (True, 2, False)


async def test_the_environment_is_reduced_and_the_task_is_one_argument(launch, monkeypatch):
    for name in ("CLOUD_SECRET", "PASSED_VARIABLE", "FOREGONE_UPSTREAM_KEY"):
        monkeypatch.setenv(name, "value")
    agent = build_python_command("print(json.dumps([dict(os.environ), sys.argv[1:]]))")
    spec = {"pass_env": ["PASSED_VARIABLE", "FOREGONE_UPSTREAM_KEY"], "env": {"BASE": "{url}/v1"}}
    environment, arguments = json.loads((await launch([*agent, "{task}"], "a $(b) '{key}'\n", spec)).exit.output)
    assert [name for name, value in environment.items() if value == "value"] == ["PASSED_VARIABLE"]
    assert environment["BASE"] == environment["OPENAI_BASE_URL"]
    assert arguments == ["a $(b) '{key}'\n"]


@pytest.mark.parametrize(("ending", "timed_out"), [("wait", True), ("exit 0", False)])
async def test_no_process_in_the_group_outlives_the_attempt(launch, ending, timed_out):
    result = await launch(["sh", "-c", f"(trap '' TERM; exec sleep 60) & echo $!; {ending}"], spec={"timeout": 0.5})
    assert result.exit.timed_out is timed_out
    assert await wait_until(lambda: not is_alive(result.exit.output))


async def test_a_copy_keeps_git_and_links_and_excludes_secrets(tmp_path):
    project = tmp_path / "project"
    for path in (".git/HEAD", ".env", "app/.env.local", "app/main.py", "state/secret"):
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        (project / path).write_text("x")
    (project / "app/.git").write_text(f"gitdir: {project}/.git/worktrees/app\n")
    (project / "link").symlink_to(tmp_path)
    os.mkfifo(project / "pipe")
    async with create_temporary_copy(project, project / "state/work", excluded=project / "state") as copy:
        assert sorted(path.name for path in copy.iterdir()) == [".git", "app", "link"]
        assert [path.name for path in (copy / "app").iterdir()] == ["main.py"]
        assert (copy / "link").readlink() == tmp_path
    assert not copy.exists()


async def test_overlay_files_are_never_written_through_a_link(tmp_path):
    for directory in ("copy", "outside", "hidden/tests"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "copy/tests").symlink_to(tmp_path / "outside")
    (tmp_path / "hidden/tests/check").write_text("hidden")
    results = await run_acceptance_commands(
        tmp_path / "copy", [["cat", "tests/check"], ["false"]], AgentSpec(agent=["a"]), tmp_path / "hidden"
    )
    assert [(result.code, result.output) for result in results] == [(0, "hidden"), (1, "")]
    assert not list((tmp_path / "outside").iterdir())


@pytest.mark.parametrize(
    ("first_line", "cause"),
    [
        (None, "no such program"),
        ("#!/no/python", "/no/python"),
        ("#!/usr/bin/env nope", "nope"),
        ("#!/bin/sh\r", r"sh\\r"),
    ],
)
def test_the_error_names_why_a_command_cannot_start(tmp_path, first_line, cause):
    if first_line:
        (tmp_path / "agent").write_text(first_line + "\n")
        (tmp_path / "agent").chmod(0o755)
    with pytest.raises(UsageError, match=cause):
        check_program(["./agent"], tmp_path, AgentSpec(agent=["a"]))


async def test_output_over_the_limit_terminates_a_command(launch):
    script = f"trap 'exit 0' TERM; truncate -s {MAX_OUTPUT_BYTES + 1} ../agent.log; sleep 60 & wait"
    result = (await launch(["sh", "-c", script])).exit
    assert not result.ok and "exceeded the limit" in result.output


@pytest.mark.parametrize("name", ["../agent", ".env/bin/agent"])
def test_a_program_missing_from_the_copy_is_rejected(tmp_path, name):
    project = write_files(tmp_path / "project", {"README": "", name: "#!/bin/sh\n"})
    (project / name).chmod(0o755)
    with pytest.raises(UsageError, match="use its absolute path"):
        check_program([name], project, AgentSpec(agent=["a"]))
