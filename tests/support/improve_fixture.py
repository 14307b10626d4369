"""A task set, a minimal real agent, and a scripted model whose behavior depends on its system prompt."""

import asyncio
import json
import sys

from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.improve.cycle import run_cycle
from proxy.improve.report import explain_cycle, format_cycle
from proxy.improve.spec import ImproveSpec, read_spec
from proxy.improve.store.queries import get_cycle_details
from proxy.improve.tasks import read_tasks
from tests.support.serve import FOREGONE

HELPFUL = "Do not look around first."
# A multiple of 4 bytes, so that rounding bytes to tokens cannot make it appear cheaper in every pair.
NO_OP = "Be thorough."
HARMFUL = "Give up at once."

# Uses a raw socket, because importing an HTTP client would dominate each attempt's run time.
AGENT = r"""
import json, os, socket, sys
def call_model(messages):
    schema = {"type": "object", "properties": {"command": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "bash", "parameters": schema}}]
    body = json.dumps({"model": "m", "messages": messages, "tools": tools})
    port = int(os.environ["OPENAI_BASE_URL"].split(":")[2].split("/")[0])
    with socket.create_connection((b"127.0.0.1", port)) as proxy:
        head = f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\nContent-Length: {len(body)}"
        proxy.sendall(f"POST /v1/chat/completions HTTP/1.0\r\n{head}\r\n\r\n{body}".encode())
        return json.loads(proxy.makefile("rb").read().partition(b"\r\n\r\n")[2])["choices"][0]["message"]
messages = [{"role": "system", "content": "You are a coding agent."}, {"role": "user", "content": sys.argv[1]}]
while (turn := call_model(messages)).get("tool_calls"):
    call = turn["tool_calls"][0]
    shell = os.popen(json.loads(call["function"]["arguments"])["command"])
    print(output := shell.read())
    result = json.dumps({"return_code": (shell.close() or 0) >> 8, "stdout": output, "stderr": ""})
    messages += [turn, {"role": "tool", "tool_call_id": call["id"], "content": result}]
"""


def make_candidate(content, kind="invariant", component="guardrails", operation="add"):
    return {"candidateType": kind, "edit": {"component": component, "operation": operation, "content": content}}


def run_task_script(request):
    """Run two exploratory commands and then complete the task, unless the system prompt contains an edit."""
    commands = ["seq 200", "seq 300; echo printed-by-a-tool", "touch done"]
    commands = [] if HARMFUL in request.system else commands[2:] if HELPFUL in request.system else commands
    if request.turns >= len(commands):
        return ScriptedTurn("Done.")
    return ScriptedTurn(calls=[ToolCall("bash", {"command": commands[request.turns]})])


class ImproveFixture:
    """The default margin is wide to minimize attempts: 10 tasks, of which 6 are test tasks."""

    def __init__(self, proxy, directory):
        self.proxy, self.directory = proxy, directory
        self.spec_file = directory / "spec.toml"
        self.proposer_replies = [
            json.dumps({"candidates": [make_candidate(HELPFUL), make_candidate(NO_OP, "domain", "memory")]})
        ]
        """Replies to requests without tools, in order. The last one repeats."""
        self.prompts = []
        self.agent_script = run_task_script
        self.progress_lines = []
        (directory / "project").mkdir()
        (directory / "agent.py").write_text(AGENT)
        self.write_tasks(10)

    async def start(self, **settings):
        await self.proxy.start(self._route_request, **{"backoff": True} | settings)
        self.write_spec()
        return self

    def write_tasks(self, count, check=("test", "-f", "done")):
        rows = [{"id": n, "task": f"Do task <{n}>.", "project": "project", "accept": [check]} for n in range(count)]
        (self.directory / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write_spec(self, tables="", tokens=10**9, attempts=1000, **spec_keys):
        agent = [sys.executable, "-IS", str(self.directory / "agent.py"), "{task}"]
        spec_keys = {
            "upstream": self.proxy.upstream,
            "agent": agent,
            "harness": "json",
            "tasks": "tasks.jsonl",
            "margin": 0.4,
        } | spec_keys
        lines = [f"{name} = {json.dumps(value)}" for name, value in spec_keys.items() if value is not None]
        self.spec_file.write_text("\n".join([*lines, f"budget = {{tokens = {tokens}, attempts = {attempts}}}", tables]))

    async def run_cycle(self, supplied=None, **spec_keys):
        """Run a cycle, and return the payload of its last record with its `event`."""
        self.write_spec(**spec_keys)
        service, spec = self.proxy.service, read_spec(self.spec_file, ImproveSpec)
        text = supplied if isinstance(supplied, str | None) else json.dumps(supplied)
        return (await run_cycle(service.settings, service.ledger, spec, self.progress_lines.append, text)).ending

    async def format_report(self, ending):
        """Return the text report of the cycle whose last record is `ending`."""
        ledger = self.proxy.service.ledger
        cycle = await ledger.read(lambda session: get_cycle_details(session, ledger.keys, ending["cycleId"]))
        return "\n".join(format_cycle(explain_cycle(cycle)))

    async def start_command(self, *arguments):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        return await asyncio.create_subprocess_exec(
            *FOREGONE, *map(str, [*arguments, "--state-dir", self.proxy.state_dir]), **pipes
        )

    async def run_command(self, *arguments, code=0):
        process = await self.start_command(*arguments)
        out, error = map(bytes.decode, await process.communicate())
        assert process.returncode == code, out + error
        return out + error if code else out

    async def fetch_system_prompt(self, model="m", **headers):
        """Start a conversation through the proxy, and return the system prompt that the provider receives."""
        tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
        body = {"model": model, "messages": [{"role": "user", "content": "Go."}], "tools": tools}
        reply = await self.proxy.http.post(
            f"{self.proxy.url}/v1/chat/completions", json=body, headers={"x-foregone-harness": "json"} | headers
        )
        assert reply.status_code == 200
        return self.proxy.provider.requests[-1].system

    @property
    def attempt_count(self):
        return sum(bool(request.tools) and request.turns == 0 for request in self.proxy.provider.requests)

    def compute_task_digests(self):
        service, spec = self.proxy.service, read_spec(self.spec_file, ImproveSpec)
        tasks = read_tasks(spec.tasks, [spec], service.settings)
        return {task.task: task.compute_digest(service.ledger.keys) for task in tasks}

    def _route_request(self, request):
        if request.tools:
            return self.agent_script(request)
        self.prompts.append(request.messages[-1].text)
        answer = self.proposer_replies.pop(0) if len(self.proposer_replies) > 1 else self.proposer_replies[0]
        return ScriptedTurn(answer)
