"""A minimal coding agent with real tools and no support for plans."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from guards import fast_json

_TOOLS = {"bash": ["command"], "edit": ["path", "old", "new"], "write": ["path", "content"]}


@dataclass(frozen=True)
class Result:
    return_code: int = 0
    stdout: str = ""
    stderr: str = ""


@dataclass(frozen=True)
class Action:
    tool: str
    arguments: dict[str, str]
    result: Result


@dataclass(frozen=True)
class Turn:
    text: str
    actions: list[Action]
    is_substituted: bool


class Workspace:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def run_command(self, command: str) -> Result:
        environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
        process = subprocess.run(
            command, shell=True, cwd=self.directory, env=environment, capture_output=True, text=True
        )
        return Result(process.returncode, process.stdout, process.stderr)

    def edit_file(self, path: str, old: str, new: str) -> Result:
        text = (self.directory / path).read_text()
        return (
            self.write_file(path, text.replace(old, new, 1)) if old in text else Result(1, stderr="`old` was not found")
        )

    def write_file(self, path: str, content: str) -> Result:
        (self.directory / path).write_text(content)
        return Result()


async def run_agent(base_url: str, task: str, workspace: Workspace) -> AsyncIterator[Turn]:
    messages: list[Any] = [{"role": "system", "content": "You are a coding agent."}, {"role": "user", "content": task}]
    request = {"model": "scripted", "messages": messages, "tools": [_define_tool(*tool) for tool in _TOOLS.items()]}
    async with aiohttp.ClientSession(headers={"x-foregone-harness": "json"}, raise_for_status=True) as client:
        while messages[-1]["role"] != "assistant":
            async with client.post(f"{base_url}/chat/completions", json=request) as response:
                message = (await response.json())["choices"][0]["message"]
            messages.append(message)
            actions = []
            for call in message.get("tool_calls", []):
                actions.append(action := await _execute_call(call["function"], workspace))
                result = fast_json.dumps(action.result).decode()
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            yield Turn(message.get("content") or "", actions, is_substituted="x-foregone-step" in response.headers)


async def _execute_call(function: dict[str, str], workspace: Workspace) -> Action:
    tool, arguments = function["name"], fast_json.loads(function["arguments"])
    handlers: dict[str, Callable[..., Result]] = {
        "bash": workspace.run_command,
        "edit": workspace.edit_file,
        "write": workspace.write_file,
    }
    return Action(tool, arguments, await asyncio.to_thread(handlers[tool], **arguments))


def _define_tool(name: str, arguments: list[str]) -> dict[str, Any]:
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"type": "object", "properties": properties, "required": arguments}
    return {"type": "function", "function": {"name": name, "parameters": schema}}
