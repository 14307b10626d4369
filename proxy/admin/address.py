"""Publishes the admin port's URL for `foregone panel`, which never guesses a port: the agent may be listening on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from proxy.state.health import is_alive

_ADDRESS_FILE = Path("running", "admin.url")


@contextmanager
def publish_address(state_dir: Path, url: str) -> Iterator[None]:
    """If several proxies share `state_dir`, only the first one publishes its URL."""
    path = state_dir / _ADDRESS_FILE
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=0.1))
            path.write_text(url, encoding="utf-8")
        yield


def read_published_url(state_dir: Path) -> str | None:
    path = state_dir / _ADDRESS_FILE
    with suppress(OSError):
        if path.exists() and is_alive(path):
            return path.read_text(encoding="utf-8")
    return None
