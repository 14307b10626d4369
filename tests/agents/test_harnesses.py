"""Real, unmodified harnesses behind Foregone. ALL_AGENTS=1 runs all nine instead of the default five."""

import json
import os
import subprocess
import sys

import pytest

from tests.agents import rig
from tests.agents.harnesses import DEFAULT_HARNESSES, HARNESSES
from tests.agents.task import build_task_calls, make_repo
from tests.agents.users import STOP

pytestmark = pytest.mark.agents


class HarnessRunner:
    def __init__(self, name, directory):
        self._name, self._directory = name, directory
        self.harness = HARNESSES[name]
        self.repo = directory / "repo"

    def run(self, check="passes", user="allows", direct=False, channel="auto", **task):
        make_repo(self.repo, check)
        calls = build_task_calls(self.harness, self.repo, **task)
        outcome = rig.run(rig.Job(self._name, calls, user, direct, channel), self._directory)
        assert outcome.refusals == []
        assert (self.repo / "greeting.txt").read_text().strip() == "goodbye"
        return outcome.inputs

    def has_file(self, name):
        return (self.repo / name).exists()

    def load_records(self):
        self._run_foregone("verify")
        return [json.loads(line) for line in self._run_foregone("export").splitlines()]

    def assert_stopped_after_the_check(self, *reasons):
        assert not self.has_file("shipped")
        steps = [record for record in self.load_records() if record["event"] in ("step/substituted", "step/deferred")]
        [edit, check, last] = [step["payload"].get("reason", "served") for step in steps]
        assert (edit, check) == ("served", "served")
        assert last in reasons

    def _run_foregone(self, command):
        arguments = [sys.executable, "-m", "proxy", command, "--state-dir", self._directory / "state"]
        return subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout


@pytest.fixture(params=HARNESSES if os.environ.get("ALL_AGENTS") else DEFAULT_HARNESSES)
def runner(request, tmp_path):
    return HarnessRunner(request.param, tmp_path)


def test_a_direct_connection_takes_five_model_calls(runner):
    inputs = runner.run(direct=True)

    assert len(inputs) == 5
    assert runner.has_file("shipped")


def test_through_foregone_it_takes_two_calls(runner):
    inputs = runner.run()

    assert len(inputs) == 2
    assert runner.has_file("shipped")
    assert "HARNESSMM_RECEIPT" not in inputs[1]
    records = runner.load_records()
    certified = [record["payload"] for record in records if record["event"] == "step/certified"]
    assert [(step["step"], step["harness"]) for step in certified] == [(n, runner.harness.profile) for n in (1, 2, 3)]


def test_the_text_channel_takes_two_calls(runner):
    inputs = runner.run(channel="text")

    assert len(inputs) == 2
    assert runner.has_file("shipped")


def test_a_plan_of_ten_steps_completes(runner):
    inputs = runner.run(edits=["one", "two", "three", "four", "five", "six", "seven", "goodbye"])

    assert len(inputs) == 2
    assert runner.has_file("shipped")
    assert sum(record["event"] == "step/certified" for record in runner.load_records()) == 10


def test_a_failed_check_stops_the_plan(runner):
    inputs = runner.run(check="fails")

    runner.assert_stopped_after_the_check("guard-failed", "guard-unknown")
    assert "All tests passed" in inputs[1]


def test_a_denied_permission_stops_the_plan(runner):
    runner.run(user="denies", **runner.harness.approval_arguments)

    runner.assert_stopped_after_the_check("guard-failed", "guard-unknown", "interrupted")
    assert not runner.has_file("checking")


def test_a_timeout_stops_the_plan(runner):
    runner.run(check="hangs", **runner.harness.timeout_arguments)

    runner.assert_stopped_after_the_check("guard-failed", "guard-unknown", "interrupted")
    assert runner.has_file("checking")


def test_a_user_message_stops_the_plan(runner):
    inputs = runner.run(check="waits for the user", user="stops")

    runner.assert_stopped_after_the_check("interrupted")
    assert STOP in inputs[1]


@pytest.mark.parametrize("name", ["claude-code", "claude-code-sonnet-4-5"])
def test_claude_codes_rewriting_of_its_own_calls_ends_no_plan(name, tmp_path):
    harness, repo = HARNESSES[name], tmp_path / "repo"
    make_repo(repo, "passes")
    calls = [
        harness.shell(f"cd {repo} && true"),
        harness.write(f"{repo}/greeting.txt", "hello  \n"),
        harness.edit(f"{repo}/greeting.txt", "hello", "goodbye \n"),
        harness.shell(f"cd {repo} && touch shipped"),
    ]

    outcome = rig.run(rig.Job(name, calls), tmp_path)

    assert (len(outcome.inputs), outcome.refusals) == (2, [])
    assert (repo / "shipped").exists()
