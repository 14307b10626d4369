"""Starting, restarting and stopping worker processes."""

import asyncio
import pickle
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import structlog

from guards import exact_json
from proxy.admin.metrics import Metrics
from proxy.state.settings import Settings
from proxy.system.errors import CommandError

_RESTART_DELAY_SECONDS = 0.5
_LEDGER_CLOSE_TIMEOUT_SECONDS = 10

log = structlog.get_logger()


class Workers:
    """Exiting the context waits until all workers have drained their streams."""

    def __init__(self, settings: Settings, listeners: Sequence[socket.socket]) -> None:
        self._settings = settings
        self._supervisors = [_Supervisor(settings, listener) for listener in listeners]
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def start(self, metrics: Metrics) -> None:
        self._tasks = [asyncio.create_task(supervisor.supervise(metrics)) for supervisor in self._supervisors]
        for supervisor in self._supervisors:
            if not await supervisor.has_started:
                raise CommandError("a worker exited during startup")

    def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.stop()

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout + _LEDGER_CLOSE_TIMEOUT_SECONDS):
                await asyncio.gather(*self._tasks)


class _Supervisor:
    """Keeps one worker running. The listener outlives it, so connections queue during a restart."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self.has_started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._listener = listener
        self._writer: asyncio.StreamWriter | None = None
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self._listener.close()
        if self._writer and not self._writer.is_closing():
            self._writer.write_eof()

    async def supervise(self, metrics: Metrics) -> None:
        while not self._is_stopping:
            try:
                cause = f"exit status {await self._run_worker(metrics)}"
            except OSError as error:
                cause = str(error)
            self._resolve_start(False)
            await asyncio.sleep(0 if self._is_stopping else _RESTART_DELAY_SECONDS)
            if not self._is_stopping:
                log.error("restarting a worker that exited", cause=cause)
                metrics.worker_restarts.inc()

    async def _run_worker(self, metrics: Metrics) -> int:
        parent_socket, child_socket = socket.socketpair()
        descriptor = self._listener.fileno()
        with parent_socket, child_socket:
            # -P prevents a `proxy` directory in the working directory from shadowing this package.
            command = [sys.executable, "-P", "-m", "proxy.server.workers", str(descriptor)]
            worker = await asyncio.create_subprocess_exec(*command, stdin=child_socket.fileno(), pass_fds=[descriptor])
            child_socket.close()
            try:
                await self._read_reports(worker.pid, parent_socket, metrics)
                return await worker.wait()
            finally:
                if worker.returncode is None:
                    worker.kill()

    async def _read_reports(self, pid: int, parent_socket: socket.socket, metrics: Metrics) -> None:
        reader, self._writer = await asyncio.open_connection(sock=parent_socket, limit=sys.maxsize // 2)
        try:
            self._writer.write(pickle.dumps(self._settings))
            if self._is_stopping:
                self._writer.write_eof()
            while (line := await reader.readline()).endswith(b"\n"):
                self._handle_report(pid, exact_json.loads(line), metrics)
        finally:
            metrics.workers.pop(pid, None)
            self._writer.close()

    def _handle_report(self, pid: int, report: dict[str, Any], metrics: Metrics) -> None:
        if "event" in report:
            metrics.count(report["event"], report["payload"])
        else:
            metrics.workers[pid] = report["problem"]
            self._resolve_start(True)

    def _resolve_start(self, started: bool) -> None:
        if not self.has_started.done():
            self.has_started.set_result(started)
