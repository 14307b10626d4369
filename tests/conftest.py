import os

import pytest
import uvloop
from hypothesis import settings

from tests.support.agent import DIALECTS
from tests.support.postgres import Postgres
from tests.support.proxy_fixture import ProxyFixture

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories():
    """The loop that Foregone runs on. Its sockets and TLS differ from asyncio's own."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("FOREGONE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture
async def proxy(tmp_path):
    async with ProxyFixture(tmp_path) as proxy:
        yield proxy


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request):
    """The `store` setting, for each kind of store."""
    return request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None
