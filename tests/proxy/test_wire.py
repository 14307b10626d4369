"""The bytes of HTTP itself, with raw sockets on either side of the proxy."""

import asyncio
import gc
import gzip
import json
import socket
import struct
import sys
import time
import traceback

import httpx2
import pytest
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from proxy.relay.bodies import read_all
from proxy.state.settings import Settings
from proxy.system.errors import UsageError
from proxy.upstream.client import Upstream
from tests.support.raw import (
    JSON_HARNESS,
    PATHS,
    Recorder,
    build_chunk,
    build_first_request,
    create_private_ca,
    create_stream_handler,
    encode_sse,
)
from tests.support.waiting import wait_until

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


async def start_raw_server(proxy, *replies, tls=None):
    """A server that answers each request's head with the next reply. An empty one closes the connection."""
    request_heads, replies = [], list(replies)

    async def serve(reader, writer):
        while replies and replies[0]:
            request_heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(replies.pop(0))
        if replies:
            replies.pop(0)
            writer.close()
        proxy.callback(writer.close)

    server = await asyncio.start_server(serve, "127.0.0.1", ssl=tls)
    proxy.callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}", request_heads


async def start_with_raw_replies(proxy, *replies, scheme="http"):
    ca_file, tls = create_private_ca(proxy.state_dir.parent, "127.0.0.1") if scheme == "https" else (None, None)
    address, request_heads = await start_raw_server(proxy, *replies, tls=tls)
    proxy.upstream = f"{scheme}://{address}"
    await proxy.restart(ca_file=ca_file)
    return request_heads


async def send_raw_request(proxy, line, body=b""):
    reader, writer = await asyncio.open_connection(*proxy.url.removeprefix("http://").split(":"))
    proxy.callback(writer.close)
    headers = f"Host: localhost\r\nx-foregone-harness: json\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{line}\r\n{headers}\r\n\r\n".encode() + body)
    return reader


async def test_the_provider_gets_the_harnesss_headers_and_no_others(proxy):
    request_heads = await start_with_raw_replies(proxy, OK)
    await (await send_raw_request(proxy, "GET /v1/models?a=%20 HTTP/1.1")).read()
    assert request_heads == [f"GET /v1/models?a=%20 HTTP/1.1\r\nHost: {proxy.upstream[7:]}\r\n\r\n".encode()]


@pytest.mark.parametrize("target", ["*", "*@{other}/"])
async def test_a_target_that_is_not_a_path_is_rejected(proxy, target):
    other, other_request_heads = await start_raw_server(proxy, OK)
    request_heads = await start_with_raw_replies(proxy, OK)
    status = await (await send_raw_request(proxy, f"OPTIONS {target.format(other=other)} HTTP/1.1")).readline()
    assert (other_request_heads, request_heads, status.split()[1]) == ([], [], b"400")


async def test_interim_responses_and_those_without_a_body_leave_the_connection_reusable(proxy):
    hints, head = b"HTTP/1.1 103 Early Hints\r\n\r\n", OK.removesuffix(b"{}")
    await start_with_raw_replies(proxy, hints + OK, head, b"HTTP/1.1 204 No Content\r\n\r\n", OK)
    replies = [await proxy.http.request(method, proxy.url + "/x") for method in ("GET", "HEAD", "DELETE", "GET")]
    assert [(reply.status_code, reply.text) for reply in replies] == [
        (200, "{}"),
        (200, ""),
        (204, ""),
        (200, "{}"),
    ]
    assert replies[1].headers["content-length"] == "2"


async def test_a_stream_may_end_with_its_connection(proxy):
    stream = encode_sse(build_chunk({"content": "Hi"}), build_chunk(finish="stop"))
    await start_with_raw_replies(proxy, b"HTTP/1.0 200 OK\r\n\r\n" + stream, b"")
    assert (await proxy.http.post(proxy.url + PATHS["chat"], json=build_first_request("chat"))).content == stream


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_long_compressed_stream_arrives_complete_although_the_provider_closes_at_once(proxy, scheme):
    stream = encode_sse(*(build_chunk({"content": f"{number} " * 2000}) for number in range(1500)), "[DONE]")
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
    await start_with_raw_replies(proxy, head + gzip.compress(stream), b"", scheme=scheme)
    assert (await proxy.http.post(proxy.url + PATHS["chat"], json=build_first_request("chat"))).content == stream


