import pytest

from proxy.demo.scripted import ScriptedModel, ScriptedTurn
from proxy.demo.scripted.conversation import Usage
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger
from tests.support.runs import RunFixture, TaskFixture


@pytest.fixture
async def model():
    """Every call costs 100 tokens."""
    async with ScriptedModel(lambda request: ScriptedTurn("ok", usage=Usage(90, 0, 10))) as model:
        yield model


@pytest.fixture
def task(tmp_path, model):
    return TaskFixture(tmp_path, model.url)


@pytest.fixture
def settings(request, tmp_path, model):
    """On SQLite, unless the test also takes `store`."""
    store = request.getfixturevalue("store") if "store" in request.fixturenames else None
    return Settings(upstream=model.url, state_dir=tmp_path / "state", store=store, store_timeout=10)


@pytest.fixture
async def runner(settings, task):
    async with open_ledger(settings, echo=False) as ledger:
        yield RunFixture(settings, ledger, task)
