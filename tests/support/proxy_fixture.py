"""A provider, the real proxy and agents, joined by sockets."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.relay.service import open_service
from proxy.state.settings import Settings
from tests.support.agent import AGENTS, http_client
from tests.support.provider import STRICT, StrictProvider

DONE = ScriptedTurn("Done.")


def step(command, **fields):
    """A step that runs a command. `when` stands for `if`."""
    if "when" in fields:
        fields["if"] = fields.pop("when")
    return {"tool": "bash", "args": {"command": command}} | fields


def bash(command, *steps, id=None):
    """A call, with a plan if there are steps."""
    return ToolCall("bash", {"command": command} | ({"then": list(steps)} if steps else {}), id)


def tag(*steps):
    return f"<CHISEL_PLAN>{json.dumps(steps)}</CHISEL_PLAN>"


@asynccontextmanager
async def serve_provider(handler, tls=None):
    """Gives the base URL of a provider that is any aiohttp handler."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


class ProxyFixture(AsyncExitStack):
    def __init__(self, directory):
        super().__init__()
        self.state_dir = directory / "state"
        self.agents = []
        self._proxy = AsyncExitStack()

    async def __aenter__(self):
        self.http = await self.enter_async_context(http_client())
        return self

    async def __aexit__(self, *error):
        await self._proxy.aclose()
        await super().__aexit__(*error)

    async def start(self, script, rules=STRICT, **settings):
        self.provider = await self.enter_async_context(StrictProvider(script, rules=rules))
        self.upstream = self.provider.url
        await self.restart(**settings)

    async def start_with(self, handler, tls=None, **settings):
        self.upstream = await self.enter_async_context(serve_provider(handler, tls))
        await self.restart(**settings)

    async def restart(self, **settings):
        """A new proxy, which remembers only what is in the store. Agents follow it."""
        await self.stop()
        defaults = {"upstream": self.upstream, "port": 0, "state_dir": self.state_dir, "store_timeout": 10}
        # Scripted conversations are so short that they really do cost more than going direct.
        defaults["backoff"] = False
        self.service = await self._proxy.enter_async_context(open_service(Settings(**defaults | settings)))
        self.url = self.service.url
        for agent in self.agents:
            agent.url = self.url

    async def stop(self):
        await self._proxy.aclose()

    def agent(self, dialect="chat", **options):
        self.agents.append(agent := AGENTS[dialect](self.http, self.url, **options))
        return agent

    async def records(self, event=None):
        """All that has been written so far; for one event, just the payloads."""
        query = "SELECT line FROM records ORDER BY position"
        await self.service.ledger.commit()
        records = [json.loads(line) for (line,) in await self.service.ledger.read(lambda store: store.execute(query))]
        return [record["payload"] for record in records if record["event"] == event] if event else records

    async def deferrals(self):
        return [payload["reason"] for payload in await self.records("step/deferred")]
