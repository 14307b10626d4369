"""JSON lines output: records to standard output, and diagnostics to standard error. Neither blocks the caller."""

import atexit
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import structlog
from filelock import FileLock
from structlog.typing import EventDict, ExcInfo, WrappedLogger

from guards import fast_json
from ledger.storage.store import escape_text
from ledger.writer.queue import Echo
from proxy.system.output import LineOutput
from proxy.system.text import escape_json

_STDOUT, _STDERR = 1, 2


def configure_logging(level: str) -> None:
    """Send `structlog.get_logger()` and the warnings of libraries to standard error as JSON lines."""
    output = _get_stderr_output()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            structlog.processors.ExceptionRenderer(_format_traceback),
            _render_json,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *names: output,
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING)


def _render_json(logger: WrappedLogger, level: str, event: EventDict) -> str:
    """Encode `event` as printable ASCII. Lone surrogates are escaped first, because orjson rejects them."""
    fields = {name: escape_text(value) if isinstance(value, str) else value for name, value in event.items()}
    return escape_json(fast_json.dumps(fields, default=repr).decode())


def _format_traceback(exc_info: ExcInfo) -> str:
    """Format a traceback without the exception's message, which can quote a request and its credentials."""
    error_type, error, frames = exc_info
    cause = f": {os.strerror(error.errno)}" if isinstance(error, OSError) and error.errno else ""
    return f"{''.join(traceback.format_tb(frames))}{error_type.__module__}.{error_type.__qualname__}{cause}"


@cache
def _get_stderr_output() -> LineOutput:
    output = LineOutput(_STDERR)
    atexit.register(output.close)
    return output


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        # The later lines of asyncio's messages include a task's exception and a callback's arguments.
        first_line = record.getMessage().partition("\n")[0]
        structlog.get_logger().log(level, first_line, logger=record.name, exc_info=record.exc_info)


@contextmanager
def open_record_log(state_dir: Path, is_shared: bool) -> Iterator[tuple[Echo, Callable[[], None]]]:
    """Yield a function that prints records exactly as they were sealed, and one that flushes them."""

    def log_loss(cause: str) -> None:
        structlog.get_logger().error("records are missing from standard output; the store has them", cause=cause)

    lock = FileLock(state_dir / "output.lock", poll_interval=0.002) if is_shared else None
    output = LineOutput(_STDOUT, lock, log_loss)
    try:
        yield lambda records: output.msg("\n".join([record.line for record in records])), output.flush
    finally:
        output.close()
