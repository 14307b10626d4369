"""Runs a real harness, Foregone and the strict provider together, in a network namespace that has only loopback.

`run` and `run_isolated` start this module as a program in the namespace. Requests and state are kept in a directory.
"""

import asyncio
import fcntl
import json
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from proxy.demo.scripted import ToolCall
from tests.agents.harnesses import HARNESSES
from tests.agents.task import TaskModel
from tests.agents.users import STOP, TASK
from tests.support.provider import LoggingProvider, Rules

FIXTURE_DIRECTORY = Path(__file__).parent
ROOT = FIXTURE_DIRECTORY.parent.parent
AGENTS_DIRECTORY = ROOT / ".agents"
DEFAULT_PORT = 8787
TIMEOUT = 180
EXEC_PREFIX = 'foregone exec --upstream "$UPSTREAM" --'


@dataclass(frozen=True)
class Job:
    harness: str
    calls: list[ToolCall]
    user: str = "allows"
    """`allows`, `denies` or `stops`"""
    direct: bool = False
    channel: str = "auto"


@dataclass(frozen=True)
class Outcome:
    inputs: list[str]
    refusals: list[str]


def run(job, directory):
    """The harness works in `directory`/repo, and Foregone keeps its state in `directory`/state."""
    harness = HARNESSES[job.harness]
    variables = harness.environment | {"MODEL": harness.model, "FOREGONE_CHANNEL": job.channel}
    return Outcome(**run_isolated(_run_job, job, harness, directory, variables))


def run_isolated(scenario, job, harness, directory, variables=(), other_harnesses=()):
    """Install the harnesses, and return the result of `await scenario(job, directory)` in the namespace."""
    installed = [item.install_name or item.profile for item in (harness, *other_harnesses)]
    subprocess.run([FIXTURE_DIRECTORY / "install", *installed], check=True)
    (directory / "job").write_bytes(pickle.dumps((scenario, job)))
    user_mapping = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    unshare = ["unshare", *user_mapping, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell is process 1, and reaps the orphans that harnesses wait for.
    inner_command = ["bash", "-c", '"$@"; exit', "-", sys.executable, "-u", "-m", __name__, directory]
    environment = dict(variables) | _build_environment(directory, installed)
    subprocess.run([*unshare, *inner_command], cwd=ROOT, env=environment, check=True, timeout=TIMEOUT)
    return json.loads((directory / "outcome.json").read_text())


def _build_environment(directory, installed):
    for name in ("home", "tmp"):
        (directory / name).mkdir()
    programs = [
        *(AGENTS_DIRECTORY / name / "bin" for name in [*installed, "runtime"]),
        Path(sys.executable).parent,
        os.defpath,
    ]
    return {
        "PATH": os.pathsep.join(map(str, programs)),
        "HOME": str(directory / "home"),
        "TMPDIR": str(directory / "tmp"),
        "TMUX_TMPDIR": str(directory / "tmp"),
        "LANG": "C.UTF-8",
        "SHELL": "/bin/bash",
        "FOREGONE_STATE_DIR": str(directory / "state"),
        "API_KEY": "dummy",
        "TASK": TASK,
        "STOP": STOP,
        "FIXTURES": str(FIXTURE_DIRECTORY),
    }


def _enable_loopback():
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, set_interface_flags, struct.pack("16sH22x", b"lo", up))


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@asynccontextmanager
async def serve_proxy(upstream):
    proxy = await asyncio.create_subprocess_exec("foregone", "serve", "--upstream", upstream)
    while not _is_listening(DEFAULT_PORT):
        assert proxy.returncode is None, "foregone serve did not start"
        await asyncio.sleep(0.05)
    yield
    assert proxy.returncode is None, f"foregone serve exited with {proxy.returncode}"
    proxy.terminate()
    await proxy.wait()


def _build_script(harness, user):
    completed = subprocess.run(["foregone", "setup", harness.profile, "--json"], stdout=subprocess.PIPE, check=True)
    setup = json.loads(completed.stdout)
    return "git init -q\n" + user.build_script(setup["steps"], setup["start"])


async def start_shell(script, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "limit": 2**24}
    # The capabilities that enabled loopback would make the harnesses' own sandboxes refuse to start.
    command = ["setpriv", "--ambient-caps=-all", "--inh-caps=-all", "bash", "-ec", script]
    return await asyncio.create_subprocess_exec(*command, start_new_session=True, **pipes, **options)


async def _run_job(job, directory):
    os.chdir(directory / "repo")
    harness = HARNESSES[job.harness]
    user, model = getattr(harness, job.user), TaskModel(job.calls, harness.submit)
    script = _build_script(harness, user)
    # A call that holds no plan reaches the provider as the harness serializes it.
    options = {"rules": Rules(exact_serialization=job.channel != "text")}
    if job.direct:
        # The provider listens on Foregone's port. Claude Code changes the calls that it sends back.
        script = script.replace(EXEC_PREFIX, "OPENAI_BASE_URL=$UPSTREAM")
        options = {"port": DEFAULT_PORT, "rules": Rules(own_turns_only=False)}
    with (directory / "provider.jsonl").open("w") as log:
        async with LoggingProvider(model, log, **options) as provider:
            os.environ["UPSTREAM"] = provider.url
            async with nullcontext() if job.direct or EXEC_PREFIX in script else serve_proxy(provider.url):
                await user.drive(await start_shell(script))
    return {"inputs": model.inputs, "refusals": provider.refusals}


def _main(directory):
    _enable_loopback()
    # A test run that was started in the background ignores Ctrl-C, and the harness would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scenario, job = pickle.loads((directory / "job").read_bytes())
    (directory / "outcome.json").write_text(json.dumps(asyncio.run(scenario(job, directory))))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
