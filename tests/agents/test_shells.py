"""Each profile's `shell_options`, proved with its real harness. ALL_AGENTS=1 runs all nine harnesses."""

import os

import pytest

from proxy.profiles import load_profiles
from tests.agents import rig
from tests.agents.harnesses import DEFAULT_HARNESSES, HARNESSES
from tests.agents.task import make_repo

pytestmark = pytest.mark.agents

PROFILES = load_profiles([])
# Each script exits 0 after a failure of its {} unless the shell obeys every one of the options.
SCRIPTS = {
    frozenset(["errexit"]): "set -e; {}; echo checked",
    frozenset(["pipefail"]): "set -o pipefail && {} | tail -5",
    frozenset(["errexit", "pipefail"]): "set -eo pipefail; {} | tail -5; echo checked",
}


def run_plan(name, commands, directory):
    """Runs `commands` as one plan, with a `./check` that fails, and returns the repository's file names."""
    make_repo(directory / "repo", "fails")
    rig.run(rig.Job(name, [HARNESSES[name].shell(command) for command in commands]), directory)
    return {path.name for path in (directory / "repo").iterdir()}


@pytest.mark.parametrize("name", HARNESSES if os.environ.get("ALL_AGENTS") else DEFAULT_HARNESSES)
def test_the_shell_obeys_the_options_of_its_profile(name, tmp_path):
    script = SCRIPTS[PROFILES[HARNESSES[name].profile].shell_options]

    files = run_plan(name, [script.format("echo passed"), script.format("./check"), "touch deployed"], tmp_path)

    assert "checking" in files
    assert "deployed" not in files


def test_no_step_follows_errexit_under_claude_code_whose_shell_ignores_it(tmp_path):
    files = run_plan("claude-code", ["set -eo pipefail; ./check | tail -5; touch ignored", "touch deployed"], tmp_path)

    assert {"checking", "ignored"} <= files
    assert "deployed" not in files
