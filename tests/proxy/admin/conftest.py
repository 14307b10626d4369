import pytest

from tests.support import sample_conversation


@pytest.fixture
async def conversation(proxy):
    """The id of the sample conversation."""
    await proxy.start(sample_conversation.SCRIPT)
    return await sample_conversation.run_conversation(proxy)
