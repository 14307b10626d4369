"""Reading the input files of `verify` and `audit`."""

import gzip
import sys
import time
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

from ledger.verification.sources import ScanResult, UnreadableLog, scan_log
from proxy.system.errors import UsageError

_PROGRESS_SECONDS = 0.5


def scan_files(paths: Sequence[Path]) -> Iterator[ScanResult]:
    for path in paths:
        name = "standard input" if str(path) == "-" else str(path)
        try:
            with ExitStack() as stack:
                file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
                yield from scan_log(_open_decompressed(cast(BufferedReader, file)), name)
        except (OSError, EOFError, zlib.error, UnreadableLog) as error:
            raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _open_decompressed(file: BufferedReader) -> IO[bytes]:
    header = file.peek(16)
    if header.startswith(b"SQLite format 3"):
        raise UnreadableLog("it is a SQLite store; pass its directory as --state-dir")
    return cast(IO[bytes], gzip.open(file)) if header.startswith(b"\x1f\x8b") else file


def report_progress(source: Iterable[ScanResult]) -> Generator[ScanResult]:
    """Print a running count to standard error: overwritten on a terminal, and at a longer interval otherwise."""
    is_terminal = sys.stderr.isatty()
    interval = _PROGRESS_SECONDS if is_terminal else 20 * _PROGRESS_SECONDS
    next_report = time.monotonic() + interval
    try:
        for count, result in enumerate(source):
            if time.monotonic() > next_report:
                next_report = time.monotonic() + interval
                print(f"{count:,} records read", end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
            yield result
    finally:
        if is_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
