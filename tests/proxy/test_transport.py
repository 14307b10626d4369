"""HTTP on both sides of the proxy, against providers that misbehave."""

import asyncio
import gzip
import json
import socket
import zlib
from compression import zstd

import httpx2
import pytest
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.relay.bodies import MAX_BODY_BYTES
from proxy.state.settings import Settings
from proxy.system.errors import ProxyError
from proxy.upstream.client import Upstream
from proxy.upstream.stream import RESEND_WINDOW_SECONDS
from tests.support.agent import result
from tests.support.proxy_fixture import DONE, bash, step
from tests.support.raw import (
    JSON_HARNESS,
    PATHS,
    Recorder,
    build_chunk,
    build_first_request,
    create_private_ca,
    create_stream_handler,
    encode_sse,
    parse_events,
)

CALL = build_chunk({"tool_calls": [{"id": "k", "function": {"name": "bash", "arguments": bash("a", step("b")).text}}]})


async def post_request(proxy, dialect="chat", headers=None, **options):
    body = {} if "content" in options else {"json": build_first_request(dialect, **options)}
    content = {"content": options["content"]} if "content" in options else {}
    return await proxy.http.post(proxy.url + PATHS[dialect], headers=JSON_HARNESS | (headers or {}), **body, **content)


def open_stream(proxy, **fields):
    return proxy.http.stream(
        "POST", proxy.url + PATHS["chat"], json=build_first_request("chat", **fields), headers=JSON_HARNESS
    )


# Passing through


@pytest.mark.parametrize(
    ("dialect", "fields", "headers", "mode"),
    [
        ("chat", {}, {}, "unrecognised"),
        ("messages", {}, {}, "unrecognised"),
        ("chat", {"n": 2}, JSON_HARNESS, "not-understood"),
        ("chat", {"messages": 7}, JSON_HARNESS, "not-understood"),
        ("chat", {"tools": []}, JSON_HARNESS, "no-tools"),
        ("chat", {}, JSON_HARNESS | {"content-encoding": "unheard-of"}, "not-understood"),
        ("responses", {"store": True}, JSON_HARNESS, "server-state"),
        ("responses", {"previous_response_id": "resp_1"}, JSON_HARNESS, "server-state"),
        ("responses", {"conversation": "conv_1"}, JSON_HARNESS, "server-state"),
        ("responses", {"tools": [{"type": "custom", "name": "exec"}]}, {"x-foregone-harness": "codex"}, "code-mode"),
    ],
)
async def test_a_request_without_planning_is_forwarded_byte_for_byte(proxy, dialect, fields, headers, mode):
    reply = encode_sse(CALL, build_chunk(finish="tool_calls"), "[DONE]").replace(b"\n", b"\r\n")
    await proxy.start_with(provider := Recorder(reply, headers={"Content-Type": "text/event-stream"}))
    body = json.dumps(build_first_request(dialect, **fields), indent=3).encode()

    assert (await proxy.http.post(proxy.url + PATHS[dialect], content=body, headers=headers)).content == reply
    assert provider.bodies == [body]
    assert [payload["mode"] for payload in await proxy.records("call/completed")] == [mode]


async def test_other_routes_and_redirects_are_forwarded_unchanged(proxy):
    headers = {"Location": "/elsewhere", "Content-Encoding": "gzip", "Set-Cookie": "a=b"}
    await proxy.start_with(provider := Recorder(gzip.compress(b"moved"), 307, headers))
    for _ in range(2):
        reply = await proxy.http.put(f"{proxy.url}/v1/files/a%2Fb?x=%20+&y", content=b"\xff not JSON")
        proxy.http.cookies.clear()

    assert (reply.status_code, reply.content, reply.headers["location"]) == (307, b"moved", "/elsewhere")
    assert [request.raw_path for request in provider.requests] == ["/v1/files/a%2Fb?x=%20+&y"] * 2
    assert provider.bodies[0] == b"\xff not JSON"
    assert "Cookie" not in provider.requests[1].headers


