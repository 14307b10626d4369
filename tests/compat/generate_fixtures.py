"""Generates `fixtures/` with the released commit 81f8fda. It imports that commit's modules, not today's.

    git worktree add /tmp/released 81f8fda && cd /tmp/released && uv sync
    PYTHONPATH=. .venv/bin/python PATH/TO/tests/compat/generate_fixtures.py

It needs `faketime` and /usr/bin/python3. Ids and signatures are random, so each run writes different files. Run it only
to add a conversation, never to make a failing test pass.

- `state.tar.gz`: the state directory, with its SQLite store and its secret, which protects nothing else.
- `serve.jsonl.gz`: the standard output of the `serve` processes.
- `manifest.json`: when the state was saved, and what the CLI printed for it.
- `expired.json.gz`, `pending.json.gz`: for each conversation, the next requests of the harness and the provider calls
  that they caused, after and before its plan expires. Each recording starts from a copy of the saved state.
"""

import asyncio
import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web
from proxy.scripted import Say, ToolCall
from tests.support.workshop import HELPFUL, Workshop, candidate, work
from tests.support.world import DONE, bash, provider_of, step, tag

from tests.support.agent import AGENTS, DIALECTS, TOOLS, http_client, result, schema
from tests.support.provider import STRICT, Rules, StrictProvider
from tests.support.runs import Task
from tests.support.serve import FOREGONE, Serve

