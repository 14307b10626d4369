"""Running a command in its own process group, which never outlives Foregone."""

import asyncio
import ctypes
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from proxy.attempts.files import to_os_string
from proxy.attempts.models import AgentSpec, ExitStatus
from proxy.attempts.trees import is_secret_name
from proxy.system.errors import UsageError

MAX_OUTPUT_BYTES = 256 << 20

_OUTPUT_CHECK_SECONDS = 0.5
_GRACE_SECONDS = 3
_TAIL_BYTES = 4000
_INHERITED_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
# A watchdog in the group reads a pipe that only Foregone writes, and kills the group at EOF, even after a SIGKILL of
# Foregone. While the watchdog is alive, the group id cannot be reused.
_WATCHDOG_SCRIPT = """exec 3<&0 </dev/null; ( (trap '' TERM INT HUP; read _ <&3; kill -KILL 0) & ); exec "$@" 3<&-"""


@dataclass(frozen=True, slots=True)
class ProcessResult:
    code: int
    """The exit code, or the negated signal number."""
    timed_out: bool
    duration_ms: float
    output: str
    """The tail of stdout and stderr, interleaved."""

    @property
    def ok(self) -> bool:
        return self.status.failure is None

    @property
    def status(self) -> ExitStatus:
        return ExitStatus(self.code, self.timed_out, self.output)


def build_reduced_environment(spec: AgentSpec) -> dict[str, str]:
    names = [name for name in (*_INHERITED_VARIABLES, *spec.pass_env) if not name.upper().startswith("FOREGONE_")]
    inherited = {name: os.environ[name] for name in names if name in os.environ}
    return inherited | {name: to_os_string(value) for name, value in spec.env.items()}


def hide_variable(name: str) -> None:
    """Zero the value in the initial environment, which `ps e` shows even after `unsetenv`. `os.environ` keeps it."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if address := getenv(name.encode()):
        os.unsetenv(name)
        ctypes.memset(address, 0, len(ctypes.string_at(address)))


def check_program(command: Sequence[str], project: Path, spec: AgentSpec) -> None:
    """Raise UsageError if `command` could not start in a copy of `project`."""
    name, directories = to_os_string(command[0]), build_reduced_environment(spec).get("PATH", os.defpath)
    search_path = os.pathsep.join(str(project / directory) for directory in directories.split(os.pathsep))
    is_relative = "/" in name and not name.startswith("/")
    if is_relative and any(part == ".." or is_secret_name(part) for part in os.path.normpath(name).split("/")):
        raise UsageError(f"cannot start {name!r}: a copy of the project will not contain it; use its absolute path")
    program_path = shutil.which(project / name) if "/" in name else shutil.which(name, path=search_path)
    if program_path is None:
        location = f" in {project}" if is_relative else ""
        hint = "; write each argument as a separate string" if " " in name else ""
        raise UsageError(f"cannot start {name!r}: there is no such program{location}, or it is not executable{hint}")
    with suppress(OSError), Path(program_path).open("rb") as program:
        first_line = os.fsdecode(program.readline(512))
        if first_line.startswith("#!"):
            interpreter, _, argument = first_line[2:].replace("\t", " ").strip(" \n").partition(" ")
            if interpreter.endswith("/env") and argument and not argument.startswith("-"):
                interpreter = argument.strip(" ")
            if not shutil.which(interpreter, path=search_path):
                raise UsageError(f"cannot start {name!r}: its interpreter {interpreter!r} is missing")


async def run_command(
    command: Sequence[str],
    directory: Path,
    environment: Mapping[str, str],
    log_path: Path,
    timeout: float,
    stop_event: asyncio.Event | None = None,
) -> ProcessResult:
    """Run `command` until it exits, `timeout` expires or `stop_event` is set. Its group is always killed afterwards."""
    started_at = time.monotonic()
    # Prevent Git from discovering a repository above the copy.
    environment = {"GIT_CEILING_DIRECTORIES": str(directory.parent), **environment}
    with log_path.open("w+b") as log, ThreadPoolExecutor(1) as executor:
        process = _spawn_group(command, directory, environment, log.fileno())
        exited = asyncio.wrap_future(executor.submit(process.wait))
        stopped: asyncio.Future[int] = asyncio.ensure_future(
            _wait_for_stop(stop_event or asyncio.Event(), log.fileno())
        )
        try:
            done, _ = await asyncio.wait([exited, stopped], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
            await _terminate_group(process, exited)
        if log.seek(0, os.SEEK_END) > MAX_OUTPUT_BYTES:
            log.write(f"\nForegone: the output exceeded the limit of {MAX_OUTPUT_BYTES >> 20} MiB\n".encode())
        log.seek(max(0, log.tell() - _TAIL_BYTES))
        tail = log.read(_TAIL_BYTES).decode(errors="replace").replace("\0", "")
    # A command can handle SIGTERM and exit 0, which must not count as success.
    code = process.returncode or (0 if exited in done else -signal.SIGTERM.value)
    return ProcessResult(code, not done, round((time.monotonic() - started_at) * 1000, 1), tail)


async def _wait_for_stop(stop_event: asyncio.Event, log_fd: int) -> bool:
    """Also return when the log exceeds MAX_OUTPUT_BYTES, because it shares a disk with the store."""
    while os.fstat(log_fd).st_size <= MAX_OUTPUT_BYTES:
        with suppress(TimeoutError):
            async with asyncio.timeout(_OUTPUT_CHECK_SECONDS):
                return await stop_event.wait()
    return True


def _spawn_group(
    command: Sequence[str], directory: Path, environment: Mapping[str, str], log_fd: int
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "foregone", *map(to_os_string, command)],
        cwd=directory,
        env={name: to_os_string(value) for name, value in environment.items()},
        stdin=subprocess.PIPE,
        stdout=log_fd,
        stderr=log_fd,
        start_new_session=True,
    )


async def _terminate_group(process: subprocess.Popen[bytes], exited: asyncio.Future[int]) -> None:
    try:
        if not exited.done():
            _send_group_signal(process, signal.SIGTERM)
            await asyncio.wait([exited], timeout=_GRACE_SECONDS)
    finally:
        _send_group_signal(process, signal.SIGKILL)
        assert process.stdin is not None
        process.stdin.close()
    await exited


def _send_group_signal(process: subprocess.Popen[bytes], signal_number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal_number)
