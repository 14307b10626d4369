import json
import sys

import pytest
from mcp import Client, StdioServerParameters

from proxy.cli.reports import serve_mcp
from proxy.system.errors import UsageError
from tests.support.agent import result
from tests.support.serve import FOREGONE


def create_client(state_dir):
    return Client(StdioServerParameters(command=FOREGONE[0], args=[*FOREGONE[1:], "mcp", f"--state-dir={state_dir}"]))


async def test_an_agent_reads_the_status_of_the_running_proxy(deployment):
    serve = await deployment.serve(max_steps=5, trim=True)
    agent = deployment.create_agent(serve)
    await agent.act(result(0, "private output"))

    async with create_client(deployment.state_dir) as mcp:
        (tool,) = (await mcp.list_tools()).tools
        before = (await mcp.call_tool(tool.name)).structured_content
        await agent.ask()
        after = (await mcp.call_tool(tool.name)).structured_content

    assert (tool.name, tool.annotations.read_only_hint) == ("foregone_status", True)
    assert (before["counters"]["substitutions"], after["counters"]["substitutions"]) == (0, 1)
    assert [(route["harness"], route["model"]) for route in after["routes"]] == [("json", "test-model")]
    assert [(step["step"], step["tool"]) for step in after["awaiting"]["newest"]] == [(1, "bash")]
    assert after["policy"].items() >= {"provider": "127.0.0.1", "maxSteps": 5, "trim": True, "enabled": True}.items()
    assert not any(content in json.dumps(after) for content in ("private output", "git diff"))


async def test_an_unused_state_directory_is_an_error_and_is_not_created(tmp_path):
    async with create_client(tmp_path / "unused") as mcp:
        reply = await mcp.call_tool("foregone_status")

    assert reply.is_error and "--state-dir" in reply.content[0].text
    assert not (tmp_path / "unused").exists()


def test_without_the_extra_both_installers_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(UsageError, match=r"pip install .\.\[mcp\]. or pipx install --force"):
        serve_mcp(options=None)