async def test_an_invalid_chunk_size_aborts_the_stream(proxy):
    event, has_started = encode_sse(build_chunk({"content": "Hi"})), asyncio.Event()

    async def provider(request):
        await request.read()
        request.transport.write(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(event), event)
        )
        await has_started.wait()
        request.transport.write(b"zz\r\n")
        await asyncio.Event().wait()

    await proxy.start_with(provider)
    async with proxy.http.stream("POST", proxy.url + PATHS["chat"], json=build_first_request("chat")) as reply:
        has_started.set()
        with pytest.raises(httpx2.RemoteProtocolError):
            await reply.aread()


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_body_that_ends_with_a_reset_is_incomplete(proxy, scheme):
    has_started = asyncio.Event()

    async def provider(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nthe first half")
        await has_started.wait()
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()

    ca_file, tls = create_private_ca(proxy.state_dir.parent, "127.0.0.1") if scheme == "https" else (None, None)
    async with await asyncio.start_server(provider, "127.0.0.1", ssl=tls) as server:
        proxy.upstream = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await proxy.restart(ca_file=ca_file)
        async with proxy.http.stream("GET", proxy.url + "/v1/files/a/content") as reply:
            has_started.set()
            with pytest.raises(httpx2.RemoteProtocolError):
                await reply.aread()


async def test_a_reply_that_is_not_http_gives_a_502(proxy):
    await start_with_raw_replies(proxy, b"SSH-2.0-OpenSSH\r\n\r\n")
    reply = await proxy.http.post(proxy.url + PATHS["chat"], json=build_first_request("chat"))
    assert (reply.status_code, "not valid HTTP" in reply.text) == (502, True)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_rejection_before_the_body_is_read_arrives_and_its_connection_is_not_reused(proxy, scheme):
    request_heads = await start_with_raw_replies(proxy, OK.replace(b"200 OK", b"413 Too Large"), OK, scheme=scheme)
    replies = [await proxy.http.post(proxy.url + "/x", content=b"x" * size) for size in (30 * 1024**2, 1)]
    assert [reply.status_code for reply in replies] == [413, 200]
    assert request_heads[1].startswith(b"POST /x ")


async def test_an_http_1_0_harness_gets_a_stream_without_chunked_encoding(proxy):
    stream = encode_sse(build_chunk({"content": "Hi"}), build_chunk(finish="stop"), "[DONE]")
    await proxy.start_with(create_stream_handler(stream[:20], stream[20:90], stream[90:], end="reset"))
    reader = await send_raw_request(
        proxy, "POST /v1/chat/completions HTTP/1.0", json.dumps(build_first_request("chat")).encode()
    )
    assert (await reader.read()).partition(b"\r\n\r\n")[2] == stream


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_a_harness_that_pauses_gets_all_of_a_long_stream_in_order(proxy, encoding):
    stream = encode_sse(*(build_chunk({"content": f"{number} " * 2000}) for number in range(3000)), "[DONE]")
    body = gzip.compress(stream, 1) if encoding == "gzip" else stream
    headers = {"Content-Type": "text/event-stream", "Content-Encoding": encoding}
    await proxy.start_with(Recorder(body, headers=headers), idle_timeout=0.5)
    url = proxy.url + PATHS["chat"]
    async with proxy.http.stream("POST", url, json=build_first_request("chat"), headers=JSON_HARNESS) as reply:
        await asyncio.sleep(1)
        assert await reply.aread() == stream


async def read_after_delay(upstream):
    async with await upstream.send("GET", URL("/x"), CIMultiDict(), b"", True) as exchange:
        await asyncio.sleep(0.2)
        return await read_all(exchange.readany)


@pytest.mark.parametrize("size", [300_000, 450_000, 600_000, 2_000_000])
async def test_a_provider_that_closes_while_reading_is_paused_loses_nothing(proxy, size):
    """Without TLS close_notify, as many servers close."""
    ca_file, tls = create_private_ca(proxy.state_dir.parent, "127.0.0.1")

    def serve():
        with tls.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.recv(9999)
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for _ in range(size // 50_000):
                connection.sendall(bytes(50_000))
                time.sleep(0.002)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with Upstream(
            Settings(upstream=f"https://127.0.0.1:{listener.getsockname()[1]}", ca_file=ca_file)
        ) as upstream:
            _, body = await asyncio.gather(asyncio.to_thread(serve), read_after_delay(upstream))
    assert len(body) == size


async def test_a_connection_is_reused_after_a_reply_that_filled_the_buffer(proxy):
    provider = Recorder(bytes(300_000))
    await proxy.start_with(provider)
    async with Upstream(Settings(upstream=proxy.upstream)) as upstream:
        assert [len(await read_after_delay(upstream)) for _ in range(2)] == [300_000] * 2
    assert provider.requests[0].protocol is provider.requests[1].protocol


@pytest.mark.parametrize("start", [b"HTTP/1.1 102 Processing\r\n\r\n", b"HTTP/1.1 200 OK\r\nCont"])
async def test_a_request_is_not_resent_once_the_provider_has_started_to_respond(proxy, start):
    request_heads = await start_with_raw_replies(proxy, OK, start, b"", OK)
    assert [(await proxy.http.get(proxy.url + "/x")).status_code for _ in range(2)] == [200, 502]
    assert len(request_heads) == 2


async def test_a_resent_request_is_freed_without_the_garbage_collector(proxy):
    async def provider(request):
        await request.read()
        if request.protocol in used:
            request.transport.abort()
        used.append(request.protocol)
        return web.Response()

    used, body = [], bytes(1000)
    await proxy.start_with(provider)
    references = sys.getrefcount(body)
    gc.disable()
    proxy.callback(gc.enable)
    async with Upstream(Settings(upstream=proxy.upstream)) as upstream:
        for _ in range(2):
            async with await upstream.send("POST", URL("/x"), CIMultiDict(), body, True) as exchange:
                assert exchange.response.status == 200
        assert (len(used), sys.getrefcount(body)) == (3, references)


async def test_a_plain_provider_behind_a_corporate_proxy(proxy, monkeypatch):
    address, request_heads = await start_raw_server(proxy, OK, OK)
    monkeypatch.setenv("http_proxy", f"user:pass@{address}")
    monkeypatch.setenv("no_proxy", "elsewhere.test")
    proxy.upstream = "http://provider.test:81/v1"
    await proxy.restart()
    for _ in range(2):
        assert (await proxy.http.get(proxy.url + "/v1/models")).status_code == 200
    start = b"GET http://provider.test:81/v1/models HTTP/1.1\r\nHost: provider.test:81\r\nProxy-Authorization: Basic "
    assert [head.startswith(start + b"dXNlcjpwYXNz\r\n") for head in request_heads] == [True, True]


async def test_a_corporate_proxy_that_is_not_a_url_is_named_without_its_password(proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://user:hunter#2@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "elsewhere.test")
    proxy.upstream = "https://provider.test/v1"
    with pytest.raises(UsageError, match="https_proxy is not a URL") as error:
        await proxy.restart()
    assert "hunter" not in "".join(traceback.format_exception(error.value))


async def test_bytes_that_follow_a_response_are_never_read_as_the_next_response(proxy):
    unsolicited = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"
    transports = []

    async def provider(request):
        transports.append(request.transport)
        return web.Response(text="own")

    await proxy.start_with(provider)
    await proxy.http.get(proxy.url + "/x")
    transports[0].write(unsolicited)
    await wait_until(transports[0].is_closing)
    assert (await proxy.http.get(proxy.url + "/x")).text == "own"


@pytest.mark.parametrize("encoding", ["br", "gzip", "zstd"])
@pytest.mark.parametrize("body", [b"not what it claims", gzip.compress(b"{}")[:-4]], ids=["other", "cut"])
async def test_a_reply_that_cannot_be_decoded_gives_a_502(proxy, encoding, body):
    await proxy.start_with(Recorder(body, headers={"Content-Encoding": encoding}))
    reply = await proxy.http.post(proxy.url + PATHS["chat"], json=build_first_request("chat", stream=False))
    assert (reply.status_code, "cannot be decoded" in reply.text) == (502, True)
