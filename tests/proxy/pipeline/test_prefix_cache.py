"""The prefix cache changes nothing that the provider or the harness gets."""

import json
import random
from dataclasses import replace

import pytest

from guards.receipts import signed
from proxy.demo.scripted import ScriptedTurn
from proxy.dialects import find_route
from proxy.pipeline import ErrorResponse, IncomingRequest, Pipeline
from proxy.profiles import load_profiles
from tests.compat.replay import assert_same_body
from tests.support.agent import result
from tests.support.provider import Rules
from tests.support.proxy_fixture import bash, step, tag
from tests.support.raw import PATHS


def build_random_turn(rng, channel):
    steps = [step(f"step {n}") for n in range(rng.randrange(3))]
    call_id = rng.choice([None, "call_0"])
    if rng.random() < 0.15:
        return ScriptedTurn(f"Anything else? {rng.random()}", thinking="Hm.")
    if channel == "text" and steps:
        return ScriptedTurn(rng.choice(["", "Go. "]) + tag(*steps), [bash("a", id=call_id)])
    return ScriptedTurn(calls=[bash("a", *steps, id=call_id), bash("b")][: rng.choice([1, 2])], thinking="Hm.")


async def run_conversation(proxy, dialect, rng, script, turns=24, harness="json", channel="auto", **settings):
    """Return the bodies of a long conversation, as the harness sent them."""
    rules = Rules(only_grows="trim" not in settings)
    await proxy.start(script, rules, channel=channel, **settings)
    agent, bodies = proxy.agent(dialect, harness=harness), []

    async def record_request(request):
        bodies.append(request.content)
        proxy.last_headers = request.headers

    proxy.http.event_hooks["request"].append(record_request)
    for _ in range(turns):
        turn = await agent.act(result(rng.random() < 0.1, "é🦊\ud83d\n" * rng.choice([1, 400])))
        if not turn.calls:
            agent.add_message("Yes.")
    await proxy.records()
    return bodies


def iter_variations(body, rng):
    """Yield the body with the edits that a harness could make."""
    fields = json.loads(body)
    key = "input" if "input" in fields else "messages"
    history, split_index = fields[key], rng.randrange(1, len(fields[key]))
    yield body
    yield body.replace(b"Fix the test.", b"Fix the other test.")
    yield body.replace(b"ran bash", b"[pruned]", 1)
    for changed in (
        {key: history[:split_index]},
        {key: history[:split_index] + history[split_index + 1 :]},
        {"n": 2, "store": True},
    ):
        yield json.dumps(fields | changed, ensure_ascii=False, separators=(",", ":")).encode()
    yield b'{"log":' + body + b',"%b":[]}' % key.encode()
    yield b'{"log":' + body + b"," + body[1:]
    yield b'{"%b":7,' % key.encode() + body[1:]
    yield body


class RequestRecorder:
    """A pipeline client whose provider is unavailable, so that nothing is stored."""

    def __init__(self, incoming):
        self.incoming = incoming

    async def read_request(self):
        return self.incoming

    async def send_upstream(self, call, body):
        self.sent = body, call.request_bytes, call.pin.mode, call.pin.transforms
        return ErrorResponse(503, b"")

    def relay_error(self, error):
        return self.sent


async def compare_pipelines(proxy, dialect, bodies, rng):
    """Return the share of the last body that is outside the cached prefix."""
    settings, ledger, profiles = proxy.service.settings, proxy.service.ledger, load_profiles([])
    cached = Pipeline(settings, ledger, profiles)
    uncached = Pipeline(settings.model_copy(update={"history_cache_mib": 0}), ledger, profiles)
    first = IncomingRequest(find_route("POST", PATHS[dialect]), PATHS[dialect], None, proxy.last_headers, b"")
    for body in bodies[1:]:
        for variation in iter_variations(body, rng):
            client = RequestRecorder(replace(first, body=variation))
            assert await cached.handle_request(client) == await uncached.handle_request(client)
    match = cached._loader._cache.find_prefix(replace(first, body=bodies[-1]), first.compute_scope(ledger.keys))
    return len(match.build_remainder()) / len(bodies[-1])


def build_plain_turn(rng, thinking=None):
    return ScriptedTurn(calls=[bash("a"), bash("b")][: rng.choice([1, 2])], thinking=thinking)


@pytest.mark.parametrize("channel", ["auto", "text"])
async def test_a_planning_conversation(proxy, dialect, channel):
    rng = random.Random(7)
    bodies = await run_conversation(proxy, dialect, rng, lambda _: build_random_turn(rng, channel), channel=channel)
    assert await compare_pipelines(proxy, dialect, bodies, rng) < 0.5


@pytest.mark.parametrize(("harness", "settings"), [(None, {}), ("json", {"holdout": 1})])
async def test_a_conversation_that_passes_through(proxy, dialect, harness, settings):
    rng = random.Random(7)
    bodies = await run_conversation(proxy, dialect, rng, lambda _: build_plain_turn(rng), harness=harness, **settings)
    assert await compare_pipelines(proxy, dialect, bodies, rng) < 0.5
    if dialect == "messages" and not settings:  # Only cache markers are added.
        for request, body in zip(proxy.provider.requests, map(json.loads, bodies), strict=True):
            assert_same_body(request.body, body)
    else:
        assert [request.raw for request in proxy.provider.requests] == bodies


async def test_a_control_whose_only_edits_are_in_the_cached_prefix(proxy):
    rng = random.Random(7)
    await proxy.start(lambda _: build_plain_turn(rng), holdout=1)
    agent = proxy.agent()
    await agent.act(f"ok\n<HARNESSMM_RECEIPT>0 1 {'0' * 24} {'0' * 64}</HARNESSMM_RECEIPT>")
    for _ in range(12):
        await agent.act(result(0, "x" * 5000))
    assert [signed.MARK in request.raw for request in proxy.provider.requests] == [False] * 13


@pytest.mark.parametrize("thinks_after", [32, 1000])
async def test_a_trimmed_conversation(proxy, dialect, thinks_after):
    rng = random.Random(7)

    def script(request):
        if len(request.results) >= thinks_after:
            return build_plain_turn(rng, "Hm.")
        return ScriptedTurn(calls=[bash("a", *[step(f"step {n}") for n in range(rng.randrange(3))])])

    bodies = await run_conversation(proxy, dialect, rng, script, turns=60, trim=True, price_cached=0.5)
    assert await proxy.records("view/trimmed")
    assert await compare_pipelines(proxy, dialect, bodies, rng) < 0.6
