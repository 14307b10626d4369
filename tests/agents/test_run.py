"""A real harness fixes a failing test under `foregone run`."""

import os

import pytest

from proxy.demo.scripted import ScriptedTurn, ToolCall
from tests.agents import rig
from tests.agents.harnesses import HARNESSES
from tests.agents.session import run_foregone
from tests.support.provider import StrictProvider
from tests.support.runs import TaskFixture, run_git, write_files

CHECK = "import calc\nassert calc.add(2, 3) == 5, 'add is wrong'\n"


@pytest.mark.agents
@pytest.mark.parametrize("name", ["claude-code", "pi", "opencode"])
def test_rejected_once_then_repaired_verified_and_integrated(name, tmp_path):
    project = write_files(tmp_path / "project", {"calc.py": "def add(a, b):\n    return a - b\n", "check.py": CHECK})
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run_git(project, *arguments)

    result = rig.run_isolated(run_task, name, HARNESSES[name], tmp_path)

    assert (result["state"], result["refusals"], result["keys"]) == ("integrated", [], ["the-real-key"])
    assert [attempt["refused_for"] for attempt in result["attempts"]] == [["command-failed"], []]
    assert all(attempt["conversations"] and attempt["metered"]["tokens"] for attempt in result["attempts"])
    assert result["substitutions"] == 2
    assert (project / "calc.py").read_text().endswith("a + b\n")
    assert run_git(project, "status", "--short", "--untracked-files=no") == " M calc.py\n"


def make_model(harness):
    def select_turn(request):
        has_failure_output = any(
            "add is wrong" in message.text for message in request.messages if message.role == "user"
        )
        edit = harness.shell(f"sed -i 's/a . b/a {'+' if has_failure_output else '*'} b/' calc.py")
        if request.turns or edit.tool not in request.tools:
            return ScriptedTurn("Done.")
        diff_call = harness.shell("git diff --stat")
        return ScriptedTurn(
            "On it.",
            [ToolCall(edit.tool, edit.arguments | {"then": [{"tool": diff_call.tool, "args": diff_call.arguments}]})],
        )

    return select_turn


async def run_task(name, directory):
    harness = HARNESSES[name]
    setup = await run_foregone("setup", harness.profile)
    script = "TASK=$0; rm -f ~/.pi/agent/models.json\n" + harness.allows.build_script(setup["steps"], setup["start"])
    script = script.replace(f"http://127.0.0.1:{rig.DEFAULT_PORT}", "{url}").replace(rig.EXEC_PREFIX, "")
    async with StrictProvider(make_model(harness)) as provider:
        spec = TaskFixture(directory, provider.url).write_spec(
            agent=["bash", "-ec", script, "{task}"],
            env=harness.environment | {"MODEL": harness.model, "API_KEY": "{key}", "UPSTREAM": "{url}/v1"},
            scope=["calc.py"],
            accept=[["python", "-B", "check.py"]],
            repair_rounds=1,
            integrate=True,
        )
        os.environ["FOREGONE_UPSTREAM_KEY"] = "the-real-key"
        run = await run_foregone("runs", "inspect", (await run_foregone("run", str(spec)))["id"])
    sent = [request.headers.get("x-api-key") or request.headers["Authorization"] for request in provider.requests]
    keys = list({header.removeprefix("Bearer ") for header in sent})
    substitutions = (await run_foregone("status"))["counters"]["substitutions"]
    return run | {"refusals": provider.refusals, "keys": keys, "substitutions": substitutions}
