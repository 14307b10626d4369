"""An upgrade in mid-plan: `serve` runs under libfaketime, at the time when the released version saved its state."""

import json
import subprocess
import time

import pytest

from tests.compat.replay import MANIFEST, read_compressed, replay_conversation, start_serve

RECORDINGS = json.loads(read_compressed("pending.json.gz"))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    # The `faketime` command forks, so signals for `serve` would not reach it.
    library = subprocess.check_output(["faketime", "-f", "+0", "printenv", "LD_PRELOAD"], text=True).strip()
    offset = MANIFEST["saved_at"] - int(time.time())
    env = {"LD_PRELOAD": library, "FAKETIME": f"{offset:+}", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    with start_serve(tmp_path_factory.mktemp("pending"), env) as deployment:
        yield deployment


@pytest.mark.parametrize("name", RECORDINGS)
def test_stored_steps_are_served_and_folded_as_released(deployment, name):
    replay_conversation(*deployment, RECORDINGS[name])
