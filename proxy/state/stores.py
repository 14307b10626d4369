"""Opening the secret, the keys, the store and the ledger that the settings specify.

Only `open_ledger` imports the writer, so that read-only commands start quickly.
"""

import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ledger.keys import Keys
from ledger.storage.store import Session, Store, StoreRefused, StoreUnavailable
from proxy.state.settings import Settings
from proxy.system.errors import CommandError, MissingExtra, UsageError
from proxy.system.paths import is_existing_path

if TYPE_CHECKING:
    from ledger.records import Head
    from ledger.writer.ledger import Ledger

SQLITE_FILE = "ledger.sqlite3"
_SECRET_FILE = "secret"
_MIN_SECRET_CHARACTERS = 16
_MIN_OPEN_TIMEOUT_SECONDS = 3


def create_state_dir(settings: Settings) -> Path:
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the state directory {settings.state_dir}: {error.strerror}") from None
    # A mounted volume may belong to another user. The secret and the store have their own file modes.
    with suppress(OSError):
        if not any(settings.state_dir.iterdir()):
            settings.state_dir.chmod(0o700)
            (settings.state_dir / ".gitignore").write_text("# This directory contains a secret.\n*\n")
    return settings.state_dir


def has_state(settings: Settings) -> bool:
    """Return whether a store is configured or exists, without creating one."""
    return settings.store is not None or _has_file(settings.state_dir, SQLITE_FILE)


def has_secret(settings: Settings) -> bool:
    return bool(settings.secret or settings.secret_file) or _has_file(settings.state_dir, _SECRET_FILE)


def _has_file(state_dir: Path, name: str) -> bool:
    try:
        return is_existing_path(state_dir / name)
    except OSError as error:
        raise UsageError(f"cannot read the state directory {state_dir}: {error.strerror}") from None


def load_keys(settings: Settings) -> Keys:
    if settings.secret:
        secret = os.fsencode(settings.secret.get_secret_value())
    else:
        path = settings.secret_file or create_state_dir(settings) / _SECRET_FILE
        try:
            if not settings.secret_file and not is_existing_path(path):
                _create_secret(path)
            secret = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise UsageError(f"cannot use the secret file {path}: {error.strerror}") from None
    if len(secret.strip()) < _MIN_SECRET_CHARACTERS:
        raise UsageError(f"the secret is under {_MIN_SECRET_CHARACTERS} characters; try `openssl rand -hex 32`")
    return Keys(secret.strip())


def _create_secret(path: Path) -> None:
    from filelock import FileLock

    with FileLock(path.with_suffix(".lock")):
        if not is_existing_path(path):
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as temporary:
                temporary.write(secrets.token_hex(32) + "\n")
                temporary.flush()
                os.fsync(temporary.fileno())
            Path(temporary.name).replace(path)


def get_admin_token(settings: Settings) -> str:
    return settings.admin_token.get_secret_value() if settings.admin_token else load_keys(settings).admin_token


def open_store(settings: Settings, keys: Keys, is_durable: bool = True) -> Store:
    if settings.store is None:
        from ledger.storage.sqlite import SqliteStore

        return SqliteStore(
            create_state_dir(settings) / SQLITE_FILE, keys.fingerprint, settings.store_timeout, is_durable
        )
    url = settings.store.get_secret_value()
    try:
        from ledger.storage.postgres import PostgresStore
    except ImportError:
        raise MissingExtra("PostgreSQL", "postgres") from None
    with translate_store_errors():
        return PostgresStore(url, keys.fingerprint, settings.store_timeout)


@contextmanager
def translate_store_errors() -> Iterator[None]:
    """Convert store errors to command errors."""
    try:
        yield
    except StoreRefused as error:
        raise UsageError(str(error)) from None
    except StoreUnavailable as error:
        raise CommandError(f"the store is unavailable: {error}") from None