@pytest.mark.parametrize(
    ("base", "path", "expected"),
    [
        ("/v1", "/v1/chat/completions", "/v1/chat/completions"),
        ("/v1/", "/chat/completions", "/v1/chat/completions"),
        ("", "/v1/messages?beta=true", "/v1/messages?beta=true"),
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("", "/v1/chat/completions", "/v1/chat/completions"),
        ("/api", "/v1/chat/completions", "/api/v1/chat/completions"),
        ("/v1beta/openai", "/v1/chat/completions", "/v1beta/openai/chat/completions"),
        ("/backend-api/codex", "/responses", "/backend-api/codex/responses"),
        (
            "",
            "/openai/deployments/d/chat/completions?api-version=1",
            "/openai/deployments/d/chat/completions?api-version=1",
        ),
        ("/openai/v1?api-version=2", "/v1/responses?a=b", "/openai/v1/responses?api-version=2&a=b"),
    ],
)
async def test_the_path_is_appended_and_auth_headers_are_forwarded(proxy, base, path, expected):
    await proxy.start_with(provider := Recorder())
    await proxy.restart(upstream=proxy.upstream.removesuffix("/v1") + base)
    auth_headers = {
        "authorization": "Bearer oauth",
        "api-key": "k",
        "anthropic-beta": "oauth-1",
        "chatgpt-account-id": "7",
    }
    await proxy.http.post(proxy.url + path, json=build_first_request("chat"), headers=auth_headers | JSON_HARNESS)

    (request,) = provider.requests
    assert request.raw_path == expected
    assert {name: request.headers[name] for name in auth_headers} == auth_headers
    assert "x-foregone-harness" not in request.headers


@pytest.mark.parametrize("status", [401, 429, 500, 529])
async def test_errors_are_relayed_unchanged(proxy, dialect, status):
    headers = {"Content-Type": "text/html; charset=latin-1", "Retry-After": "7", "x-long": "x" * 20_000}
    await proxy.start_with(provider := Recorder(b"<h1>caf\xe9</h1>", status, headers))
    reply = await post_request(proxy, dialect)
    assert (reply.status_code, reply.content, len(provider.bodies)) == (status, b"<h1>caf\xe9</h1>", 1)
    assert {name: reply.headers[name] for name in headers} == headers


async def test_values_survive_exactly(proxy, dialect):
    arguments = '{"command":"a","n":36893488147419103233,"then":[{"tool":"bash","args":{"command":"b\\ud83d"}}]}'
    await proxy.start_with(provider := Recorder())
    exact = b'"seed":36893488147419103233,"x":1e999,"y":0.10000000000000000001,"z":"tail \\ud83d"}'
    await post_request(proxy, dialect, content=json.dumps(build_first_request(dialect)).encode()[:-1] + b"," + exact)
    assert exact[:-1] in provider.bodies[0]
    assert b'"then"' in provider.bodies[0]

    await proxy.start_with(
        create_stream_handler(
            encode_sse(
                build_chunk({"tool_calls": [{"id": "k", "function": {"name": "bash", "arguments": arguments}}]}),
                "[DONE]",
            )
        )
    )
    (event,) = parse_events((await post_request(proxy)).content)
    assert (
        event["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"]
        == '{"command":"a","n":36893488147419103233}'
    )


async def test_a_lone_surrogate_in_a_result_is_signed_and_folded(proxy, dialect):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))]), DONE])
    agent = proxy.agent(dialect)
    await agent.act(result(0, "tail \ud83d"))
    assert [turn.commands for turn in await agent.finish()] == [["b"], []]


