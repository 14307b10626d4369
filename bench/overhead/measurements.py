"""The measurements. Proxies alternate in shuffled rounds, and each result is the median of the rounds."""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from contextlib import AsyncExitStack

from bench.overhead.conversation import PATHS, Conversation, choose_reply
from bench.overhead.proxies import FOREGONE, PASSTHROUGH, RELAY, TRIMMING

KB, MB = 1000, 1000**2
# History size, tool result size, the reply type of history turns, and the measured reply type.
WORKLOADS = {
    "2 KB, no plan, text reply": (1700, 300, "call", "text"),
    "2 KB": (1200, 80, "plan", "call"),
    "200 KB, 300 chunks": (200 * KB, 2 * KB, "plan", "paced"),
    "2 MB": (2 * MB, 4 * KB, "plan", "call"),
}
_SECONDS_PER_SAMPLE = 0.3
_GROUP_COMMIT_SECONDS = 0.06


async def send_request(http, proxy, dialect, body):
    """Return whether the provider's complete reply was received."""
    async with http.post(proxy.url + PATHS[dialect], data=body, headers=proxy.build_headers(dialect)) as reply:
        return reply.status == 200 and b"Next." in await reply.read()


async def measure_cpu_ms(http, loads, reply, rounds):
    """`loads` maps a name to a proxy, a dialect and an iterator of bodies. Unsupported loads are omitted."""
    await choose_reply(http, reply)
    supported = [
        name
        for name, (proxy, dialect, bodies) in loads.items()
        if await send_request(http, proxy, dialect, next(bodies))
    ]
    samples = defaultdict(list)
    for _ in range(rounds + 1):
        for name in random.sample(supported, len(supported)):
            proxy, dialect, bodies = loads[name]
            sent, before, deadline = 0, proxy.get_cpu_seconds(), time.monotonic() + _SECONDS_PER_SAMPLE
            while not sent or time.monotonic() < deadline:
                assert await send_request(http, proxy, dialect, next(bodies))
                sent += 1
            await asyncio.sleep(_GROUP_COMMIT_SECONDS)
            samples[name].append((proxy.get_cpu_seconds() - before) * 1000 / sent)
    return {name: samples[name][1:] for name in supported}


def compute_median_ratio(samples, others):
    """Compute the ratio per round, because the host's speed drifts."""
    return statistics.median(sample / other for sample, other in zip(samples, others, strict=True))


async def measure_request_cpu(http, proxies, dialect, rounds):
    for title, (size, result_size, turns, reply) in WORKLOADS.items():
        conversation = await Conversation(dialect).extend_history(http, size, result_size, turns)
        loads = {proxy.name: (proxy, dialect, conversation.iter_requests()) for proxy in proxies}
        samples = await measure_cpu_ms(http, loads, reply, rounds)
        foregone, relay = samples["foregone"], samples["relay"]
        spread = sorted(sample / other for sample, other in zip(foregone, relay, strict=True))
        print(
            f"{dialect}, {title}: {compute_median_ratio(foregone, relay):.2f}x the relay"
            f" (rounds: {spread[0]:.2f} to {spread[-1]:.2f})"
        )
        for name, peer_samples in samples.items():
            print(
                f"  {name:12}{statistics.median(peer_samples):8.2f} ms"
                f"{compute_median_ratio(peer_samples, foregone):8.2f}x Foregone"
            )


async def measure_history_types(http, dialect, rounds):
    """A rewritten history has a new first result in every request, so that it misses the prefix cache."""
    loads = {}
    for proxy, reply in ((FOREGONE, "plan"), (FOREGONE, "call"), (TRIMMING, "plan"), (PASSTHROUGH, "call")):
        conversation = await Conversation(dialect, proxy).extend_history(
            http, 2 * MB, 800 if proxy is FOREGONE else 4 * KB, reply
        )
        name = f"{proxy.name}, {conversation.plans} plans"
        loads[name] = proxy, dialect, conversation.iter_requests()
        if proxy is FOREGONE:
            rewritten = (
                body.replace(b"stderr", b"%d" % index, 1) for index, body in enumerate(conversation.iter_requests())
            )
            loads[f"{name}, rewritten"] = proxy, dialect, rewritten
    samples = await measure_cpu_ms(
        http, loads | {"relay": (RELAY, dialect, conversation.iter_requests())}, "call", rounds
    )
    relay = samples.pop("relay")
    for name, foregone in samples.items():
        print(f"{dialect}, 2 MB, {name}: {compute_median_ratio(foregone, relay):.2f}x the relay")


async def measure_substitution(http, dialect):
    """Measure wall time, because the durable write waits for the disk."""
    conversation = await Conversation(dialect).extend_history(http, 180 * KB, 2 * KB)
    served, relayed = [], []
    for turn in range(90):
        body = conversation.encode_body()
        started = time.perf_counter()
        stream = await conversation.post_body(http, body)
        answered = time.perf_counter()
        await send_request(http, RELAY, dialect, body)
        if turn % 3:
            served.append(answered - started)
            relayed.append(time.perf_counter() - answered)
        conversation.append_turn(stream, 100)
    foregone, relay = statistics.median(served) * 1000, statistics.median(relayed) * 1000
    print(
        f"{dialect}, a substitution at 200 KB: {foregone:.2f} ms,"
        f" {foregone / relay:.2f}x the relay's round trip of {relay:.2f}"
    )


async def measure_stream_memory(http, count=500):
    """Fifty conversations fill the history cache, and one does not."""
    for conversations in (1, 50):
        bodies = [
            (await Conversation("chat").extend_history(http, 200 * KB, 8 * KB)).iter_requests()
            for _ in range(conversations)
        ]
        await choose_reply(http, "slow")
        for proxy in (RELAY, FOREGONE):
            url, headers = proxy.url + PATHS["chat"], proxy.build_headers("chat")
            async with AsyncExitStack() as streams:
                for index in range(count):
                    await streams.enter_async_context(
                        http.post(url, data=next(bodies[index % conversations]), headers=headers)
                    )
                print(f"{proxy.name}, {count} open streams of {conversations} x 200 KB: {proxy.describe_memory()}")


async def measure_stall(http, rounds):
    """Measure the maximum /healthz latency during an uncached request with a 20 MB history of plans."""
    conversation = await Conversation("chat").extend_history(http, 200 * KB, 4 * KB)
    conversation.history[1:] *= 100
    stalls = defaultdict(list)
    for index in range(rounds):
        body = conversation.encode_body().replace(b"stderr", b"%d" % index, 1)
        for proxy in (RELAY, FOREGONE):
            stalls[proxy.name].append(await _measure_max_latency_ms(http, proxy, body))
    for name, latencies in stalls.items():
        print(
            f"{name}, stall beside a 20 MB request: {statistics.median(latencies):.0f} ms"
            f" (at most {max(latencies):.0f})"
        )


async def _measure_max_latency_ms(http, proxy, body):
    large, latencies = asyncio.create_task(send_request(http, proxy, "chat", body)), []
    while not large.done():
        started = time.perf_counter()
        (await http.get(f"{proxy.url}/healthz")).release()
        latencies.append(time.perf_counter() - started)
    assert large.result()
    return max(latencies) * 1000
