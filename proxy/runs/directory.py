"""The `runs/` subdirectory of the state directory, and the locks that assign its chains to processes."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from ledger.keys import Keys
from proxy.runs.store import hash_upstream


@contextmanager
def lock_directory(directory: Path, operation: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> Iterator[bool]:
    """Yield whether the lock was acquired. `flock` on a directory creates no file, and ends with its process."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        is_acquired = False
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, operation)
            is_acquired = True
        yield is_acquired
    finally:
        os.close(descriptor)


class RunDirectory:
    def __init__(self, state_dir: Path, keys: Keys) -> None:
        self.state_dir = state_dir.resolve()
        self.path = self.state_dir / "runs"
        self.keys = keys

    @cached_property
    def id(self) -> str:
        """Replicas share a store, but only the replica with a run's files can execute it."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        id_link = self.path / "home"
        with suppress(FileExistsError):
            id_link.symlink_to(secrets.token_hex(8))  # Unlike a file, a link is created with its content atomically.
        return str(id_link.readlink())

    def lock_chain(self, root: str) -> AbstractContextManager[bool]:
        """Only the process that acquires this lock executes the chain's effects."""
        return lock_directory(self._ensure_subdirectory(root))

    def is_chain_locked(self, root: str) -> bool:
        with self.lock_chain(root) as is_acquired:
            return not is_acquired

    def register_server(self, upstream: str | None) -> AbstractContextManager[bool]:
        """Hold a shared lock to signal that this process executes the detached runs of `upstream`."""
        return lock_directory(self._ensure_server_directory(upstream), fcntl.LOCK_SH)

    def has_server(self, upstream: str | None) -> bool:
        with lock_directory(self._ensure_server_directory(upstream)) as is_acquired:
            return not is_acquired

    def _ensure_server_directory(self, upstream: str | None) -> Path:
        return self._ensure_subdirectory(f"serve-{hash_upstream(self.keys, upstream)}")

    def _ensure_subdirectory(self, name: str) -> Path:
        self.path.mkdir(mode=0o700, exist_ok=True)
        (self.path / name).mkdir(exist_ok=True)
        return self.path / name
