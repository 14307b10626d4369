import pytest

from tests.support.deployment import Deployment


@pytest.fixture
async def deployment(tmp_path):
    async with Deployment(tmp_path) as deployment:
        yield deployment
