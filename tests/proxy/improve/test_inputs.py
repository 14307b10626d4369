import gzip
import json
import re
import sys
from pathlib import Path

import pytest

from proxy.attempts.attempt import create_temporary_copy, run_acceptance_commands
from proxy.attempts.models import AgentSpec
from proxy.improve.spec import ImproveSpec, ProbeSpec, read_spec
from proxy.improve.tasks import convert_humaneval, read_tasks
from proxy.state.settings import Settings
from proxy.system.errors import UsageError
from tests.support.ledgers import run_foregone

AGENT = AgentSpec(agent=["true"])
TASK = {"id": "a", "task": "Do it.", "project": "project", "accept": [["true"]]}
SPEC = 'agent = ["true"]\ntasks = "t.jsonl"\n'


@pytest.fixture
def read_task_text(tmp_path):
    def read_task_text(text, encoding="utf-8"):
        (tmp_path / "t.jsonl").write_bytes(text.encode(encoding))
        return read_tasks(tmp_path / "t.jsonl", [AGENT], Settings(state_dir=tmp_path / "state"))

    (tmp_path / "project/tests").mkdir(parents=True)
    (tmp_path / "other").mkdir()
    return read_task_text


def test_a_task_file_may_have_a_bom_crlf_and_blank_lines(read_task_text, tmp_path):
    lines = [json.dumps(TASK), json.dumps(TASK | {"id": 7, "task": "a\u2028b"}, ensure_ascii=False)]
    clean = read_task_text("\n".join(lines))
    assert [(task.id, task.project) for task in clean] == [("a", tmp_path / "project"), ("7", tmp_path / "project")]
    assert read_task_text("\r\n \r\n".join(["", *lines, ""]), "utf-8-sig") == clean
    with pytest.raises(UsageError, match="not UTF-8"):
        read_task_text("\n".join(lines), "utf-16")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"id": "first"}, "line 2: the id 'first' is used twice"),
        ({"accept": []}, "line 2: accept"),
        ({"accept": ["pytest -q"]}, "line 2: accept.0"),
        ({"accept": [["no-such-program"]]}, "task 'a': cannot start"),
        ({"task": " "}, "line 2: task"),
        ({"task": "é" * 60_000}, "100,000 bytes"),
        ({"project": "absent"}, "not a directory"),
        ({"project": "a\0b"}, "line 2: project"),
        ({"hidden": "project/tests"}, "out of the agent's view"),
        ({"project": "other", "hidden": "project/tests"}, "task 'a': hidden: .* is inside the project"),
        ({"hiden": "x"}, "hiden: unknown key"),
    ],
)
def test_an_invalid_task_is_reported_with_its_location(read_task_text, changed, message):
    with pytest.raises(UsageError, match=message):
        read_task_text(json.dumps(TASK | {"id": "first"}) + "\n" + json.dumps(TASK | changed))


@pytest.mark.parametrize("text", [json.dumps([TASK]), json.dumps([TASK], indent=2), json.dumps(TASK, indent=2)])
def test_a_json_array_or_indented_object_is_rejected_with_the_expected_format(read_task_text, text):
    with pytest.raises(UsageError, match="line 1: each line must be one whole JSON object"):
        read_task_text(text)


@pytest.mark.parametrize(
    ("rest", "message"),
    [("", "budget"), ("budget = {}", "set tokens"), ("margin = 10\nbudget = {tokens = 1}", "margin"), ("=", "TOML")],
)
def test_an_invalid_spec_is_reported_with_its_cause(tmp_path, rest, message):
    (tmp_path / "spec.toml").write_text(SPEC + rest)
    with pytest.raises(UsageError, match=message):
        read_spec(tmp_path / "spec.toml", ImproveSpec)


@pytest.mark.parametrize(("name", "kind"), [("improve", ImproveSpec), ("probe", ProbeSpec)])
def test_the_example_specs_are_valid_and_name_every_key(name, kind):
    path = Path(__file__).parents[3] / f"config/{name}.toml"
    assert read_spec(path, kind).margin == 0.1
    assert [
        key for key in kind.model_fields if not re.search(rf"^(# )?(\[{key}\]|{key} =)", path.read_text(), re.M)
    ] == []


def test_without_scipy_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(UsageError, match=r"pip install .\.\[stats\]. or pipx install --force"):
        read_spec(tmp_path / "spec.toml", ImproveSpec)


@pytest.mark.parametrize(
    ("solution", "passes"),
    [("    return x + one()\n", True), ("", False), ("    return x\n", False), ("    raise SystemExit(0)\n", False)],
)
async def test_a_humaneval_task_keeps_its_tests_and_solution_from_the_agent(tmp_path, solution, passes):
    problem = {
        "task_id": "../Own/0",
        "prompt": 'def one():\n    return 1\n\ndef after(x):\n    """The next number."""\n',
        "entry_point": "after",
        "canonical_solution": "    return x + 1  # the answer\n",
        "test": "def check(candidate):\n    assert candidate(41) == 41 + one()\n",
    }
    (source := tmp_path / "OWN.JSONL.GZ").write_bytes(gzip.compress(json.dumps(problem).encode()))
    task_file, _ = convert_humaneval(source, tmp_path / "tasks")
    [task] = read_tasks(task_file, [AGENT], Settings(state_dir=tmp_path / "state"))
    assert not any("the answer" in path.read_text() for path in task_file.parent.rglob("*") if path.is_file())
    async with create_temporary_copy(task.project, tmp_path / "copy") as copy:
        assert [path.read_text() for path in copy.iterdir()] == [problem["prompt"]]
        (copy / "solution.py").write_text(problem["prompt"] + solution)
        (copy / "check.py").write_text("")
        assert [result.ok for result in await run_acceptance_commands(copy, task.accept, AGENT, task.hidden)] == [
            passes
        ]
    with pytest.raises(UsageError, match="not empty"):
        convert_humaneval(source, tmp_path / "tasks")


@pytest.mark.parametrize(
    "command", ["holdout", "experience", "revisions list", "revisions compare default", "revisions rollback rev-1"]
)
def test_a_missing_state_directory_is_rejected_and_not_created(tmp_path, command):
    assert "there is no ledger" in run_foregone(Settings(state_dir=tmp_path / "typo"), *command.split(), code=2)
    assert not (tmp_path / "typo").exists()
