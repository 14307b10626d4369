"""One `foregone serve` process, from start to stop."""

import asyncio
import json
import socket
import subprocess
import sys

import aiohttp
import psutil
import pytest

from tests.support.raw import (
    JSON_HARNESS,
    PATHS,
    Recorder,
    build_chunk,
    build_first_request,
    create_stream_handler,
    encode_sse,
)
from tests.support.serve import AUTHORIZED, FOREGONE, TOKEN, Serve
from tests.support.waiting import wait_until

UPSTREAM = "http://127.0.0.1:9/v1"
WORKERS = pytest.mark.parametrize("workers", [1, 2])


async def test_the_banner_has_a_working_url_and_no_secret(deployment):
    serve = await deployment.serve()
    turns = await deployment.create_agent(serve).finish()

    assert f"base URL to {serve.url}/v1\n" in serve.stderr
    assert f"foregone panel --state-dir {deployment.state_dir}" in serve.stderr
    assert "Cache renewal is on" in serve.stderr
    assert sum(bool(turn.step) for turn in turns) == 2
    assert serve.stop() == 0
    for secret in (TOKEN, (deployment.state_dir / "secret").read_text().strip()):
        assert secret not in serve.stderr + serve.stdout
    assert [record["event"] for record in serve.read_records()][:: len(serve.read_records()) - 1] == [
        "proxy/started",
        "proxy/stopped",
    ]


async def test_the_admin_port_needs_its_token(deployment):
    serve = await deployment.serve()
    for path in ("/", "/metrics", "/api/status"):
        assert (await deployment.http.get(serve.admin_url + path)).status_code == 401
        assert (await deployment.http.get(serve.admin_url + path, headers=AUTHORIZED)).status_code == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--upstream URL"),
        (["--upstream", "api.example.com"], "upstream: it must be"),
        (["--upstream", UPSTREAM, "--harness", "nobody"], "no profile named nobody"),
        (["--upstream", UPSTREAM, "--workers", "0"], "workers"),
        (["--upstream", UPSTREAM, "--store", "mysql://x"], "postgresql://"),
        (["--upstream", UPSTREAM, "--port", "TAKEN"], "Address already in use"),
        (["--upstream", UPSTREAM, "--admin-port", "TAKEN"], "Address already in use"),
        (["--upstream", UPSTREAM, "--port", "TAKEN", "--workers", "2"], "Address already in use"),
    ],
)
def test_an_invalid_setting_exits_2_and_writes_nothing(tmp_path, flags, message):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as occupied:
        flags = [flag.replace("TAKEN", str(occupied.getsockname()[1])) for flag in flags]
        command = [*FOREGONE, "serve", "--port=0", "--admin-port=0", f"--state-dir={tmp_path}/state", *flags]
        process = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (process.returncode, process.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in process.stderr and "Traceback" not in process.stderr


def is_connection_refused(serve):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(serve.settings["port"]))) != 0


async def open_streams(deployment, serve, count):
    url, request = serve.url + PATHS["chat"], build_first_request("chat")
    return [await deployment.session.post(url, json=request, headers=JSON_HARNESS) for _ in range(count)]


@WORKERS
async def test_sigterm_refuses_new_requests_and_lets_streams_finish(deployment, workers):
    resume = asyncio.Event()
    await deployment.start_provider_with(
        create_stream_handler(
            encode_sse(build_chunk({"content": "a"})),
            resume,
            encode_sse(build_chunk({"content": "z"}, "stop"), "[DONE]"),
        )
    )
    serve = await deployment.serve(workers=workers)
    streams = await open_streams(deployment, serve, 10)
    events = await deployment.session.get(f"{serve.admin_url}/api/events", headers=AUTHORIZED)

    serve.process.terminate()
    await wait_until(lambda: is_connection_refused(serve))
    resume.set()

    assert all([(await stream.read()).endswith(b"[DONE]\n\n") for stream in streams])
    assert (await asyncio.to_thread(serve.process.wait), events.status) == (0, 200)
    assert [call["error"] for call in serve.read_records("call/completed")] == [None] * 10
    assert len(serve.read_records("proxy/stopped")) == workers
    assert '"level"' not in serve.stderr


@WORKERS
async def test_streams_that_exceed_drain_timeout_are_aborted_and_recorded(deployment, workers):
    await deployment.start_provider_with(
        create_stream_handler(encode_sse(build_chunk({"content": "a"})), asyncio.Event())
    )
    serve = await deployment.serve(drain_timeout=0.3, workers=workers)
    streams = await open_streams(deployment, serve, 10)

    assert await asyncio.to_thread(serve.stop) == 0

    for stream in streams:
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
    assert len(serve.read_records("call/completed")) == 10
    assert len(serve.read_records("proxy/stopped")) == workers
    assert serve.run("verify", serve.stdout_path).returncode == 0


async def test_a_request_that_is_still_arriving_at_sigterm_is_answered(deployment):
    await deployment.start_provider_with(Recorder(b'{"choices": []}'))
    serve = await deployment.serve(drain_timeout=4)
    body = json.dumps(build_first_request("chat", stream=False)).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", serve.settings["port"])
    head = f"POST {PATHS['chat']} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode())
    await reader.readuntil(b"100 Continue\r\n\r\n")

    serve.process.terminate()
    await wait_until(lambda: is_connection_refused(serve))
    writer.write(body)

    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    writer.close()


async def test_500_streams_fit_in_130_mib_with_prices_loaded_although_the_open_file_limit_starts_low(deployment):
    await deployment.start_provider_with(
        create_stream_handler(encode_sse(build_chunk({"content": "a"})), asyncio.Event())
    )
    serve = await deployment.serve(command=["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", *FOREGONE, "serve"])

    streams = await open_streams(deployment, serve, 500)

    assert {stream.status for stream in streams} == {200}
    assert psutil.Process(serve.process.pid).memory_info().rss < 130 * 2**20


async def test_serve_imports_no_optional_or_slow_module(deployment):
    serve = await deployment.serve(workers=2, env={"PYTHONPROFILEIMPORTTIME": "1"})
    await deployment.create_agent(serve).finish()
    await deployment.scrape_metrics(serve)

    imported = {line.rpartition("|")[2].strip() for line in serve.stderr.splitlines()}
    assert "aiohttp" in imported
    assert imported & {"scipy", "numpy", "rich.console", "mcp", "psycopg"} == set()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_probe_distinguishes_a_running_proxy_from_a_stopped_one(tmp_path, host):
    def run_probe():
        return subprocess.run([sys.executable, "-m", "proxy.ready"], env=serve.env, capture_output=True, text=True)

    with Serve(UPSTREAM, tmp_path, host=host) as serve:
        assert run_probe().returncode == 0
    assert (run_probe().returncode, "not ready" in run_probe().stderr) == (1, True)