OUTPUT_DIRECTORY = Path(__file__).parent / "fixtures"
WORK_DIRECTORY = Path("/tmp/foregone-fixture")
STATE_DIRECTORY = WORK_DIRECTORY / "state"
CLOCK_OFFSET = int(datetime(2025, 6, 1, tzinfo=UTC).timestamp() - time.time())
PERMISSIVE = Rules(own_turns_only=False, only_grows=False)
CACHE_MARKER = {"type": "ephemeral"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TOKEN_REMINDER = "<system-reminder>\n<total_tokens>9000 tokens left</total_tokens>\n</system-reminder>"
RECORDED_HEADERS = ("authorization", "x-api-key", "anthropic-version", "content-type", "user-agent")


class Recorder:
    """Runs conversations one at a time, and records both sides of the proxy."""

    def __init__(self, http):
        self.http, self.url = http, None
        self.provider = StrictProvider(lambda request: self.replies.pop(0) if self.replies else work(request))
        self.replies, self.provider_calls, self.requests = [], [], []
        self.conversations = {}

    async def forward_request(self, request):
        body = await request.read()
        response = await self.http.post(self.provider.url.removesuffix("/v1") + request.path_qs, content=body)
        content_type = response.headers["content-type"]
        recorded = {"status": response.status_code, "content_type": content_type, "body": response.text}
        self.provider_calls.append({"path": request.path_qs, "body": body.decode(), "response": recorded})
        return web.Response(status=response.status_code, body=response.content, headers={"content-type": content_type})

    async def record_request(self, request):
        headers = {
            name: value
            for name, value in request.headers.items()
            if name in RECORDED_HEADERS or name.startswith(("x-foregone-", "x-claude-"))
        }
        self.requests.append({"path": request.url.path, "headers": headers, "body": request.content.decode()})

    def start_conversation(self, name, dialect, replies, rules=STRICT, output=None, **options):
        agent = AGENTS[dialect](self.agent_http, self.url, **options)
        agent.history = [{"role": "user", "content": f"Fix the test of {name} in {dialect}."}]
        self.replies, self.provider.rules = list(replies), rules
        self.conversations[f"{name}-{dialect}"] = agent, rules, output or result(0, "ok")
        return agent

    async def record_next_requests(self):
        recordings = {}
        for name, (original, rules, output) in self.conversations.items():
            agent, recordings[name] = original.fork(), []
            agent.url, self.provider.rules = self.url, rules
            shell_tool = "Bash" if "Bash" in agent.tools else "bash"
            self.replies = [Say(calls=[ToolCall(shell_tool, {"command": "git status"})], thinking="Check."), DONE]
            while self.replies:
                self.provider_calls = []
                turn = await run_turn(agent, output)
                observed = {"provider_calls": self.provider_calls, "step_id": turn.step}
                arguments = [call.arguments for call in turn.calls]
                recordings[name].append({"request": self.requests[-1], "call_arguments": arguments} | observed)
        return recordings


async def run_turn(agent, output):
    """Like Claude Code, an agent with a `Bash` tool moves a cache marker to its last block."""
    if "Bash" not in agent.tools:
        return await agent.act(output)
    last_block = agent.history[-1]["content"][-1]
    last_block["cache_control"] = CACHE_MARKER
    turn = await agent.act(output)
    del last_block["cache_control"]
    return turn


async def run_turns(agent, count):
    for _ in range(count):
        await agent.act()


def build_plans(count):
    return [Say(calls=[bash(f"a{n}", step(f"b{n}"), step(f"c{n}"))], thinking=f"Turn {n}.") for n in range(count)]


async def record_argument_channel(recorder, dialect):
    start = recorder.start_conversation
    await run_turns(start("argument-channel", dialect, build_plans(2)), 5)
    await run_turns(start("unstreamed", dialect, build_plans(2), stream=False), 4)

    plans = [Say(calls=[bash("a", step("b"), step("c"), id="call_0")])] * 2
    await run_turns(start("suffixed-call-ids", dialect, plans), 5)

    parallel = Say("Three calls.", [bash("a", step("a1"), step("a2")), bash("b"), bash("c", step("c1"))])
    await run_turns(start("parallel-calls", dialect, [parallel]), 2)

    agent = start("failed-step", dialect, build_plans(2))
    for output in (result(0, "héllo ✓"), result(1, "", "failed"), result()):
        await agent.act(output)

    written = '{ "then" :' + json.dumps(json.dumps([step("pwd"), step("id")])) + ',\n"command":"l\\u0073"}'
    replies = [Say(calls=[ToolCall("bash", arguments)]) for arguments in ({"then": [], "command": "ls"}, written)]
    await run_turns(start("empty-and-string-plans", dialect, replies), 3)

    unknown_tool = Say(calls=[bash("ls", step("pwd"), {"tool": "launch", "args": {}})])
    invalid_json = Say(calls=[ToolCall("bash", bash("ls", step("pwd")).text.replace("}}]", "}]"))])
    await run_turns(start("rejected-plans", dialect, [unknown_tool, invalid_json], Rules(own_turns_only=False)), 2)

    agent = start("text-only", dialect, [Say("Which test?", thinking="Hm."), Say("Which file?", thinking="Hm?")])
    for answer in ("The first.", "a.py"):
        await agent.ask()
        agent.say(answer)

    agent = start("text-after-plan", dialect, [*build_plans(1), Say("Anything else?", thinking="Finished.")])
    await agent.finish()
    agent.say("Commit it.")

    await run_turns(start("unrecognised-harness", dialect, [Say(calls=[bash("ls")], thinking="Hm.")], harness=None), 1)


async def record_text_channel(recorder, dialect):
    plan = tag(step("b"), step("c"))
    replies = [Say(text + plan, [bash("a")], thinking="Hm.") for text in ("Running it.\n\n", "")]
    await run_turns(recorder.start_conversation("text-channel", dialect, replies), 5)


async def record_trimmed(recorder, dialect):
    replies = build_plans(1) + [Say(calls=[bash(f"cat {n}")]) for n in range(22)] + build_plans(1)
    replies = [Say(calls=reply.calls) for reply in replies]
    agent = recorder.start_conversation("trimmed", dialect, replies, Rules(only_grows=False))
    for n in range(27):
        await agent.act(result(int(n > 2 and n < 24 and n % 2), f"start-{n} {'x' * 4000} end-{n}"))
    assert "characters left out" in recorder.provider_calls[-1]["body"]


async def record_rebuilt(recorder, dialect, provider):
    rules = Rules(own_turns_only=False, only_grows=False, like=provider)
    agent = recorder.start_conversation(f"rebuilt-{provider}", dialect, build_plans(3), rules)
    if provider == "anthropic":
        agent.options["thinking"] = {"type": "enabled", "budget_tokens": 500}
    await run_turns(agent, 6)
    first_step_index = next(index for index, entry in enumerate(agent.history) if "foregone" in json.dumps(entry))
    agent.history[:first_step_index] = [{"role": "user", "content": f"Summary of the work with {provider}."}]
    await run_turns(agent, 2)


async def record_messages_cases(recorder):
    start = recorder.start_conversation
    agent = start("image-and-error", "messages", build_plans(2))
    await agent.act()
    agent.answer(*(await agent.ask()).calls, [{"type": "text", "text": result(1)}, IMAGE], is_error=True)
    await agent.act()

    agent = start("rebuilt-tool-reference", "messages", build_plans(2), PERMISSIVE)
    for output in (result(), [{"type": "tool_reference"}], result()):
        await agent.act(output)

    agent = start("joined-late", "messages", [Say(calls=[bash(name)], thinking="Hm.") for name in "ab"])
    agent.url = recorder.provider.url.removesuffix("/v1")
    await agent.act()
    agent.url = recorder.url
    await agent.act()

    steps = [{"tool": "Bash", "args": {"command": command}} for command in ("pytest -q", "git add -A", "git commit")]
    replies = [Say("Building.", [ToolCall("Bash", {"command": "make", "then": steps})], thinking="Hm.")] * 2
    tools = {"Bash": schema("command"), "Read": schema("file_path"), "Write": schema("file_path", "content")}
    agent = start("claude-code", "messages", replies, output="ok", tools=tools, harness=None)
    agent.headers = {"User-Agent": "claude-cli/2.1.0 (external, cli)", "x-claude-code-session-id": "session-1"}
    agent.system = [{"type": "text", "text": text, "cache_control": CACHE_MARKER} for text in ("One.", "Two.")]
    texts = ["<system-reminder>\nToday's date is 2025-06-01.\n</system-reminder>", "Fix the build."]
    agent.history = [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]
    for index, output in enumerate(["built", f"3 passed\n\n{TOKEN_REMINDER}", "added", "committed", "built", "ok"]):
        turn = await run_turn(agent, output)
        if index in (2, 4):
            agent.history[-1]["content"].append({"type": "text", "text": TOKEN_REMINDER})
    assert turn.step


async def record_freeform_tool(recorder):
    plan = tag({"tool": "apply_patch", "args": "*** second"}, step("pytest"))
    replies = [Say(plan, [ToolCall("apply_patch", "*** first", freeform=True)])]
    tools = TOOLS | {"apply_patch": None}
    await run_turns(recorder.start_conversation("freeform-tool", "responses", replies, tools=tools), 2)


async def record_signed_receipts(recorder, serve):
    """Only `exec` has a signing key. Its child prints the proxy's URL and the wrapper, and waits for end of input."""
    command = [*FOREGONE, "exec", "--", "sh", "-c", 'echo "$ANTHROPIC_BASE_URL" "$SHELL"; cat']
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*command, env=serve.env | {"FOREGONE_PORT": "0"}, **pipes)
    recorder.url, shell = (await process.stdout.readline()).decode().split()
    for dialect in DIALECTS:
        replies = [Say(calls=[bash("echo one", step("true"), step("echo three"))], thinking="Hm.")] * 2
        agent = recorder.start_conversation("signed-receipts", dialect, replies, output="ok", harness="signed")
        for _ in range(5):
            turn = await agent.ask()
            agent.answer(turn.calls[0], await run_command(shell, "-c", turn.commands[0]))
        assert turn.step
    await process.communicate(b"")


