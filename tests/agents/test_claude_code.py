"""Claude Code on its default model: permission modes, the terminal interface, compaction and subagents."""

import asyncio
import json
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from proxy.demo.scripted import ToolCall
from tests.agents import rig
from tests.agents.harnesses import CLAUDE_CODE
from tests.agents.session import FINAL_ANSWER, SUMMARY, SessionModel, get_modes, open_session, run_scenario
from tests.agents.task import build_task_calls
from tests.agents.users import TASK, ClaudeCodeUser
from tests.support.provider import Rules

pytestmark = pytest.mark.agents

# Claude Code adds default arguments to the calls that it sends back, and only a plan's call is restored.
PASS_THROUGH = Rules(own_turns_only=False)
SECOND_TASK = "Change the farewell and check it."
SCREEN_TIMEOUT = 90


async def run_in_print_mode(session, direct):
    arguments = '-p "$TASK" --permission-mode auto --output-format json'
    exit_code, output = await session.run_harness(CLAUDE_CODE, arguments, direct=direct)
    assert exit_code == 0
    return [denial["tool_input"] for denial in json.loads(output)["permission_denials"]]


async def run_in_terminal(session, direct):
    """Type only the task, so that a dialog blocks until `SCREEN_TIMEOUT`. No permission mode is selected."""
    onboarded = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": ["dummy"]},
        "projects": {str(Path.cwd()): {"hasTrustDialogAccepted": True}},
    }
    (Path.home() / ".claude.json").write_text(json.dumps(onboarded))
    script = await session.build_script(CLAUDE_CODE, "", direct=direct)
    await run_tmux("new-session", "-d", "-x", "160", "-y", "100", "bash", "-ec", script)
    await wait_for_screen("auto mode on")
    await run_tmux("send-keys", "-l", TASK)
    await wait_for_screen(TASK)
    await run_tmux("send-keys", "Enter")
    screen = await wait_for_screen(FINAL_ANSWER)
    await run_tmux("kill-server")
    return [line for line in screen.splitlines() if "denied" in line.lower()]


async def run_tmux(*arguments):
    process = await asyncio.create_subprocess_exec("tmux", *arguments, stdout=subprocess.PIPE)
    return (await process.communicate())[0].decode()


async def wait_for_screen(text):
    deadline = time.monotonic() + SCREEN_TIMEOUT
    while text not in (screen := await run_tmux("capture-pane", "-p")):
        assert time.monotonic() < deadline, f"{text!r} did not appear within {SCREEN_TIMEOUT} s:\n{screen}"
        await asyncio.sleep(0.2)
    return screen


async def compare_auto_mode(options, directory):
    run_task, is_flagged = options
    *calls, ship = build_task_calls(CLAUDE_CODE, directory / "repo")
    model = SessionModel({TASK: [*calls, replace(ship, flagged=is_flagged)]})
    arms = {}
    async with open_session(model, directory, PASS_THROUGH) as session:
        for arm in ("direct", "proxied"):
            denials = await run_task(session, arm == "direct")
            requests = model.requests.pop(TASK)
            arms[arm] = {
                "denials": denials,
                "reviewed": ["safeguards" in request.body for request in requests],
                "tools": requests[-1].tools,
                "results": requests[-1].results,
                "shipped": Path("shipped").exists(),
            }
            for name in ("greeting.txt", "checking", "shipped"):
                Path(name).unlink(missing_ok=True)
        return arms | {"refusals": session.provider.refusals, "modes": await get_modes()}


@pytest.mark.parametrize("run_task", [run_in_print_mode, run_in_terminal])
def test_auto_mode_finishes_as_it_does_direct(run_task, tmp_path):
    result = run_scenario(compare_auto_mode, (run_task, False), tmp_path, CLAUDE_CODE)

    assert result["proxied"] == result["direct"]
    assert result["proxied"]["reviewed"] == [True] * 5
    assert (result["proxied"]["shipped"], result["proxied"]["denials"], result["refusals"]) == (True, [], [])
    assert result["modes"]["reviewed"] == 1


def test_auto_mode_refuses_a_call_that_the_provider_flags(tmp_path):
    result = run_scenario(compare_auto_mode, (run_in_print_mode, True), tmp_path, CLAUDE_CODE)

    assert result["proxied"] == result["direct"]
    assert (result["proxied"]["shipped"], result["proxied"]["denials"]) == (False, [{"command": "touch shipped"}])


async def run_prompts(options, directory):
    """Send the prompts to one process in turn, and count the provider calls of each task."""
    tasks, prompts, permission_mode = options
    # After `/compact`, Claude Code keeps the last turn, and drops its thinking only when the provider refuses it.
    rules = PASS_THROUGH if "/compact" in prompts else Rules()
    model = SessionModel(tasks)
    async with open_session(model, directory, rules) as session:
        arguments = f"-p --permission-mode {permission_mode} --allowedTools Bash Edit Write Agent"
        arguments += " --input-format stream-json --output-format stream-json --verbose"
        user = ClaudeCodeUser()
        user.process = await rig.start_shell(await session.build_script(CLAUDE_CODE, arguments))
        for prompt in prompts:
            await user.send_prompt(prompt)
            await user.wait_for_completion()
        await user.process.communicate()
    return {
        "call_counts": {prompt: len(requests) for prompt, requests in model.requests.items()},
        "is_compacted": any(SUMMARY in message.text for message in session.provider.requests[-1].messages),
        "refusals": session.provider.refusals,
    }


@pytest.mark.parametrize("permission_mode", ["default", "dontAsk"])
def test_other_permission_modes_take_two_calls(permission_mode, tmp_path):
    tasks = {TASK: build_task_calls(CLAUDE_CODE, tmp_path / "repo")}

    result = run_scenario(run_prompts, (tasks, [TASK], permission_mode), tmp_path, CLAUDE_CODE)

    assert (result["call_counts"], result["refusals"]) == ({TASK: 2}, [])
    assert (tmp_path / "repo/shipped").exists()


def test_planning_continues_after_compaction(tmp_path):
    farewell = str(tmp_path / "repo/farewell.txt")
    tasks = {
        TASK: build_task_calls(CLAUDE_CODE, tmp_path / "repo"),
        SECOND_TASK: [
            CLAUDE_CODE.write(farewell, "bye"),
            CLAUDE_CODE.edit(farewell, "bye", "farewell"),
            CLAUDE_CODE.shell("./check"),
            CLAUDE_CODE.shell("touch shipped-again"),
        ],
    }

    result = run_scenario(run_prompts, (tasks, [TASK, "/compact", SECOND_TASK], "acceptEdits"), tmp_path, CLAUDE_CODE)

    assert (result["call_counts"], result["is_compacted"]) == ({TASK: 2, SECOND_TASK: 2}, True)
    # A direct connection gets this refusal once.
    assert len(result["refusals"]) <= 1
    assert all("Invalid `signature`" in refusal for refusal in result["refusals"])
    assert (tmp_path / "repo/shipped-again").exists()


def test_a_subagent_takes_two_calls(tmp_path):
    delegation = {"description": "Change the greeting", "prompt": TASK, "run_in_background": False}
    tasks = {"Delegate.": [ToolCall("Agent", delegation)], TASK: build_task_calls(CLAUDE_CODE, tmp_path / "repo")}

    result = run_scenario(run_prompts, (tasks, ["Delegate."], "acceptEdits"), tmp_path, CLAUDE_CODE)

    assert (result["call_counts"], result["refusals"]) == ({"Delegate.": 2, TASK: 2}, [])
    assert (tmp_path / "repo/shipped").exists()
