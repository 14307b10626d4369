"""No prompt, argument, output or credential appears in the log, the metrics, a proxy error, or the store."""

import asyncio
import base64
import json

import psycopg
import pytest

from proxy.demo.scripted import ScriptedTurn, ToolCall
from tests.support.agent import DIALECTS, result
from tests.support.proxy_fixture import DONE, bash, step
from tests.support.raw import JSON_HARNESS, PATHS, build_first_request
from tests.support.serve import TOKEN

CANARY = "canary7Qx9"
CREDENTIALS = {name: f"{CANARY}-{name}" for name in ("authorization", "x-api-key", "api-key", "x-goog-api-key")}
QUERY = f"?key={CANARY}-query"
BAD_REPLIES = [
    "",
    f"{CANARY} is no status line\r\n\r\n",
    f"HTTP/1.1 200 OK\r\n{CANARY} is no header\r\n\r\n",
    f"HTTP/1.1 200 OK\r\nContent-Length: 999\r\nContent-Type: application/json\r\n\r\n{CANARY}",
    f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Type: application/json\r\n\r\n{CANARY}\r\n",
    f"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Type: application/json\r\n\r\n{CANARY}",
    f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {{{CANARY}\n\n",
    f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Type: text/event-stream\r\n\r\n{CANARY}\r\n",
    f'HTTP/1.1 400 Bad\r\n\r\n{{"error": {{"message": "{CANARY} is wrong"}}}}',
    f"HTTP/1.1 401 {CANARY}\r\n\r\nIncorrect key {CANARY}",
    f"HTTP/1.1 500 Oops\r\n\r\n{CANARY}",
]
HEAD = f"POST {PATHS['chat']}{QUERY} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
BAD_REQUESTS = [
    f"POST {PATHS['chat']}{QUERY} HTTP/9\r\n\r\n",
    f"POST {PATHS['chat']}{QUERY} x HTTP/1.1\r\n\r\n",
    f"{HEAD}Authorization : Bearer {CANARY}\r\n\r\n",
    f"{HEAD}Authorization: Bearer {CANARY}\x01\r\n\r\n",
    f"{HEAD}Authorization: Bearer {CANARY}\n\r\n\r\n",
    f"{HEAD}x-api-key: {CANARY * 10_000}\r\n\r\n",
    f"{HEAD}Transfer-Encoding: chunked\r\n\r\n{CANARY}\r\n",
    f'{HEAD}Content-Length: 2\r\n\r\n{{}}{{"prompt": "{CANARY}"}}\r\n\r\n',
    f'{HEAD}Content-Length: 11\r\n\r\n"{CANARY}',
    f"{HEAD}Content-Encoding: gzip\r\nContent-Length: 10\r\n\r\n{CANARY}",
    f"{HEAD}Origin: https://example.com\r\n\r\n",
    f"GET /v1/responses{QUERY} HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: close\r\n\r\n",
]


def assert_no_canary(outputs):
    encodings = [CANARY.encode(), CANARY.encode().hex().encode(), base64.b64encode(CANARY[:9].encode())]
    leaks = {name: data for name, data in outputs.items() if any(encoding in data for encoding in encodings)}
    assert not leaks


async def collect_outputs(deployment, serve):
    outputs = {"metrics": (await deployment.scrape_metrics(serve)).text.encode()}
    # SQLite's write-ahead log is there only while the proxy runs.
    outputs |= {f"{path} (running)": path.read_bytes() for path in deployment.state_dir.rglob("*") if path.is_file()}
    assert await asyncio.to_thread(serve.stop) == 0
    outputs |= {str(path): path.read_bytes() for path in deployment.state_dir.rglob("*") if path.is_file()}
    assert TOKEN not in serve.stdout + serve.stderr
    return outputs | {"stdout": serve.stdout.encode(), "stderr": serve.stderr.encode()}


def dump_tables(store):
    with psycopg.connect(store) as database:
        names = database.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall()
        return {name: repr(database.execute(f"SELECT * FROM {name}").fetchall()).encode() for (name,) in names}


async def test_conversations_store_nothing_in_plaintext(deployment, store):
    guarded = step(f"echo {CANARY}-step", when={"stdout_contains": f"{CANARY}-output"})
    bad_plans = [[{"tool": CANARY, "args": {}}], [step("a", when={CANARY: 1})], [{"tool": "bash", "args": {CANARY: 1}}]]
    plan = bash(f"echo {CANARY}-argument", guarded, step("b", when={"stdout_lacks": CANARY}))
    rejected = [
        ScriptedTurn(calls=[ToolCall("bash", {"command": "c", "then": steps})]) for steps in [*bad_plans, CANARY]
    ]
    await deployment.start_provider(
        [ScriptedTurn(f"{CANARY}-text", [plan], thinking=f"{CANARY}-thought"), *rejected, DONE]
    )
    store = store and store.replace("@", f":{CANARY}-password@")
    serve = await deployment.serve(log_level="debug", store=store, upstream=deployment.upstream + QUERY)

    for dialect in DIALECTS:
        agent = deployment.create_agent(serve, dialect)
        agent.system, agent.headers = f"{CANARY}-system", agent.headers | CREDENTIALS
        agent.add_message(f"{CANARY}-prompt")
        while (await agent.act(result(0, f"{CANARY}-output", f"{CANARY}-error"))).calls:
            pass

    assert_no_canary(await collect_outputs(deployment, serve) | (dump_tables(store) if store else {}))
    assert (len(serve.read_records("step/certified")), len(serve.read_records("plan/rejected"))) == (3, 12)
    assert f"{CANARY}-output" in serve.run("export", "--content").stdout


async def send_raw_request(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request.encode())
    try:
        return await asyncio.wait_for(reader.read(), 3)
    except ConnectionResetError, TimeoutError:
        return b""
    finally:
        writer.close()


async def test_a_failing_provider_leaks_nothing(deployment):
    async def handle_connection(reader, writer):
        await reader.readuntil(b"END")
        writer.write(reply.encode())
        await asyncio.sleep(0.01)
        writer.close()

    provider = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    deployment.upstream = f"http://127.0.0.1:{provider.sockets[0].getsockname()[1]}/v1"
    serve = await deployment.serve(log_level="debug")
    headers = "".join(f"{name}: {value}\r\n" for name, value in (CREDENTIALS | JSON_HARNESS).items())
    proxy_errors = {}
    for reply in [*BAD_REPLIES, None]:
        if reply is None:
            provider.close()
        for path in [*PATHS.values(), "/v1/embeddings"]:
            dialect = next((name for name in PATHS if PATHS[name] == path), "chat")
            body = json.dumps(build_first_request(dialect, metadata={"prompt": CANARY}, user="END"))
            request = f"{HEAD.replace(PATHS['chat'], path)}{headers}Content-Length: {len(body)}\r\n\r\n{body}"
            response = await send_raw_request(serve.settings["port"], request)
            if b"Foregone" in response:
                proxy_errors[f"{path} {reply}"] = response

    assert len(proxy_errors) >= 16
    assert_no_canary(await collect_outputs(deployment, serve) | proxy_errors)


@pytest.mark.parametrize("port", ["port", "admin_port"])
async def test_malformed_requests_leak_nothing(deployment, port):
    serve = await deployment.serve(log_level="debug")

    responses = await asyncio.gather(*(send_raw_request(serve.settings[port], request) for request in BAD_REQUESTS))

    assert_no_canary(await collect_outputs(deployment, serve))
    assert_no_canary({str(index): response for index, response in enumerate(responses)})


@pytest.mark.postgres
async def test_the_password_of_a_store_that_is_down_is_not_printed(deployment, postgres):
    store = postgres.create_database().replace("@", f":{CANARY}@") + "-that-is-not-there"
    serve = await deployment.serve(log_level="debug", store=store)
    await deployment.create_agent(serve).finish()

    assert (await deployment.scrape_metrics(serve)).sum_samples("foregone_store_problem") == 1
    assert_no_canary({"status": serve.run("status").stdout.encode()} | await collect_outputs(deployment, serve))