async def run_command(*command, env=None):
    process = await asyncio.create_subprocess_exec(*map(str, command), env=env, stdout=subprocess.PIPE)
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0, (command, output)
    return output


async def run_cli(serve, *arguments):
    return json.loads(await run_command(*FOREGONE, *arguments, "--json", env=serve.env))


async def record_run_and_cycle(serve, upstream):
    run = await run_cli(serve, "run", Task(WORK_DIRECTORY / "run", upstream).file(integrate=True))
    (directory := WORK_DIRECTORY / "cycle").mkdir()
    workshop = Workshop(SimpleNamespace(upstream=upstream), directory)
    workshop.write_spec(agent=["/usr/bin/python3", "-IS", str(directory / "agent.py"), "{task}"])
    (candidate_file := directory / "candidate.json").write_text(json.dumps(candidate(HELPFUL)))
    return run, await run_cli(serve, "improve", workshop.spec_file, "--candidate", candidate_file, "--apply")


@asynccontextmanager
async def run_serve(recorder, serve, **settings):
    serve.settings |= settings
    recorder.url = serve.start().url
    try:
        yield
    finally:
        await asyncio.to_thread(serve.stop)
        serve.settings |= dict.fromkeys(settings)


async def record_conversations(recorder, serve):
    async with run_serve(recorder, serve, enabled=False):
        await run_turns(recorder.start_conversation("disabled", "chat", [Say(calls=[bash("ls")])]), 1)
    await record_signed_receipts(recorder, serve)
    async with run_serve(recorder, serve, trim=True):
        for dialect in DIALECTS:
            await record_trimmed(recorder, dialect)
    async with run_serve(recorder, serve, channel="text"):
        for dialect in DIALECTS:
            await record_text_channel(recorder, dialect)
    async with run_serve(recorder, serve):
        for dialect in DIALECTS:
            await record_argument_channel(recorder, dialect)
        for provider in ("deepseek", "kimi", "gemini", "mistral"):
            await record_rebuilt(recorder, "chat", provider)
        await record_rebuilt(recorder, "messages", "anthropic")
        await record_rebuilt(recorder, "responses", "openai")
        await record_messages_cases(recorder)
        await record_freeform_tool(recorder)
        agent = recorder.start_conversation("applied-revision", "chat", build_plans(1))
        agent.model = "m"
        await run_turns(agent, 2)
        assert HELPFUL in recorder.provider_calls[-1]["body"]


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_compressed(name, text):
    (OUTPUT_DIRECTORY / name).write_bytes(gzip.compress(text.encode(), mtime=0))


