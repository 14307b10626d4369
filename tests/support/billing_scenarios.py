"""Plays the same work against `BillingProvider` twice, direct and through the real proxy, in virtual time."""

import asyncio
import copy
import json
import time
from dataclasses import asdict, dataclass

from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.model import BYTES_PER_TOKEN
from proxy.state.prices import start_catalog_import
from tests.support.agent import AGENTS, TOOLS, result
from tests.support.billing import ANTHROPIC, OPENAI, BillingProvider, Charge
from tests.support.billing_clock import run_in_virtual_time
from tests.support.proxy_fixture import ProxyFixture, bash, step

# The ledger's watchdog compares this timeout with the virtual clock, which can jump during a background write.
_STORE_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class Turn:
    """One turn of the direct arm."""

    call_count: int = 1
    """The number of parallel calls. With 0, the turn is a final answer, and the user replies."""
    seconds: float = 1
    """The time from the reply to the next request."""
    result_tokens: int = 100
    is_plannable: bool = False
    """Whether a model that is asked for plans writes this turn as a step of the turn before it."""
    restarts_proxy: bool = False
    """Whether the proxy restarts when `seconds` have half elapsed."""


@dataclass(frozen=True)
class Scenario:
    turns: list[Turn]
    """A final answer follows the last one."""
    dialect: str = "messages"
    markers: str = "last"
    """Messages: `none`, `last`, `last-two`, `last-1h` or `top-level`. Other dialects: `none` or `explicit`."""
    context_tokens: int = 2000
    tool_tokens: int = 0
    thinking: dict | None = None
    conversation_count: int = 1
    """Conversations start 60 seconds apart, or when the previous one ends."""

    @property
    def rates(self):
        return (ANTHROPIC if self.dialect == "messages" else OPENAI).rates

    @property
    def model(self):
        return "claude-opus-5-5" if self.dialect == "messages" else "gpt-5.6"


@dataclass(frozen=True)
class Bill:
    charges: list[Charge]
    step_count: int
    plan_count: int
    plan_tokens: int
    renewal_records: list[dict]

    @property
    def total_usd(self):
        return sum(charge.usd for charge in self.charges)

    @property
    def warm_usd(self):
        """The total without the first request, whose cache write both arms pay."""
        return self.total_usd - self.charges[0].usd

    @property
    def renewals(self):
        return [charge for charge in self.charges if charge.is_renewal]

    @property
    def model_calls(self):
        return [charge for charge in self.charges if not charge.is_renewal]


def play_both_arms(scenario, directory, **settings):
    """Return the direct `Bill` and the proxied one. `settings` override Foregone's defaults."""
    start_catalog_import().result()
    prices = {scenario.model: asdict(scenario.rates)}
    settings = {"backoff": True, "store_timeout": _STORE_TIMEOUT_SECONDS, "prices": prices} | settings
    return [run_in_virtual_time(_Arm(scenario, directory, arm_settings).play()) for arm_settings in (None, settings)]


class _Arm:
    """The harness and the model's script. With `settings=None`, the harness calls the provider directly."""

    def __init__(self, scenario, directory, settings):
        self._scenario, self._settings, self._proxy = scenario, settings, ProxyFixture(directory)
        self._turn_index = self._step_count = self._plan_count = self._plan_bytes = 0

    async def play(self):
        async with BillingProvider(self._write_turn, clock=time.monotonic) as provider, self._proxy as proxy:
            proxy.upstream, proxy.url = provider.url, provider.url.removesuffix("/v1")
            await self._restart_proxy()
            for index in range(self._scenario.conversation_count):
                next_start = time.monotonic() + 60
                await self._play_conversation(index)
                await self._sleep(next_start - time.monotonic())
            records = await proxy.records("cache/renewed") if self._settings else []
        assert provider.refusals == []
        return Bill(provider.charges, self._step_count, self._plan_count, self._plan_bytes // BYTES_PER_TOKEN, records)

    async def _play_conversation(self, index):
        agent = self._create_agent(index)
        for turn_index, turn in enumerate([*self._scenario.turns, Turn(call_count=0)]):
            self._turn_index = turn_index
            reply = await _ask_with_markers(agent, self._scenario.markers)
            assert reply.commands == _list_commands(turn_index, turn)
            self._step_count += reply.step is not None
            await self._sleep(turn.seconds / 2)
            if turn.restarts_proxy:
                await self._restart_proxy()
            await self._sleep(turn.seconds / 2)
            for call in reply.calls:
                agent.answer(call, result(0, _generate_text(turn.result_tokens)))
            if not reply.calls:
                agent.add_message("Continue.")

    def _create_agent(self, index):
        scenario = self._scenario
        tools = TOOLS | {"search": TOOLS["bash"] | {"description": _generate_text(scenario.tool_tokens)}}
        options = {
            "top-level": {"cache_control": {"type": "ephemeral"}},
            "explicit": {"prompt_cache_options": {"mode": "explicit"}},
        }.get(scenario.markers, {}) | ({"thinking": scenario.thinking, "max_tokens": 4096} if scenario.thinking else {})
        agent = AGENTS[scenario.dialect](self._proxy.http, self._proxy.url, tools=tools, **options)
        agent.model = scenario.model
        agent.history = [{"role": "user", "content": f"Task {index}. {_generate_text(scenario.context_tokens)}"}]
        self._proxy.agents[:] = [agent]
        return agent

    def _write_turn(self, request):
        index, turns = self._turn_index, self._scenario.turns
        thinking = f"Turn {index}." if self._scenario.thinking else None
        if index == len(turns) or not turns[index].call_count:
            return ScriptedTurn(f"Done with turn {index}.", thinking=thinking)
        steps = []
        if "then" in request.tools["bash"]["properties"]:
            for later_index, turn in enumerate(turns[index + 1 :], index + 1):
                if not turn.is_plannable:
                    break
                steps += map(step, _list_commands(later_index, turn))
        if steps:
            self._plan_count += 1
            self._plan_bytes += len(json.dumps({"then": steps}))
        *commands, last_command = _list_commands(index, turns[index])
        return ScriptedTurn(calls=[*map(bash, commands), bash(last_command, *steps)], thinking=thinking)

    async def _restart_proxy(self):
        if self._settings:
            await self._proxy.restart(**self._settings)

    async def _sleep(self, seconds):
        if self._settings:
            # Queued records are stored after a delay in real time, which a jump of the clock would skip.
            await self._proxy.service.ledger.commit()
        await asyncio.sleep(seconds)


def _list_commands(turn_index, turn):
    return [f"make target-{turn_index}-{call_index}" for call_index in range(turn.call_count)]


def _generate_text(token_count):
    return "x" * BYTES_PER_TOKEN * token_count


async def _ask_with_markers(agent, markers):
    """Send a marked copy of the history, so that the markers move with each request, as real harnesses' do."""
    history, system = agent.history, agent.system
    agent.history = copy.deepcopy(history)
    if markers == "explicit":
        for item in [item for item in agent.history if item.get("role") in ("user", "tool") or "output" in item][-2:]:
            text_type = "text" if isinstance(agent, AGENTS["chat"]) else "input_text"
            key = "output" if "output" in item else "content"
            item[key] = [{"type": text_type, "text": item[key], "prompt_cache_breakpoint": {"mode": "explicit"}}]
    elif markers.startswith("last"):
        marker = {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if markers == "last-1h" else {})}
        agent.system = [{"type": "text", "text": system} | marker]
        for message in agent.history[-2 if markers == "last-two" else -1 :]:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            message["content"][-1] |= marker
    reply = await agent.ask()
    agent.history, agent.system = history + agent.history[len(history) :], system
    return reply
