"""Scenarios with several prompts or harness processes. Only `run_scenario` runs outside the network namespace."""

import asyncio
import json
import os
import shlex
import subprocess
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

from proxy.demo.scripted import ScriptedTurn
from tests.agents import rig
from tests.agents.task import build_turns, make_repo
from tests.support.provider import LoggingProvider, Rules

FINAL_ANSWER = "The task is complete."
SUMMARY = "Summary of the earlier conversation."
COMPACTION_MARKERS = (
    "CRITICAL: Respond with TEXT ONLY",
    "You are performing a CONTEXT CHECKPOINT",
    "Here is the conversation so far:",
)


def is_compaction(request):
    last = request.messages[-1]
    return last.role == "compaction_trigger" or any(marker in last.text for marker in COMPACTION_MARKERS)


class SessionModel:
    """Makes the calls in `tasks` of the newest prompt in the request, as one plan if the request offers plans."""

    def __init__(self, tasks, submit=None):
        self.tasks, self._submit = tasks, submit
        self.requests = defaultdict(list)
        """The requests for each prompt, without side requests."""

    def __call__(self, request):
        if is_compaction(request):
            return ScriptedTurn(f"<summary>{SUMMARY}</summary>")
        prompts = [
            (index, prompt)
            for index, message in enumerate(request.messages)
            for prompt in self.tasks
            if message.role == "user" and prompt in message.text
        ]
        if not prompts or self.tasks[prompts[-1][1]][0].tool not in request.tools:
            return ScriptedTurn("Reply to a side request")
        index, prompt = prompts[-1]
        self.requests[prompt].append(request)
        turns = build_turns(self.tasks[prompt], request)
        turn_count = sum(message.role == "assistant" for message in request.messages[index:])
        if turn_count < len(turns):
            return turns[turn_count]
        return ScriptedTurn(FINAL_ANSWER, [self._submit] if self._submit else [], "Nothing remains.")


class Session:
    def __init__(self, provider):
        self.provider = provider

    async def build_script(self, harness, arguments, *, direct=False):
        """Return the output of `foregone setup` as a script. With `direct`, the harness connects to the provider."""
        setup = await run_foregone("setup", harness.profile, *(["--url", self.provider.url] if direct else []))
        start = setup["start"].replace(rig.EXEC_PREFIX, "OPENAI_BASE_URL=$UPSTREAM") if direct else setup["start"]
        variables = harness.environment | {"MODEL": harness.model}
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        return f"export {exports}\n{setup['steps']}\n{start} {arguments}"

    async def run_harness(self, harness, arguments, *, direct=False, replacements=(), **variables):
        """Return the exit code and the standard output. `replacements` are (old, new) edits to the script."""
        script = await self.build_script(harness, arguments, direct=direct)
        for old, new in replacements:
            script = script.replace(old, new)
        process = await rig.start_shell(script, env=os.environ | variables)
        output = (await process.communicate())[0].decode()
        print(output)
        return process.returncode, output


@asynccontextmanager
async def open_session(model, directory, rules=None):
    """Start the provider and `foregone serve`, and change to the repository."""
    os.chdir(directory / "repo")
    with (directory / "provider.jsonl").open("w") as log:
        async with LoggingProvider(model, log, rules=rules or Rules()) as provider:
            os.environ["UPSTREAM"] = provider.url
            async with rig.serve_proxy(provider.url):
                yield Session(provider)


async def run_foregone(*arguments):
    process = await asyncio.create_subprocess_exec("foregone", *arguments, "--json", stdout=subprocess.PIPE)
    return json.loads((await process.communicate())[0])


async def get_modes():
    """Return the number of conversations in each mode, as `foregone status` reports it."""
    status = await run_foregone("status")
    return Counter(conversation["mode"] for conversation in status["recent"])


def run_scenario(scenario, argument, directory, *harnesses):
    """Return the result of `await scenario(argument, directory)`, which runs in a network namespace."""
    directory.mkdir(exist_ok=True)
    make_repo(directory / "repo", "passes")
    subprocess.run(["git", "init", "-q"], cwd=directory / "repo", check=True)
    return rig.run_isolated(scenario, argument, harnesses[0], directory, other_harnesses=harnesses[1:])
