"""The interface that both backends implement: sessions, transactions and migrations."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

Row = tuple[Any, ...]

_MIGRATIONS = Path(__file__).with_name("migrations")
_ROWS_PER_STATEMENT = 100
_KEYS_PER_STATEMENT = 1000


class StoreUnavailable(Exception):
    """The store is slow, full, locked, corrupt or down."""


class StoreRefused(StoreUnavailable):
    """The store was written with another secret or has a newer schema. A retry cannot succeed."""


class Session(Protocol):
    def execute(self, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        """Execute one statement, with `?` for each parameter, and return its rows as tuples."""


class Election(Protocol):
    """A leader lock that is released when its process exits."""

    def try_acquire(self) -> bool:
        """Acquire the lock if it is free, and return whether this process holds it."""

    def release(self) -> None: ...


class Store(Protocol):
    @property
    def name(self) -> str:
        """The path or URL, without a password."""

    def connect(self) -> Connection:
        """Return a connection that opens on first use."""

    def create_election(self) -> Election: ...


class Connection(ABC):
    """Not thread-safe. It opens, migrates and reconnects automatically."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._is_open = False

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def _begin(self, write: bool) -> None:
        """Begin a transaction. Writers are serialized, so that record positions follow commit order."""

    @abstractmethod
    def _run(self, sql: str, params: Sequence[Any]) -> list[Row]: ...

    @abstractmethod
    def _run_migration(self, script: str) -> None: ...

    @abstractmethod
    def _has_table(self, name: str) -> bool: ...

    @abstractmethod
    def _scrub(self) -> None: ...

    def scrub(self) -> None:
        """Remove the database's remaining copies of deleted rows, as far as the backend allows."""
        self._start(write=False)
        self.execute("COMMIT")
        self._scrub()

    def execute(self, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        return self._run(sql, [escape_text(value) if type(value) is str else value for value in params])

    def close(self) -> None:
        self._is_open = False
        self._close()

    @contextmanager
    def open_transaction(self, *, write: bool = False) -> Iterator[Session]:
        """Open an atomic transaction on one snapshot."""
        try:
            self._start(write)
            yield self
            self.execute("COMMIT")
        except StoreUnavailable:
            self.close()
            raise
        except BaseException:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        try:
            self.execute("ROLLBACK")
        except Exception:
            self.close()

    def _start(self, write: bool) -> None:
        if self._is_open:
            try:
                return self._begin(write)
            except ConnectionLost:
                self.close()
        self._open()
        try:
            self._migrate()
        except StoreUnavailable:
            raise
        except Exception as error:
            raise StoreUnavailable(f"the store's schema cannot be read or migrated: {error}") from error
        self._is_open = True
        return self._begin(write)

    def _migrate(self) -> None:
        if self._list_missing_migrations():
            self._begin(write=True)
            self.execute("CREATE TABLE IF NOT EXISTS migrations (version INTEGER PRIMARY KEY)")
            for version, path in self._list_missing_migrations():
                self._run_migration(path.read_text(encoding="utf-8"))
                self.execute("INSERT INTO migrations VALUES (?)", [version])
            self.execute("INSERT INTO meta VALUES ('secret', ?) ON CONFLICT DO NOTHING", [self._fingerprint])
            self.execute("COMMIT")
        if self.execute("SELECT value FROM meta WHERE name = 'secret'") != [(self._fingerprint,)]:
            raise StoreRefused(
                "the store was written with another secret; set that secret in FOREGONE_SECRET or FOREGONE_SECRET_FILE"
            )

    def _list_missing_migrations(self) -> list[tuple[int, Path]]:
        available = {int(path.name[:4]): path for path in _MIGRATIONS.glob("*.sql")}
        rows = self.execute("SELECT version FROM migrations") if self._has_table("migrations") else []
        applied = {version for (version,) in rows}
        if applied - available.keys():
            raise StoreRefused(
                f"the store's schema version {max(applied)} is newer than {max(available)}; upgrade Foregone"
            )
        return [(version, available[version]) for version in sorted(available.keys() - applied)]


class ConnectionLost(StoreUnavailable):
    """The connection was closed, as by a server restart. Reconnecting may succeed."""


def escape_text(text: str) -> str:
    """Escape lone surrogates, which both databases reject, and NUL, which PostgreSQL rejects."""
    if text.isascii() and "\0" not in text:
        return text
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def insert(session: Session, table: str, rows: Sequence[Row], suffix: str = "") -> list[Row]:
    """Insert `rows` in batches, since each statement costs a round trip or a wait for the GIL."""
    returned = []
    for batch in batched(rows, _ROWS_PER_STATEMENT, strict=False):
        values = ",".join([_format_placeholders(batch[0])] * len(batch))
        params = [value for row in batch for value in row]
        returned += session.execute(f"INSERT INTO {table} VALUES {values} {suffix}", params)
    return returned


def execute_in(session: Session, sql: str, keys: Sequence[Any]) -> list[Row]:
    """Execute `sql`, which must end in `IN`, for any number of `keys`."""
    batches = batched(keys, _KEYS_PER_STATEMENT, strict=False)
    return [row for batch in batches for row in session.execute(f"{sql} {_format_placeholders(batch)}", batch)]


def _format_placeholders(values: Sequence[Any]) -> str:
    return f"({','.join('?' * len(values))})"
