"""A small project, shell scripts as agents, and runs executed in the test's process."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
from itertools import count
from pathlib import Path

from proxy.runs import console, store
from proxy.runs.control import RunController, generate_run_id
from proxy.runs.executor import execute_chain
from proxy.runs.rules.commands import RunCommand
from proxy.runs.specs import validate_spec
from proxy.state.settings import Settings
from tests.support.waiting import wait_until

FIX = "echo good > src/a"
EXTRACT_MARK = """mark=$(echo "$0" | sed -n 's/^VERDICT \\([0-9a-f]*\\) N.*/\\1/p');"""
PASS_REVIEW = f"{EXTRACT_MARK} echo VERDICT $mark 1 pass: fine"


def wrap_script(script):
    """Return an argv that runs `script` with the task as $0."""
    return ["sh", "-c", script, "{task}"]


def write_files(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def read_files(root):
    paths = {str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in paths.items() if not name.startswith(".git/")}


def run_git(project, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=project, check=True, capture_output=True, text=True
    ).stdout


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


class TaskFixture:
    """The task is accepted when `src/a` contains "good". Scripts receive `directory` as $OUT."""

    def __init__(self, directory, upstream):
        self.directory, self.upstream = directory, upstream
        self.project = write_files(directory / "project", {"src/a": "bad\n", "README": "hello\n", ".env": "secret\n"})

    def build_values(self, script=FIX, **overrides):
        return {
            "upstream": self.upstream,
            "project": str(self.project),
            "task": "Fix it",
            "agent": wrap_script(script),
            "scope": ["src/"],
            "accept": [["grep", "-q", "good", "src/a"]],
            "env": {"OUT": str(self.directory)},
        } | overrides

    def write_spec(self, script=FIX, **overrides):
        lines = [f"{key} = {format_toml(value)}\n" for key, value in self.build_values(script, **overrides).items()]
        (self.directory / "run.toml").write_text("".join(lines))
        return self.directory / "run.toml"

    def read_output(self, name):
        return (self.directory / name).read_text() if (self.directory / name).exists() else ""


class RunFixture:
    """Commands and execution apply to the most recently created run."""

    def __init__(self, settings, ledger, task):
        self.controller, self.task = RunController(settings, ledger), task

    def build_spec(self, *script, **overrides):
        return validate_spec(self.task.build_values(*script, **overrides), None, self.controller.settings)

    async def create(self, *script, **overrides):
        self.id = generate_run_id()
        await self.controller.create_run(self.id, self.build_spec(*script, **overrides), False, self.id)

    async def execute(self):
        root = self.id
        with self.controller.directory.lock_chain(root) as is_acquired:
            assert is_acquired
            await execute_chain(self.controller, root)
        self.chain, run = await self.controller.load_run(root)
        return run

    async def run(self, *script, **overrides):
        await self.create(*script, **overrides)
        return await self.execute()

    async def start(self, *script, **overrides):
        """Return the asyncio task that executes the run, once a script has written $OUT/started."""
        await self.create(*script, **overrides)
        execution = asyncio.create_task(self.execute())
        await wait_until(lambda: self.task.read_output("started"))
        return execution

    async def send_command(self, action, **fields):
        command = RunCommand(**{"id": secrets.token_hex(), "action": action} | fields)
        return await self.controller.execute_command(self.id, command)


def get_reason_codes(run):
    return [reason.code for reason in run.reasons]


def run_until_killed(state_dir, spec, crash_index):
    """`foregone run`, killed at crash point `crash_index`. There is one immediately before and after each commit."""
    crash_points, save_chain, update_run = count(), store.save_chain, RunController.update_run

    def kill_if_due():
        if next(crash_points) == crash_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def save_and_kill(*arguments):
        save_chain(*arguments)
        kill_if_due()

    async def update_and_kill(*arguments):
        result = await update_run(*arguments)
        kill_if_due()
        return result

    store.save_chain, RunController.update_run = save_and_kill, update_and_kill
    console.start_run(Settings(state_dir=state_dir, store_timeout=10), spec, detach=False)
