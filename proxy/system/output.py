"""Writing lines without blocking on a slow reader."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

MAX_BUFFERED_BYTES = 16 * 1024 * 1024
_ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)


class LineOutput:
    """Buffers lines for a writer thread, and drops new lines while the buffer exceeds `MAX_BUFFERED_BYTES`.

    Processes that share `descriptor` must share `lock`, because a pipe may interleave writes above PIPE_BUF.
    """

    def __init__(
        self,
        descriptor: int,
        lock: AbstractContextManager[object] | None = None,
        on_loss: Callable[[str], object] = lambda cause: None,
    ) -> None:
        self._descriptor = descriptor
        self._lock = lock or nullcontext()
        self._on_loss = on_loss
        self._lines: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._is_dropping = False
        self._is_lagging = False
        self._is_closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._drain, name="output", daemon=True)
        self._thread.start()

    def msg(self, line: str) -> None:
        data = line.encode(errors="backslashreplace") + b"\n"
        with self._changed:
            if self._buffered_bytes > MAX_BUFFERED_BYTES:
                self._report_loss("the output buffer is full")
                return
            self._buffered_bytes += len(data)
            self._lines.append(data)
            if len(self._lines) == 1:
                self._changed.notify_all()

    # The methods that structlog calls on a logger.
    debug = info = warning = error = critical = exception = msg

    def flush(self, timeout: float = 0.2) -> None:
        """Wait until the buffer is empty. After one `timeout`, return immediately until the reader has caught up."""
        with self._changed:
            if not self._is_lagging:
                self._is_lagging = not self._changed.wait_for(lambda: not self._buffered_bytes, timeout)

    def close(self, timeout: float = 2) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(timeout)

    def _report_loss(self, cause: str) -> None:
        if not self._is_dropping:
            self._is_dropping = True
            self._on_loss(cause)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._is_closed)
                lines, self._lines = self._lines, deque()
            if not lines:
                return
            self._write(lines)
            with self._changed:
                self._buffered_bytes -= sum(map(len, lines))
                if not self._buffered_bytes:
                    self._is_lagging = False
                    self._changed.notify_all()

    def _write(self, lines: deque[bytes]) -> None:
        with ExitStack() as stack:
            with suppress(OSError):  # On a full disk the lock may fail; write the lines without it.
                stack.enter_context(self._lock)
            try:
                for chunk in _split_chunks(b"".join(lines)):
                    self._write_all(chunk)
                self._is_dropping = False
            except OSError as error:
                self._report_loss(error.strerror or str(error))

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def _split_chunks(text: bytes) -> Iterator[bytes]:
    """Split `text` at line ends into chunks that a pipe writes atomically, so that no other output splits a line."""
    start = 0
    while start < len(text):
        end = text.rfind(b"\n", start, start + _ATOMIC_BYTES) + 1 or text.index(b"\n", start) + 1
        yield text[start:end]
        start = end