@contextmanager
def read_store(settings: Settings) -> Iterator[tuple[Session, Keys]]:
    """Yield a read-only snapshot of the store, and the keys."""
    keys = load_keys(settings)
    with translate_store_errors(), open_snapshot(open_store(settings, keys)) as session:
        yield session, keys


@contextmanager
def open_snapshot(store: Store) -> Iterator[Session]:
    with closing(store.connect()) as connection, connection.open_transaction() as session:
        yield session


@asynccontextmanager
async def open_ledger(
    settings: Settings, echo: bool, command: str = "serve", is_durable: bool = True
) -> AsyncIterator[Ledger]:
    """Open this process's ledger. An unavailable store is tolerated, but a wrong secret or a newer schema raises."""
    import structlog

    from ledger.writer.ledger import Ledger
    from proxy.state.health import open_health_file
    from proxy.system.logs import configure_logging, open_record_log

    if not structlog.is_configured():
        configure_logging(settings.log_level)
    state_dir = create_state_dir(settings)
    keys = load_keys(settings)
    store = open_store(settings, keys, is_durable)
    generation, heads = await _read_startup_state(store, settings)
    with ExitStack() as stack:
        log = open_record_log(state_dir, is_shared=settings.workers > 1)
        printer, flush = stack.enter_context(log) if echo else (lambda records: None, lambda: None)
        ledger = Ledger(store, keys, generation, settings.store_timeout, printer, flush)
        ledger.subscribe_errors(stack.enter_context(open_health_file(state_dir)))
        await ledger.start(heads, {"command": command} | _describe_policy(settings, command))
        try:
            yield ledger
        finally:
            await ledger.stop()


def _describe_policy(settings: Settings, command: str) -> dict[str, Any]:
    """Return the settings that affect conversations, for readers of the ledger."""
    if command not in ("serve", "exec"):
        return {}
    policy = settings.model_dump(include={"enabled", "harness", "channel", "backoff", "holdout", "trim"})
    return {"policy": policy | {"maxSteps": settings.max_steps, "provider": urlsplit(settings.upstream or "").hostname}}


async def _read_startup_state(store: Store, settings: Settings) -> tuple[int, list[Head] | None]:
    """Return the key generation and the earlier chains' heads, or (cached generation, None) if the store is down."""
    from ledger.storage import tables
    from ledger.storage.store import Connection
    from ledger.writer.futures import ThreadPool

    def read_state(connection: Connection) -> tuple[int, list[Head]]:
        with connection.open_transaction() as session:
            return tables.get_key_generation(session), tables.list_unreferenced_heads(session)

    pool = ThreadPool(1, store.connect, Connection.close)
    try:
        generation, heads = await pool.run(read_state, max(settings.store_timeout, _MIN_OPEN_TIMEOUT_SECONDS))
    except StoreRefused as error:
        raise UsageError(str(error)) from None
    except StoreUnavailable:
        return _read_cached_generation(settings), None
    finally:
        pool.stop()
    cache_generation(settings, generation)
    return generation, heads


def cache_generation(settings: Settings, generation: int) -> None:
    """Cache `generation` in a file, so that a start while the store is down does not sign with a retired key."""
    if generation != _read_cached_generation(settings):
        with suppress(OSError):
            (settings.state_dir / "key-generation").write_text(str(generation))


def _read_cached_generation(settings: Settings) -> int:
    with suppress(OSError, ValueError):
        return int((settings.state_dir / "key-generation").read_text())
    return 0


def require_store(settings: Settings) -> None:
    if not has_state(settings):
        raise UsageError(f"there is no ledger in {settings.state_dir}; pass the proxy's --state-dir or --store")
    require_secret(settings)


def require_secret(settings: Settings) -> None:
    """A new secret would give a wrong key, and would bind an empty shared store to it, locking out the replicas."""
    if not has_secret(settings):
        raise UsageError(
            f"there is no secret in {settings.state_dir}; "
            "pass the proxy's --state-dir, FOREGONE_SECRET or FOREGONE_SECRET_FILE"
        )
