import pytest

from proxy.state.settings import Settings


@pytest.fixture
def local(tmp_path):
    """Settings for SQLite, with a `store_timeout` that tolerates a loaded machine."""
    return Settings(state_dir=tmp_path / "state", store_timeout=10)


@pytest.fixture
def settings(local, store):
    return Settings(state_dir=local.state_dir, store=store, store_timeout=10)
