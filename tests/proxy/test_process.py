"""Tests that need a real process: SIGKILL, settings, `setup` and `exec`."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from proxy.demo.scripted import ScriptedTurn
from proxy.state.settings import Settings, load_settings
from proxy.state.stores import load_keys
from tests.support.provider import StrictProvider
from tests.support.proxy_fixture import DONE, bash, serve_provider, step
from tests.support.raw import Recorder
from tests.support.serve import FOREGONE, Serve

EXAMPLE = Path(__file__).parents[2] / "config" / "foregone.toml"
UNUSED_UPSTREAM = "http://127.0.0.1:9/v1"
BASE_PATHS = ["", "/v1", "/v1beta/openai", "/openai/deployments/main", "/backend-api/codex"]


async def test_a_plan_continues_after_sigkill_at_each_step(proxy, dialect):
    script = [
        ScriptedTurn(calls=[bash("a", step("b"), step("c"))], thinking="Hm."),
        ScriptedTurn(calls=[bash("d")]),
        DONE,
    ]
    provider = await proxy.enter_async_context(StrictProvider(script))
    with Serve(provider.url, proxy.state_dir) as serve:
        proxy.url, commands = serve.url, []
        agent = proxy.agent(dialect)
        for _ in range(4):
            commands += (await agent.act()).commands
            serve.kill()
            serve.start()
        assert (await agent.ask()).text == "Done."
        assert (commands, len(provider.requests)) == (["a", "b", "c", "d"], 3)
        assert serve.run("verify").returncode == 0


# Settings


def test_a_flag_overrides_a_variable_which_overrides_the_file(tmp_path, monkeypatch):
    config = tmp_path / "foregone.toml"
    config.write_bytes(b'\xef\xbb\xbfport = 1\r\nadmin_port = 1\r\nworkers = 1\r\nstate_dir = "state"\r\n')
    monkeypatch.setenv("FOREGONE_PORT", "2")
    monkeypatch.setenv("FOREGONE_ADMIN_PORT", "2")
    settings = load_settings(config, port=3, workers=None)
    assert (settings.port, settings.admin_port, settings.workers, settings.state_dir) == (3, 2, 1, tmp_path / "state")


@pytest.mark.parametrize(
    ("toml", "variables", "flags", "expected_text"),
    [
        ("prot = 1", {}, [], "prot"),
        ("port = 70000", {}, [], "port"),
        ("holdout = true", {}, [], "holdout takes a number"),
        ("port = ", {}, [], "line 1"),
        ("", {"FOREGONE_HOLDOUT": "half"}, [], "holdout"),
        ("", {"FOREGONE_HOLDOTU": "0.5"}, [], "FOREGONE_HOLDOTU"),
        ("", {}, ["--channel", "smoke"], "channel"),
        ("", {}, ["--harness", "nope"], "nope"),
        ("", {}, ["--upstream", "api.example.com"], "upstream"),
        ('ca_file = "absent.pem"', {}, [], "ca_file"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error_and_exits_2(tmp_path, toml, variables, flags, expected_text):
    (config := tmp_path / "foregone.toml").write_text(toml + "\n")
    environment = os.environ | {"FOREGONE_UPSTREAM": UNUSED_UPSTREAM, "FOREGONE_ADMIN_PORT": "0"} | variables
    completed = subprocess.run(
        [*FOREGONE, "serve", "--config", config, *flags], env=environment, capture_output=True, text=True, timeout=60
    )
    assert completed.returncode == 2
    assert expected_text in completed.stderr
    assert "Traceback" not in completed.stderr


@pytest.mark.parametrize(("command", "arguments"), [("serve", ["--port", "0"]), ("exec", ["--", "true"])])
def test_a_repeated_upstream_flag_exits_2(command, arguments):
    flags = ["--upstream", UNUSED_UPSTREAM, f"--upstream={UNUSED_UPSTREAM}?key=private"]
    completed = subprocess.run([*FOREGONE, command, *flags, *arguments], capture_output=True, text=True, timeout=60)
    assert completed.returncode == 2
    assert "--upstream was given 2 times" in completed.stderr
    assert "private" not in completed.stderr


def test_a_trailing_newline_is_stripped_from_a_secret():
    assert Settings(admin_token="token\n").admin_token.get_secret_value() == "token"


def test_kubernetes_service_variables_are_not_settings(monkeypatch):
    monkeypatch.setenv("FOREGONE_PORT", "tcp://127.0.0.1:8787")
    monkeypatch.setenv("FOREGONE_SERVICE_HOST", "127.0.0.1")
    assert load_settings().port == 8787


def test_git_ignores_a_new_state_directory(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    load_keys(Settings(state_dir=tmp_path / "state"))
    assert subprocess.check_output(["git", "status", "--short"], cwd=tmp_path) == b""


def test_the_example_file_shows_every_setting_with_its_default():
    lines = [line.removeprefix("# ") for line in EXAMPLE.read_text().splitlines() if not line.startswith("## ")]
    documented = tomllib.loads("\n".join(lines))
    assert documented.keys() == Settings.model_fields.keys()
    defaults = Settings().model_dump(exclude_none=True, exclude={"state_dir", "prices"})
    assert {key: documented[key] for key in defaults} == defaults
    assert load_settings(EXAMPLE).upstream


# Base URLs


@pytest.mark.parametrize("base_path", BASE_PATHS)
async def test_with_the_urls_from_setup_and_serve_the_provider_gets_the_direct_path(proxy, base_path):
    async with serve_provider(provider := Recorder()) as url:
        with Serve(url.removesuffix("/v1") + base_path, proxy.state_dir) as serve:
            # `setup` runs in another terminal, where the upstream is not known.
            command = [*FOREGONE, "setup", "qwen-code", "--url", serve.url]
            script = await asyncio.to_thread(subprocess.check_output, command, text=True)
            for text in (script, serve.stderr):
                base_url = re.search(re.escape(serve.url) + r"[/\w]*", text)[0]
                await proxy.http.post(f"{base_url}/chat/completions", json={})
    assert [request.raw_path for request in provider.requests] == [f"{base_path}/chat/completions"] * 2


# exec

RAW_OUTPUT_AGENT = """
import json, os, subprocess, urllib.request
schema = {"type": "object", "properties": {"command": {"type": "string"}}}
body = {"model": "m", "messages": [{"role": "user", "content": "Go."}]}
body["tools"] = [{"type": "function", "function": {"name": "bash", "parameters": schema}}]
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
while True:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        message = json.load(reply)["choices"][0]["message"]
    body["messages"].append(message)
    for call in message.get("tool_calls") or exit():
        command = json.loads(call["function"]["arguments"])["command"]
        print(command)
        output = subprocess.run([os.environ["SHELL"], "-c", command], capture_output=True, text=True).stdout
        body["messages"].append({"role": "tool", "tool_call_id": call["id"], "content": output})