async def test_large_arguments_and_results_are_forwarded(proxy):
    arguments = {"command": "x" * 3 * 1024**2, "then": [step("b")]}
    call = build_chunk({"tool_calls": [{"id": "k", "function": {"name": "bash", "arguments": json.dumps(arguments)}}]})
    await proxy.start_with(create_stream_handler(encode_sse(call, build_chunk(finish="tool_calls"))))
    reply = await post_request(proxy, messages=[{"role": "user", "content": "y" * 900_000}])
    assert len(reply.content) > 3 * 1024**2
    assert len(await proxy.records("plan/stored")) == 1

    await proxy.start([ScriptedTurn(calls=[ToolCall("bash", {"command": "a", "then": [step("b")]})]), DONE])
    agent = proxy.agent()
    await agent.act(result(0, "y" * 5 * 1024**2))
    assert [turn.commands for turn in await agent.finish()] == [["b"], []]


# Bad requests


@pytest.mark.parametrize("encode", [gzip.compress, zstd.compress, zlib.compress])
async def test_a_compressed_request_is_planned_on(proxy, encode):
    name = {gzip.compress: "gzip", zstd.compress: "zstd", zlib.compress: "deflate"}[encode]
    await proxy.start([DONE])
    body = encode(json.dumps(build_first_request("chat")).encode())
    assert (await post_request(proxy, headers={"content-encoding": name}, content=body)).status_code == 200
    assert "then" in proxy.provider.requests[0].tools["bash"]["properties"]
    assert "Content-Encoding" not in proxy.provider.requests[0].headers


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"{nope", {}, 400, "not valid JSON"),
        (b"", {}, 400, "not valid JSON"),
        (b'{"a":NaN}', {}, 400, "not valid JSON"),
        (b'{"a":"\xff"}', {}, 400, "not valid JSON"),
        (b"[]", {}, 400, "must be a JSON object"),
        (b'{"a":' + b"[" * 200_000, {}, 400, "nested too deeply"),
        (b"nope", {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (zstd.compress(b"{}")[:-1], {"content-encoding": "zstd"}, 400, "not valid zstd"),
        (zstd.compress(b" " * (MAX_BODY_BYTES + 1)), {"content-encoding": "zstd"}, 413, "128 MiB"),
        (
            json.dumps(build_first_request("chat") | {"input": []}).encode(),
            {"x-foregone-harness": "nope"},
            400,
            "must be one of",
        ),
        (b"{}", {"origin": "https://example.com"}, 403, "web page"),
        (b"{}", {"sec-fetch-site": "cross-site"}, 403, "web page"),
        (b"{}", {"host": "example.com", "user-agent": "Mozilla/5.0"}, 403, "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_an_error_in_its_dialects_shape(proxy, dialect, body, headers, status, cause):
    await proxy.start_with(provider := Recorder())
    reply = await post_request(proxy, dialect, headers, content=body)
    assert (reply.status_code, provider.bodies) == (status, [])
    assert cause in reply.json()["error"]["message"]
    assert reply.json().get("type") == ("error" if dialect == "messages" else None)


async def test_a_body_declared_too_large_is_refused_before_it_is_sent(proxy):
    await proxy.start_with(Recorder())
    reader, writer = await asyncio.open_connection(*proxy.url.removeprefix("http://").split(":"))
    writer.write(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000000\r\n\r\n")
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_a_websocket_upgrade_gets_426(proxy):
    await proxy.start_with(Recorder())
    reply = await proxy.http.get(f"{proxy.url}/v1/responses", headers={"Upgrade": "websocket", "Connection": "Upgrade"})
    assert reply.status_code == 426


# Streams


@pytest.mark.parametrize("channel", ["auto", "text"])
async def test_text_is_forwarded_before_the_next_chunk_arrives(proxy, channel):
    text_received = asyncio.Event()
    thinking, text = build_chunk({"reasoning_content": "Hm"}), build_chunk({"content": "Hello"})
    await proxy.start_with(
        create_stream_handler(encode_sse(thinking, text), text_received, encode_sse(CALL, "[DONE]")), channel=channel
    )
    async with open_stream(proxy) as reply:
        async for line in reply.aiter_lines():
            if "Hello" in line:
                text_received.set()
    assert len(await proxy.records("plan/stored")) == 1


@pytest.mark.parametrize("end", ["clean", "reset"])
async def test_a_broken_stream_reaches_the_harness_as_broken_and_stores_no_plan(proxy, end):
    await proxy.start_with(create_stream_handler(encode_sse(build_chunk({"content": "Hi"}), CALL), end=end))
    with pytest.raises(httpx2.RemoteProtocolError):
        await post_request(proxy)
    assert await proxy.records("plan/stored") == []
    assert [payload["error"] for payload in await proxy.records("call/completed")] == ["broken-reply"]


@pytest.mark.parametrize("end", ["clean", "reset"])
async def test_a_finish_reason_without_done_completes_the_turn(proxy, end):
    await proxy.start_with(create_stream_handler(encode_sse(CALL, build_chunk(finish="tool_calls")), end=end))
    assert len(parse_events((await post_request(proxy)).content)) == 2
    assert len(await proxy.records("plan/stored")) == 1


async def test_a_turn_truncated_by_the_token_limit_runs_no_step(proxy):
    await proxy.start_with(create_stream_handler(encode_sse(CALL, build_chunk(finish="length"), "[DONE]")))
    await post_request(proxy)
    assert [payload["reason"] for payload in await proxy.records("plan/rejected")] == ["cut-short"]


@pytest.mark.parametrize("headers", [{"Content-Type": "application/json"}, {"Content-Encoding": "gzip"}])
async def test_the_plan_is_stripped_from_a_mislabelled_or_compressed_stream(proxy, headers):
    stream = encode_sse(CALL, "[DONE]")
    body = gzip.compress(stream) if "Content-Encoding" in headers else stream
    await proxy.start_with(Recorder(body, headers={"Content-Type": "text/event-stream"} | headers))
    assert b"then" not in (await post_request(proxy)).content
    assert len(await proxy.records("plan/stored")) == 1


# Connections


async def test_a_provider_that_is_down_gives_a_502_that_names_the_cause(proxy, dialect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        proxy.upstream = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        await proxy.restart()
        reply = await post_request(proxy, dialect)
    assert reply.status_code == 502
    assert "Connection refused" in reply.json()["error"]["message"]


@pytest.mark.parametrize(("reset_at", "statuses", "received"), [(2, [200, 200], 3), (1, [502, 200], 2)])
async def test_a_request_is_resent_only_when_a_reused_connection_is_reset(proxy, reset_at, statuses, received):
    recorder = Recorder()

    async def provider(request):
        reply = await recorder(request)
        if len(recorder.bodies) == reset_at:
            request.transport.abort()
        return reply

    await proxy.start_with(provider)
    assert [(await post_request(proxy, stream=False)).status_code for _ in range(2)] == statuses
    assert len(recorder.bodies) == received


@pytest.mark.parametrize("close_method", ["abort", "close"])
@pytest.mark.parametrize(
    ("delay", "expected_events"),
    [(0, ["request", "resend", "request", 200]), (2 * RESEND_WINDOW_SECONDS, ["request", 502])],
    ids=["immediate", "after-processing"],
)
async def test_only_an_immediate_disconnect_causes_a_resend(proxy, close_method, delay, expected_events):
    events, connections = [], []

    async def provider(request):
        await request.read()
        events.append("request")
        if request.protocol in connections:
            await asyncio.sleep(delay)
            getattr(request.transport, close_method)()
        connections.append(request.protocol)
        return web.Response()

    await proxy.start_with(provider)
    async with Upstream(Settings(upstream=proxy.upstream)) as upstream:
        for _ in range(2):
            sending = upstream.send("POST", URL("/x"), CIMultiDict(), b"{}", True, lambda: events.append("resend"))
            try:
                async with await sending as stream:
                    events.append(stream.response.status)
            except ProxyError as error:
                events.append(error.status)
    assert events == ["request", 200, *expected_events]


async def test_more_than_a_hundred_requests_can_wait_at_once(proxy, aiohttp_client):
    barrier = asyncio.Barrier(130)

    async def provider(request):
        await barrier.wait()
        return web.json_response({})

    await proxy.start_with(provider)
    async with httpx2.AsyncClient(limits=httpx2.Limits(), verify=False, trust_env=False, timeout=60) as proxy.http:
        replies = await asyncio.gather(*(post_request(proxy) for _ in range(130)))
    assert {reply.status_code for reply in replies} == {200}


async def test_idle_timeout_applies_to_an_idle_stream_but_not_to_a_slow_one(proxy):
    async def provider(request):
        pings = (await request.json())["pings"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(15):
            await asyncio.sleep(0.1)
            await response.write(b": ping\n\n" * pings)
        await response.write(encode_sse("[DONE]"))
        return response

    await proxy.start_with(provider, idle_timeout=1)
    assert (await post_request(proxy, pings=1)).content.count(b"ping") == 15
    with pytest.raises(httpx2.RemoteProtocolError):
        await post_request(proxy, pings=0)


async def test_a_provider_that_never_responds_causes_504(proxy):
    async def provider(request):
        await asyncio.Event().wait()

    await proxy.start_with(provider, idle_timeout=0.3)
    reply = await post_request(proxy)
    assert (reply.status_code, "idle_timeout" in reply.json()["error"]["message"]) == (504, True)


@pytest.mark.parametrize("sends_headers", [False, True])
async def test_the_upstream_connection_closes_when_the_harness_disconnects(proxy, sends_headers):
    arrived, disconnected = asyncio.Event(), asyncio.Event()

    async def provider(request):
        if sends_headers:
            await web.StreamResponse().prepare(request)
        arrived.set()
        try:
            await asyncio.Event().wait()
        finally:
            disconnected.set()

    await proxy.start_with(provider)
    request_task = asyncio.create_task(post_request(proxy))
    await arrived.wait()
    request_task.cancel()
    await asyncio.wait_for(disconnected.wait(), 20)
    assert [payload["error"] for payload in await proxy.records("call/completed")] == ["client-left"]


async def test_an_https_provider_with_a_private_ca(proxy, tmp_path):
    ca_file, context = create_private_ca(tmp_path, "127.0.0.1")
    await proxy.start_with(Recorder(), tls=context)
    assert "ca_file" in (await post_request(proxy)).json()["error"]["message"]
    await proxy.restart(ca_file=ca_file)
    assert (await post_request(proxy)).status_code == 200


async def test_an_https_provider_behind_a_corporate_proxy(proxy, tmp_path, monkeypatch):
    ca_file, context = create_private_ca(tmp_path, "provider.test")
    await proxy.start_with(provider := Recorder(), tls=context)
    port, tunnels = httpx2.URL(proxy.upstream).port, []

    async def copy_stream(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append(await reader.readuntil(b"\r\n\r\n"))
        provider_reader, provider_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(
            copy_stream(reader, provider_writer), copy_stream(provider_reader, writer), return_exceptions=True
        )

    http_proxy = await asyncio.start_server(tunnel, "127.0.0.1")
    proxy.callback(http_proxy.close)
    monkeypatch.setenv("https_proxy", f"http://user:pass@127.0.0.1:{http_proxy.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "elsewhere.test")
    await proxy.restart(upstream="https://provider.test/v1", ca_file=ca_file)

    assert (await post_request(proxy)).status_code == 200
    assert tunnels[0].startswith(b"CONNECT provider.test:443")
    assert b"Basic dXNlcjpwYXNz" in tunnels[0]
    assert "Proxy-Authorization" not in provider.requests[0].headers
