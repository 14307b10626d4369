"""Scenarios of slow clients, and of providers that stall or reset the connection."""

import asyncio
from collections import Counter

import aiohttp
from aiohttp import web

from bench.faults.agents import get_footprint, stop_proxy
from tests.support.raw import JSON_HARNESS, PATHS, build_chunk, build_first_request, create_stream_handler, encode_sse
from tests.support.waiting import wait_until

_TEXT = encode_sse(build_chunk({"content": "word " * 2000}))
_END = encode_sse(build_chunk({}, "stop"), "[DONE]")


def post_request(deployment, serve, query=""):
    url = f"{serve.url}{PATHS['chat']}?{query}"
    return deployment.session.post(url, json=build_first_request("chat"), headers=JSON_HARNESS)


async def run_slow_clients(deployment, clients=20, mib=50, seconds=5):
    """Some clients read nothing of long replies for longer than idle_timeout, and others stall mid-request."""
    chunk_count = mib * 2**20 // len(_TEXT)
    long, short = create_stream_handler(*[_TEXT] * chunk_count, _END), create_stream_handler(_END)
    await deployment.start_provider_with(lambda request: (long if request.query_string else short)(request))
    serve = await deployment.serve(idle_timeout=seconds / 2)
    before = get_footprint(serve)
    for _ in range(clients):
        _, writer = await asyncio.open_connection("127.0.0.1", serve.settings["port"])
        writer.write(f"POST {PATHS['chat']} HTTP/1.1\r\nHost: x\r\nContent-Length: 100000000\r\n\r\n{{".encode())
        deployment.callback(writer.close)
    replies = [await post_request(deployment, serve, "long") for _ in range(clients)]
    await asyncio.sleep(seconds)
    during = get_footprint(serve)
    async with post_request(deployment, serve) as other:
        assert (await other.read()).endswith(b"[DONE]\n\n")
    late_body = await replies[0].read()
    assert late_body.count(b"word ") == chunk_count * 2000 and late_body.endswith(b"[DONE]\n\n")
    for reply in replies:
        reply.close()
    return {"unread_mib": clients * mib, "mib_before": before["mib"], "mib_during": during["mib"]}


async def _stall(request):
    await asyncio.Event().wait()


async def _reset(request):
    request.transport.abort()
    return web.Response()


# Each fault's handler, and the outcome that the agent must observe.
_FAULTS = {
    "stalls-at-once": (_stall, 504),
    "resets-at-once": (_reset, 502),
    "stalls-midway": (create_stream_handler(_TEXT, asyncio.Event()), "truncated"),
    "resets-midway": (create_stream_handler(_TEXT, end="reset"), "truncated"),
}


async def run_failing_provider(deployment, each=100):
    await deployment.start_provider_with(lambda request: _FAULTS[request.query_string][0](request))
    serve = await deployment.serve(idle_timeout=1)

    async def get_outcome(fault):
        try:
            async with post_request(deployment, serve, fault) as reply:
                assert b"Foregone: the provider at" in await reply.read()
                return reply.status
        except aiohttp.ClientPayloadError:
            return "truncated"

    await asyncio.sleep(0.5)
    before = get_footprint(serve)["files"]
    for fault, (_, expected) in _FAULTS.items():
        assert set(await asyncio.gather(*(get_outcome(fault) for _ in range(each)))) == {expected}, fault
    await deployment.session.close()
    # The store's readers open their files at first use.
    await wait_until(lambda: get_footprint(serve)["files"] <= before + 12)
    after = get_footprint(serve)["files"]
    await stop_proxy(serve)
    errors = Counter(call["error"] for call in serve.read_records("call/completed"))
    assert errors == {"unreachable": 2 * each, "broken-reply": 2 * each}
    return {"recorded": errors, "files_before": before, "files_after": after}
