"""`foregone exec`: runs an agent behind a dedicated proxy, with the caller's terminal and the agent's exit status."""

import asyncio
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from guards.receipts.signed import SigningKey
from proxy.attempts import shell_wrapper
from proxy.relay.service import open_service
from proxy.state.prices import start_catalog_import
from proxy.state.settings import Settings
from proxy.system.errors import UsageError
from proxy.system.logs import configure_logging
from proxy.upstream.client import get_agent_path

_SECRET_SETTINGS = ("SECRET", "SECRET_FILE", "STORE", "ADMIN_TOKEN", "UPSTREAM_KEY", "WEBHOOK_SECRET")


def build_agent_environment(url: str, environment: Mapping[str, str], agent_path: str) -> dict[str, str]:
    """Returns `environment` with the SDKs' base URLs set to the proxy at `url`, and without Foregone's secrets."""
    secret_names = {f"FOREGONE_{name}" for name in _SECRET_SETTINGS}
    inherited = {name: value for name, value in environment.items() if name.upper() not in secret_names}
    no_proxy = ",".join(filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), "127.0.0.1"]))
    urls = {"OPENAI_BASE_URL": url + agent_path, "ANTHROPIC_BASE_URL": url, "NO_PROXY": no_proxy, "no_proxy": no_proxy}
    # With a custom base URL, Claude Code would otherwise send every deferred tool's schema on each call.
    return {"ENABLE_TOOL_SEARCH": "true"} | inherited | urls


async def launch_agent(settings: Settings, command: list[str]) -> int:
    configure_logging("error")
    key = secrets.token_bytes(32)
    with tempfile.TemporaryDirectory(prefix="foregone-") as directory:
        # The wrapper is named bash, so agents will write for bash regardless of the user's shell.
        shell = shell_wrapper.install(Path(directory), key, shutil.which("bash") or "/bin/sh")
        async with open_service(settings, command="exec", signing_key=SigningKey(key)) as service:
            environment = build_agent_environment(service.url, os.environ, get_agent_path(settings.upstream))
            start_catalog_import()
            status = await _run_agent(command, environment | {"SHELL": str(shell)})
    return status if status >= 0 else 128 - status


def _start_agent(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None


async def _run_agent(command: list[str], environment: dict[str, str]) -> int:
    def forward_signal(signal_number: int) -> None:
        # The terminal sends these to the agent too, and a second Ctrl-C makes many agents quit.
        if signal_number not in (signal.SIGINT, signal.SIGQUIT) or not _is_foreground_process():
            agent.send_signal(signal_number)

    for signal_number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, forward_signal, signal_number)
    # The handlers are installed first, or an early signal would terminate the proxy and orphan the agent.
    agent = _start_agent(command, environment)
    return await asyncio.to_thread(agent.wait)


def _is_foreground_process() -> bool:
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
