"""No step follows a call whose status may hide a failure, and the plan prompt recommends only what is trusted."""

import re

import pytest

from guards.receipts.shell import preserves_exit_status
from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.profiles import load_profiles
from tests.support.agent import TOOLS, result, schema
from tests.support.proxy_fixture import DONE, bash, step

PROFILES = load_profiles([])
PUSH = step("git push")


async def run_first_turn(proxy, dialect, *calls):
    """Returns an agent whose calls have all exited 0."""
    await proxy.start([ScriptedTurn(calls=list(calls)), DONE])
    agent = proxy.agent(dialect)
    await agent.act()
    return agent


@pytest.mark.parametrize(
    "command",
    [
        "set -eo pipefail; ./check | tail -5; echo checked",
        "timeout 60 bash <<E\n./check\necho done\nE",
        "flock lock -c './check | tail'",
        r"find . -exec ./check {} \;",
    ],
)
async def test_no_step_follows_a_masked_command(proxy, command):
    agent = await run_first_turn(proxy, "chat", bash(command, PUSH))
    assert (await agent.ask()).text == "Done."
    assert await proxy.deferrals() == ["guard-unknown"]


@pytest.mark.parametrize(("sibling", "is_served"), [("pytest | tail", False), ("pytest", True)])
async def test_a_sibling_command_with_an_unknown_status_stops_the_plan(proxy, dialect, sibling, is_served):
    agent = await run_first_turn(proxy, dialect, bash("make", PUSH), bash(sibling))
    assert (await agent.ask()).commands == (["git push"] if is_served else [])
    assert await proxy.deferrals() == ([] if is_served else ["sibling-trouble"])


@pytest.mark.parametrize(("last_step", "is_served"), [("pytest | tail", False), ("pytest", True)])
async def test_an_earlier_plan_that_ends_in_an_unknown_status_stops_the_next(proxy, dialect, last_step, is_served):
    agent = await run_first_turn(proxy, dialect, bash("make", step(last_step)), bash("make docs", PUSH))
    assert (await agent.act()).commands == [last_step]
    assert (await agent.ask()).commands == (["git push"] if is_served else [])
    assert await proxy.deferrals() == ([] if is_served else ["earlier-plan-stopped"])


async def test_a_sibling_read_without_a_status_stops_no_plan(proxy, dialect):
    await proxy.start([ScriptedTurn(calls=[bash("make", PUSH), ToolCall("read", {"path": "a.py"})]), DONE])
    agent = proxy.agent(dialect, harness="pi", tools={"bash": TOOLS["bash"], "read": schema("path")})
    await agent.act("built\n", "print(1)")
    assert (await agent.ask()).commands == ["git push"]


async def test_a_result_block_of_an_unknown_type_stops_the_plan(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("make", PUSH)]), DONE])
    agent = proxy.agent("messages")
    await agent.act([{"type": "text", "text": result()}, {"type": "execution_error"}])
    assert (await agent.ask()).text == "Done."
    assert await proxy.deferrals() == ["guard-unknown"]


@pytest.mark.parametrize("name", PROFILES)
async def test_the_prompt_recommends_exactly_the_shell_options_of_the_profile(proxy, name):
    profile = PROFILES[name]
    tool_names = (profile.planning_tools or tuple(TOOLS))[:3]
    tools = {tool_name: schema("command") for tool_name in tool_names}
    await proxy.start([DONE])
    await proxy.agent("chat", harness=name, tools=tools).ask()
    await proxy.agent("chat", harness=None, tools=tools).ask()

    planning, direct = proxy.provider.requests
    prefix = "".join(re.findall(r"`(set [^`]*)`", planning.system))
    recommended = {"errexit"} if "-e" in prefix else set()
    recommended |= {"pipefail"} if "pipefail" in prefix else set()
    assert recommended == profile.shell_options
    assert preserves_exit_status(f"{prefix} a; b", profile.shell_options) is ("errexit" in recommended)
    assert preserves_exit_status(f"{prefix} a | tail", profile.shell_options) is ("pipefail" in recommended)
    assert "They start only after every call of this turn has returned" in planning.system
    assert len(planning.raw) - len(direct.raw) < 1500
