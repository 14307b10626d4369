"""Scenarios of high concurrency, long duration and SIGKILL."""

import asyncio
import random
import time
from contextlib import suppress

import aiohttp
from aiohttp import web

from bench.faults.agents import DEFAULT_TIMEOUT, Agents, assert_verifies, get_footprint, plan_two_steps, stop_proxy
from proxy.demo.scripted import ScriptedModel
from tests.support.provider import StrictProvider


async def run_concurrent_conversations(deployment, count=1000):
    """The provider holds all responses until `count` requests have arrived, so that they also return at once."""
    all_arrived, waiting = asyncio.Event(), []

    @web.middleware
    async def hold_response(request, handler):
        waiting.append(None)
        if len(waiting) == count:
            all_arrived.set()
        await all_arrived.wait()
        return await handler(request)

    provider = StrictProvider(plan_two_steps)
    provider.app.middlewares.append(hold_response)
    await deployment.enter_async_context(provider)
    deployment.upstream = provider.url
    serve = await deployment.serve(**DEFAULT_TIMEOUT)
    agents = Agents(deployment, serve)
    await asyncio.gather(*(agents.run_conversation() for _ in range(count)))
    after = get_footprint(serve)
    await stop_proxy(serve)
    return agents.check_ledger() | after | {"deferrals": len(serve.read_records("step/deferred"))}


class NonRecordingModel(ScriptedModel):
    def handle_request(self, request):
        pass


async def run_soak(deployment, seconds=600, samples=20):
    """Some agents abandon their plans, and the metrics are scraped every second."""
    deployment.upstream = (await deployment.enter_async_context(NonRecordingModel(plan_two_steps))).url
    serve = await deployment.serve(**DEFAULT_TIMEOUT)
    agents, footprints = Agents(deployment, serve), []
    async with agents.run_in_background(count=8, pause=0.15):
        for _ in range(samples):
            deadline = time.monotonic() + seconds / samples
            while time.monotonic() < deadline:
                await asyncio.gather(
                    agents.run_turn(agents.create_agent()), deployment.scrape_metrics(serve), asyncio.sleep(1)
                )
            footprints.append(get_footprint(serve) | {"conversations": agents.finished})
    await stop_proxy(serve)
    return agents.check_ledger() | {
        "samples": {name: [sample[name] for sample in footprints] for name in footprints[0]}
    }


class RetryingAgents(Agents):
    """Agents that retry until the proxy restarts, and can repeat the last requests that received a step."""

    def __init__(self, deployment, serve):
        super().__init__(deployment, serve)
        self.repeats = 0
        self._step_requests = []

    async def run_turn(self, agent):
        while True:
            before = agent.fork()
            with suppress(aiohttp.ClientError):
                turn = await super().run_turn(agent)
                if turn.step:
                    self._step_requests = [*self._step_requests[-3:], before]
                return turn
            await asyncio.sleep(0.05)

    async def repeat_requests(self):
        earlier, self._step_requests = self._step_requests, []
        for agent in earlier:
            assert (await self.run_turn(agent)).step is None, "a step was served again after a restart"
            self.repeats += 1


async def run_random_kills(deployment, count=200):
    """One kill in five occurs while the proxy is starting."""
    rng = random.Random(1)
    await deployment.start_provider(plan_two_steps)
    serve = await deployment.serve(**DEFAULT_TIMEOUT)
    agents, start_seconds = RetryingAgents(deployment, serve), 1
    async with agents.run_in_background(count=8, pause=0):
        for kill_number in range(1, count + 1):
            await asyncio.sleep(rng.uniform(0, 0.4))
            serve.kill()
            if kill_number % 5 == 4:
                serve.launch()
                await asyncio.sleep(max(0, start_seconds - 0.4))
            else:
                started = time.monotonic()
                await asyncio.to_thread(serve.start)
                start_seconds = time.monotonic() - started
                await agents.repeat_requests()
    await stop_proxy(serve)
    results = agents.check_ledger() | {"kills": count, "repeated_requests": agents.repeats}
    assert_verifies(serve, serve.stdout_path)
    return results
