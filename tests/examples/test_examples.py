"""The example agents, run as their docstrings say, through the real proxy."""

import asyncio
import os
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.relay.service import open_service
from proxy.state.settings import Settings
from tests.support.provider import StrictProvider

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["openai_agent.py", "agents_sdk_agent.py"])
@pytest.mark.parametrize(("pattern", "runs_last_step"), [("goodbye", True), ("farewell", False)])
async def test_a_planned_task_takes_two_model_calls(example, pattern, runs_last_step, tmp_path):
    step_commands = ["sed -i s/hello/goodbye/ greeting", f"grep {pattern} greeting", "touch shipped"]
    plan = [{"tool": "bash", "args": {"command": command}} for command in step_commands]
    first_call = ToolCall("bash", {"command": "echo hello > greeting", "then": plan})
    async with (
        StrictProvider(
            [ScriptedTurn(calls=[first_call], thinking="All four are decided."), ScriptedTurn("Done.")]
        ) as provider,
        open_service(Settings(upstream=provider.url, port=0, admin_port=0)) as proxy,
    ):
        environment = {
            "PATH": os.defpath,
            "OPENAI_BASE_URL": f"{proxy.url}/v1",
            "OPENAI_API_KEY": "dummy",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        command = [sys.executable, EXAMPLES / example, "test-model", "Say goodbye."]
        agent = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, env=environment, stdout=PIPE)
        stdout, _ = await agent.communicate()

    assert (stdout, provider.refusals, len(provider.requests)) == (b"Done.\n", [], 2)
    assert "then" in provider.requests[0].tools["bash"]["properties"]
    assert (tmp_path / "greeting").read_text() == "goodbye\n"
    assert (tmp_path / "shipped").exists() == runs_last_step
