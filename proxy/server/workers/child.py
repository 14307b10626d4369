"""The main function of a worker process."""

import asyncio
import os
import pickle
import socket
import sys
from contextlib import closing, suppress

from guards import exact_json
from proxy.relay.service import open_service
from proxy.state.prices import start_catalog_import
from proxy.state.settings import Settings
from proxy.system.errors import CommandError
from proxy.system.event_loop import run
from proxy.system.process import create_stop_event, tune_runtime


async def run_worker(settings: Settings, listener: socket.socket, parent_socket: socket.socket) -> None:
    stop = create_stop_event()
    reader, writer = await asyncio.open_connection(sock=parent_socket)
    watcher = asyncio.create_task(_wait_for_eof(reader))
    watcher.add_done_callback(lambda _: stop.set())

    def send_line(line: str) -> None:
        if not writer.is_closing():
            writer.write(line.encode() + b"\n")

    def send_store_state(problem: str | None) -> None:
        send_line(exact_json.dumps_text({"problem": problem}))

    with closing(writer):
        async with open_service(settings, echo=True, listener=listener) as service:
            service.ledger.subscribe_records(lambda record: send_line(record.line))
            service.ledger.subscribe_errors(send_store_state)
            send_store_state(service.ledger.problem)
            tune_runtime()
            start_catalog_import()
            await stop.wait()


async def _wait_for_eof(reader: asyncio.StreamReader) -> None:
    with suppress(ConnectionError):
        await reader.read()


def main() -> None:
    settings = pickle.load(sys.stdin.buffer)
    try:
        run(run_worker(settings, socket.socket(fileno=int(sys.argv[1])), socket.socket(fileno=os.dup(0))))
    except CommandError as error:
        sys.exit(f"foregone: {error}")
