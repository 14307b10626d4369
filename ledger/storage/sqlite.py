"""The default store: one SQLite file, which the processes of one machine may share."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ledger.storage.store import Connection, Election, Row, StoreUnavailable

_QUERY_ERROR_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH)
_PRAGMAS = (
    "fullfsync = ON",
    "secure_delete = ON",
    # In KiB, for each of five connections. The operating system's page cache backs it.
    "cache_size = -512",
    # Each checkpoint copies the same hot index pages, so fewer and larger ones cost less.
    "wal_autocheckpoint = 4000",
    "journal_size_limit = 33554432",
)


@dataclass(frozen=True)
class SqliteStore:
    path: Path
    fingerprint: str
    timeout: float
    is_durable: bool = True
    """False for a temporary store, whose commits need no fsync."""

    @property
    def name(self) -> str:
        return str(self.path)

    def connect(self) -> Connection:
        return _SqliteConnection(self)

    def create_election(self) -> Election:
        return _FileElection(self.path.with_name("election.lock"))


class _SqliteConnection(Connection):
    def __init__(self, store: SqliteStore) -> None:
        super().__init__(store.fingerprint)
        self._store = store
        self._database: sqlite3.Connection | None = None

    def _open(self) -> None:
        path = self._store.path
        try:
            if not path.exists():
                path.touch(0o600)
            self._database = sqlite3.connect(
                path, timeout=self._store.timeout, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise StoreUnavailable(f"cannot open {path}: {error}") from None
        self._enable_write_ahead_log()
        for pragma in (*_PRAGMAS, "synchronous = FULL" if self._store.is_durable else "synchronous = OFF"):
            self.execute(f"PRAGMA {pragma}")

    def _enable_write_ahead_log(self) -> None:
        # SQLite's busy timeout does not cover this lock, and processes that start together contend for it.
        deadline = time.monotonic() + self._store.timeout
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL")
                return
            except StoreUnavailable as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def _close(self) -> None:
        if self._database:
            self._database.close()

    def _begin(self, write: bool) -> None:
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def _run(self, sql: str, params: Sequence[Any]) -> list[Row]:
        assert self._database
        try:
            return self._database.execute(sql, params).fetchall()
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if isinstance(error, sqlite3.ProgrammingError) or (
                code in _QUERY_ERROR_CODES and "no such table" not in str(error)
            ):
                raise
            raise StoreUnavailable(f"{self._store.name}: {error}") from None

    def _run_migration(self, script: str) -> None:
        # `executescript` would commit first.
        statement = ""
        for part in script.split(";"):
            statement += part + ";"
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""

    def _has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def _scrub(self) -> None:
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")


class _FileElection:
    def __init__(self, path: Path) -> None:
        from filelock import FileLock

        self._lock = FileLock(path, thread_local=False)

    def try_acquire(self) -> bool:
        if not self._lock.is_locked:
            with suppress(OSError):
                self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release()
