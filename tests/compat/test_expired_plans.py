"""Conversations that the released version began continue with the same provider view, long after their plans expire."""

import json

import pytest

from tests.compat.replay import read_compressed, replay_conversation, start_serve

RECORDINGS = json.loads(read_compressed("expired.json.gz"))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with start_serve(tmp_path_factory.mktemp("expired")) as deployment:
        yield deployment


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_provider_gets_the_released_request_bodies(deployment, name):
    replay_conversation(*deployment, RECORDINGS[name])


def test_the_store_verifies_with_old_and_new_records(deployment):
    serve, _ = deployment
    assert serve.stop() == 0
    result = serve.run("verify")
    serve.start()
    assert result.returncode == 0, result.stdout + result.stderr
