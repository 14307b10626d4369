"""Checking and opening the files that a user names."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from proxy.system.errors import UsageError


def is_existing_path(path: Path) -> bool:
    """Return whether `path` exists. Raise OSError if it is inaccessible."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def require_directory(setting: str, path: Path) -> None:
    try:
        if not (is_existing_path(path) and path.is_dir()):
            raise UsageError(f"{setting}: {path} is not a directory")
    except OSError as error:
        raise UsageError(f"{setting}: cannot read {path}: {error.strerror}") from None


JSON_LINES_HINT = "each line must be one whole JSON object (JSON Lines)"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    """Open `path` as text. Errors, including those during reading, become UsageError."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", errors=errors
        ) as file:
            yield file
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; if it is compressed, it must be gzip and end in .gz") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
