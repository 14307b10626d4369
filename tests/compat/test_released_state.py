"""The CLI reads the released version's store and log, and prints what the released version printed."""

import json
import subprocess

import pytest

from tests.compat.replay import MANIFEST, extract_state, read_compressed
from tests.support.serve import FOREGONE

RELEASED_STATE_DIRECTORY = "/tmp/foregone-fixture/state"
PROSE_KEYS = ("words", "unproven")


@pytest.fixture(scope="module")
def run_cli(tmp_path_factory):
    state_directory = extract_state(tmp_path_factory.mktemp("released"))

    def run_cli(*arguments, stdin=""):
        command = [*FOREGONE, *arguments, "--json", "--state-dir", state_directory]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout.replace(str(state_directory), RELEASED_STATE_DIRECTORY))

    return run_cli


def assert_contains(actual, expected, path="$"):
    """Objects may gain keys, and explanations may be reworded."""
    if isinstance(expected, dict):
        for key in expected.keys() - PROSE_KEYS:
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{path}[{index}]")
    else:
        assert actual == expected, path


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("verify", ["verify"]),
        ("run", ["runs", "inspect", MANIFEST["run"]["id"]]),
        ("revisions", ["revisions", "list"]),
        ("conversation", ["show", MANIFEST["conversation"]["conversation"]["id"]]),
    ],
)
def test_a_command_prints_the_released_fields(run_cli, name, arguments):
    assert_contains(run_cli(*arguments), MANIFEST[name])


def test_status_shows_the_released_counters_and_the_applied_cycle(run_cli):
    status = run_cli("status")
    assert_contains(status, {key: MANIFEST["status"][key] for key in ("store", "counters", "routes")})
    assert MANIFEST["cycle"]["id"] in json.dumps(status)


def test_the_serve_log_verifies(run_cli):
    log = read_compressed("serve.jsonl.gz")
    report = run_cli("verify", "-", stdin=log)
    assert (report["ok"], report["records"]) == (True, len(log.splitlines()))
