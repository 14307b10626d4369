"""Health files, through which a running proxy reports store errors to `foregone status`."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# The file is preallocated and then overwritten, so that writing succeeds on a full disk.
_FILE_BYTES = 1024


@contextmanager
def open_health_file(state_dir: Path) -> Iterator[Callable[[str | None], None]]:
    """Yield a function that sets or clears this process's store error."""
    from filelock import FileLock

    path = state_dir / "running" / f"{secrets.token_hex(8)}.note"

    def write_error(problem: str | None) -> None:
        with suppress(OSError), path.open("r+b") as file:
            file.write((problem or "").encode(errors="replace")[:_FILE_BYTES].ljust(_FILE_BYTES))

    with ExitStack() as stack:
        with suppress(OSError):
            for other_path in path.parent.glob("*.note"):
                if not is_alive(other_path):
                    _remove_health_file(other_path)
            stack.callback(_remove_health_file, path)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
            path.write_bytes(b" " * _FILE_BYTES)
        yield write_error


def read_store_errors(state_dir: Path) -> list[str]:
    """Return the store errors of the live processes that use `state_dir`."""
    problems = set()
    for path in (state_dir / "running").glob("*.note"):
        with suppress(OSError):
            if (problem := path.read_text(encoding="utf-8", errors="replace").strip()) and is_alive(path):
                problems.add(problem)
    return sorted(problems)


def is_alive(path: Path) -> bool:
    """Return whether a process holds the `.lock` file that belongs to `path`."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(path.with_suffix(".lock"), blocking=False):
            return False
    except Timeout:
        return True


def _remove_health_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