"""


def build_exec_command(upstream, *agent):
    return [*FOREGONE, "exec", "--upstream", upstream, "--", *agent]


async def test_exec_gives_an_unrecognised_agent_signed_receipts():
    plan = bash("echo one", step("false", when={"stdout_equals": "one"}), step("echo never"))
    async with StrictProvider([ScriptedTurn(calls=[plan]), DONE]) as provider:
        command = build_exec_command(provider.url, sys.executable, "-c", RAW_OUTPUT_AGENT)
        completed = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "echo one\nfalse\n", "")
    assert len(provider.requests) == 2
    assert b"HARNESSMM" not in provider.requests[1].raw


POSTING_AGENT = """
import os, sys, urllib.request
for variable, path in zip(sys.argv[1::2], sys.argv[2::2]):
    urllib.request.urlopen(os.environ[variable] + path, b"{}").close()
"""


@pytest.mark.parametrize("base_path", BASE_PATHS)
async def test_with_the_urls_from_exec_the_provider_gets_the_direct_path(base_path):
    requests = [("OPENAI_BASE_URL", path) for path in ("/chat/completions", "/responses", "/embeddings")]
    if "v1" not in base_path:
        requests.append(("ANTHROPIC_BASE_URL", "/v1/messages"))
    async with serve_provider(provider := Recorder()) as url:
        arguments = [argument for request in requests for argument in request]
        command = build_exec_command(
            url.removesuffix("/v1") + base_path, sys.executable, "-c", POSTING_AGENT, *arguments
        )
        await asyncio.to_thread(subprocess.run, command, check=True)
    assert [request.raw_path for request in provider.requests] == [base_path + path for _, path in requests]


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_exec_ends_with_the_agents_status(script, status):
    assert subprocess.run(build_exec_command(UNUSED_UPSTREAM, "sh", "-c", script)).returncode == status


def test_exec_sets_the_base_urls_and_removes_its_secret_from_the_environment():
    command = build_exec_command(
        UNUSED_UPSTREAM, sys.executable, "-c", "import json, os; print(json.dumps({**os.environ}))"
    )
    environment = json.loads(subprocess.check_output(command, env=os.environ | {"FOREGONE_SECRET": "s" * 32}))
    assert environment["OPENAI_BASE_URL"] == environment["ANTHROPIC_BASE_URL"] + "/v1"
    assert (Path(environment["SHELL"]).name, environment["ENABLE_TOOL_SEARCH"]) == ("bash", "true")
    assert "FOREGONE_SECRET" not in environment


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_exec_forwards_signals(signal_number):
    command = build_exec_command(
        UNUSED_UPSTREAM, "bash", "-c", "trap 'exit 9' TERM INT; cat; while :; do sleep 0.1; done"
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdin.write(b"from the terminal\n")
        process.stdin.close()
        assert process.stdout.readline() == b"from the terminal\n"
        process.send_signal(signal_number)
        assert process.wait(60) == 9


def test_exec_names_a_command_that_cannot_start():
    completed = subprocess.run(build_exec_command(UNUSED_UPSTREAM, "no-such-agent"), capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (
        2,
        "foregone: cannot start no-such-agent: No such file or directory\n",
    )
