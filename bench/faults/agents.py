"""Lightweight agents that can run by the thousand, and the final checks of every scenario."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import psutil

from proxy.demo.scripted import ScriptedTurn, Usage
from tests.support.agent import ChatAgent, SeenCall, SeenTurn, result
from tests.support.provider import Rules
from tests.support.proxy_fixture import bash, step
from tests.support.raw import PATHS, parse_events
from tests.support.waiting import wait_until

COMMANDS = ["make", "pytest", "git diff"]
OUTPUT = result(0, "A line of output.\n" * 100)
# While the store is unavailable, Foregone may send steps upstream as ordinary turns.
ALLOW_UNFOLDED_STEPS = Rules(own_turns_only=False, only_grows=False)
DEFAULT_TIMEOUT = {"store_timeout": None}


def plan_two_steps(request):
    calls = [] if request.turns else [bash(COMMANDS[0], *map(step, COMMANDS[1:]))]
    return ScriptedTurn("Going on.", calls, usage=Usage(1000, 0, 50))


class LightAgent(ChatAgent):
    async def ask(self):
        tools = [self._build_tool(name, parameters) for name, parameters in self.tools.items()]
        request = {"model": self.model, "stream": True, "messages": self.history, "tools": tools}
        async with self.http.post(self.url + PATHS["chat"], json=request, headers=self.headers) as reply:
            body = await reply.read()
        assert reply.status == 200 and body.endswith(b"[DONE]\n\n"), (reply.status, body)
        deltas = [choice["delta"] for event in parse_events(body) for choice in event["choices"]]
        text = "".join(delta.get("content") or "" for delta in deltas)
        self.history.append({"role": "assistant", "content": text or None})
        fragments = [fragment for delta in deltas for fragment in delta.get("tool_calls", ())]
        return SeenTurn(
            text, self._append_call(fragments) if fragments else [], reply.headers.get("x-foregone-step"), None, ""
        )

    def _append_call(self, fragments):
        arguments = "".join(fragment["function"].get("arguments", "") for fragment in fragments)
        call = {"id": fragments[0]["id"], "type": "function", "function": {"name": "bash", "arguments": arguments}}
        self.history[-1]["tool_calls"] = [call]
        return [SeenCall(call["id"], "bash", json.loads(arguments))]


class Agents:
    """Conversations that each follow one plan of two steps."""

    def __init__(self, deployment, serve):
        self.served, self.finished, self.slowest_turn_seconds = [], 0, 0
        self._session, self._serve = deployment.session, serve

    def create_agent(self):
        return LightAgent(self._session, self._serve.url)

    async def run_turn(self, agent):
        started = time.monotonic()
        turn = await agent.act(OUTPUT)
        self.slowest_turn_seconds = max(self.slowest_turn_seconds, time.monotonic() - started)
        self.served += filter(None, [turn.step])
        return turn

    async def run_conversation(self):
        agent, calls = self.create_agent(), []
        while (turn := await self.run_turn(agent)).calls:
            calls += [call.arguments for call in turn.calls]
        assert calls == [{"command": command} for command in COMMANDS[: len(calls)]]
        self.finished += 1

    @asynccontextmanager
    async def run_in_background(self, count=4, pause=0.02):
        async def run_conversations():
            while not stopped.is_set():
                await self.run_conversation()
                await asyncio.sleep(pause)

        stopped = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(run_conversations())
            yield
            stopped.set()

    async def wait_until_served(self, count=10):
        target = len(self.served) + count
        await wait_until(lambda: len(self.served) >= target)

    async def wait_until_finished(self, count, seconds=60):
        target = self.finished + count
        await wait_until(lambda: self.finished >= target, seconds)

    def check_ledger(self):
        """Call after the proxy has stopped."""
        records = [json.loads(line) for line in self._serve.run("export").stdout.splitlines()]
        recorded = [record["payload"]["stepId"] for record in records if record["event"] == "step/substituted"]
        assert len(set(self.served)) == len(self.served), "a step was served twice"
        assert len(set(recorded)) == len(recorded), "a step was recorded twice"
        assert set(self.served) <= set(recorded), "a step was served without its record"
        assert_verifies(self._serve)
        counts = {"conversations": self.finished, "served": len(self.served), "recorded": len(recorded)}
        return counts | {"records": len(records), "slowest_turn_s": round(self.slowest_turn_seconds, 2)}


def assert_verifies(serve, *log):
    verified = serve.run("verify", *log)
    assert verified.returncode == 0, verified.stdout + verified.stderr


async def stop_proxy(serve):
    assert await asyncio.to_thread(serve.stop) == 0, serve.stderr


def get_footprint(serve):
    process = psutil.Process(serve.process.pid)
    return {"mib": round(process.memory_info().rss / 2**20, 1), "files": process.num_fds()}
