"""A real PostgreSQL server from Debian's `postgresql` package, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg


def _find_bin_directory():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")) or [shutil.which("pg_ctl")]
    assert installed[-1], "these tests need PostgreSQL: apt-get install postgresql"
    return Path(installed[-1]).parent


class Postgres:
    """`with Postgres() as server:` starts a server, and `server.create_database()` returns a new database's URL."""

    def __enter__(self):
        # The server refuses to run as root, and its own user cannot access pytest's directories.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._directory = Path(tempfile.mkdtemp(prefix="foregone-postgres-"))
        if self._user:
            shutil.chown(self._directory, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._numbers = itertools.count()
        self._run("initdb", "--username=foregone", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *error):
        if (self._directory / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self._directory}"
        self._run("pg_ctl", "start", "--wait", "--log=server.log", "-o", options)

    def stop(self, mode="immediate"):
        """Mode `immediate` simulates a crash, and `fast` an operator's restart."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def create_database(self):
        name = f"ledger{next(self._numbers)}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._build_url(name)

    def _build_url(self, database):
        return f"postgresql://foregone@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        command = [_find_bin_directory() / program, "--pgdata=data", *arguments]
        process = subprocess.run(command, cwd=self._directory, user=self._user, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
