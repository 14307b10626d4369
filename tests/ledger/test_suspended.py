"""A replica or a PostgreSQL server that is suspended without closing its connections."""

import os
import signal
import time
from contextlib import closing, suppress

import pytest

from ledger.storage import postgres as module
from ledger.storage.store import StoreUnavailable

pytestmark = pytest.mark.postgres


@pytest.fixture
def shared_store(postgres, monkeypatch):
    monkeypatch.setattr(module, "_FROZEN_REPLICA_MS", 1000)
    return module.PostgresStore(postgres.create_database(), "fingerprint", timeout=0.2)


def block_until(predicate):
    deadline = time.monotonic() + 30
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def can_write(store):
    with suppress(StoreUnavailable), closing(store.connect()) as connection, connection.open_transaction(write=True):
        return True
    return False


def test_an_elected_replica_that_stops_polling_is_replaced(shared_store):
    suspended, other = shared_store.create_election(), shared_store.create_election()
    assert suspended.try_acquire()
    block_until(other.try_acquire)
    assert not suspended.try_acquire()
    suspended.release(), other.release()


def test_a_writer_that_is_suspended_within_a_statement_loses_the_lock(shared_store):
    with (
        pytest.raises(StoreUnavailable),
        closing(shared_store.connect()) as suspended,
        suspended.open_transaction(write=True),
    ):
        # The server now waits for the rest of a statement, which its idle timeouts do not cover.
        suspended._server.pgconn.exec_(b"COPY meta FROM STDIN")
        block_until(lambda: can_write(shared_store))


def test_a_writer_with_a_slow_query_keeps_the_lock(shared_store):
    with closing(shared_store.connect()) as slow, slow.open_transaction(write=True):
        slow._server.pgconn.send_query(b"SELECT pg_sleep(2)")
        time.sleep(1.1)
        can_write(shared_store)
        while slow._server.pgconn.get_result():
            pass
        assert slow.execute("SELECT 1") == [(1,)]


def test_a_suspended_server_process_times_out_and_the_client_reconnects(shared_store, monkeypatch):
    with closing(shared_store.connect()) as connection:
        with connection.open_transaction() as session:
            [(backend,)] = session.execute("SELECT pg_backend_pid()")
        monkeypatch.setattr(module, "_FROZEN_SERVER_SECONDS", 2)
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(StoreUnavailable), connection.open_transaction():
                pass
            with connection.open_transaction(write=True) as session:
                assert session.execute("SELECT pg_backend_pid()") != [(backend,)]
        finally:
            os.kill(backend, signal.SIGCONT)