async def generate_fixtures(recorder, upstream):
    library = (await run_command("faketime", "-f", "+0", "printenv", "LD_PRELOAD")).strip()
    clock = {"LD_PRELOAD": library, "FAKETIME": f"{CLOCK_OFFSET:+}", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    serve = Serve(upstream, STATE_DIRECTORY, env=clock)
    run, cycle = await record_run_and_cycle(serve, upstream)
    await record_conversations(recorder, serve)
    manifest = {"saved_at": int(time.time()) + CLOCK_OFFSET, "cycle": cycle}
    write_compressed("serve.jsonl.gz", serve.stdout)
    for wrapper in STATE_DIRECTORY.glob("runs/**/bash"):
        wrapper.write_text(wrapper.read_text().replace(sys.executable, "/usr/bin/python3"))
    with tarfile.open(OUTPUT_DIRECTORY / "state.tar.gz", "w:gz") as archive:
        archive.add(STATE_DIRECTORY, "state", filter=remove_owner)

    for name, environment in (("pending", clock), ("expired", {})):
        state_copy = shutil.copytree(STATE_DIRECTORY, WORK_DIRECTORY / name, symlinks=True)
        async with run_serve(recorder, Serve(upstream, state_copy, env=environment, retention_days=36500)):
            write_compressed(f"{name}.json.gz", json.dumps(await recorder.record_next_requests(), indent=1))

    manifest["run"] = await run_cli(serve, "runs", "inspect", run["id"])
    manifest["revisions"] = await run_cli(serve, "revisions", "list")
    manifest["verify"] = await run_cli(serve, "verify")
    manifest["status"] = await run_cli(serve, "status")
    manifest["conversation"] = await run_cli(serve, "show", serve.records("step/certified")[-1]["conversation"])
    (OUTPUT_DIRECTORY / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


async def main():
    shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
    WORK_DIRECTORY.mkdir()
    os.environ["PYTHONPATH"] = str(Path.cwd())
    os.chdir(WORK_DIRECTORY)
    async with http_client() as http, http_client() as agent_http:
        recorder = Recorder(http)
        recorder.agent_http = agent_http
        agent_http.event_hooks = {"request": [recorder.record_request]}
        async with recorder.provider, provider_of(recorder.forward_request) as upstream:
            await generate_fixtures(recorder, upstream)


if __name__ == "__main__":
    asyncio.run(main())
