import pytest

from tests.support.improve_fixture import ImproveFixture


@pytest.fixture
async def experiment(proxy, tmp_path):
    return await ImproveFixture(proxy, tmp_path).start()
