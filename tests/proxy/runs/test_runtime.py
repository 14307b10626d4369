"""Background jobs, the webhook outbox and the API, in a real service."""

import asyncio
import base64
import hmac
import json
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from ledger.changes import Event
from ledger.maintenance.triggers import consume_trigger, list_pending_triggers
from proxy.relay.service import open_service
from proxy.server.scheduler import run_background_jobs
from proxy.state.settings import Settings
from tests.support.browser import open_api_client
from tests.support.runs import FIX
from tests.support.waiting import wait_until


@asynccontextmanager
async def start_server(settings, jobs=(), **changes):
    async with (
        open_service(Settings(**dict(settings) | {"port": 0} | changes)) as service,
        run_background_jobs(service, jobs),
        open_api_client(service) as api,
    ):

        async def call_api(path, body=None, status=200):
            reply = await api.request("GET" if body is None else "POST", f"/api/{path}", json=body)
            assert reply.status == status, await reply.text()
            return await reply.json()

        call_api.ledger, call_api.client = service.ledger, api
        yield call_api


async def wait_for_state(call_api, run, state):
    async def has_state():
        return (await call_api(f"runs/{run['id']}"))["state"] == state

    return await wait_until(has_state)


async def test_a_receiver_that_was_unavailable_receives_every_event_in_order(store, settings, aiohttp_server):
    accepted, deliveries = [], []

    async def receive(request):
        body, headers = await request.text(), request.headers
        signature = hmac.digest(
            b"shared", f"{headers['webhook-id']}.{headers['webhook-timestamp']}.{body}".encode(), "sha256"
        )
        assert headers["webhook-signature"] == "v1," + base64.b64encode(signature).decode()
        deliveries.append(json.loads(body)["payload"]["number"])
        if len(deliveries) in (1, 4):
            return web.Response(status=307 if len(deliveries) == 1 else 503, headers={"Location": "/"})
        accepted.append(deliveries[-1])
        return web.Response()

    app = web.Application()
    app.router.add_post("/", receive)
    webhook = {"webhook_url": str((await aiohttp_server(app)).make_url("/")), "webhook_secret": "shared"}
    async with start_server(settings, **webhook) as call_api:
        await call_api.ledger.commit(*[Event(name, {"number": n}) for n in range(3) for name in ("run/x", "other/x")])
        await wait_until(lambda: deliveries)
    async with start_server(settings, **webhook) as first, start_server(settings, **webhook) as second:
        for number in range(3, 8):
            await (first if number % 2 else second).ledger.commit(Event("run/x", {"number": number}))
        await wait_until(lambda: len(accepted) >= 8)
    assert accepted == list(range(8))


async def test_a_trigger_is_stored_once_and_wakes_the_jobs(store, settings):
    triggers = []

    async def consume_triggers():
        for trigger in await call_api.ledger.read(lambda session: list_pending_triggers(session, call_api.ledger.keys)):
            if await call_api.ledger.transact(
                lambda t, trigger=trigger: consume_trigger(t, call_api.ledger.keys, trigger)
            ):
                triggers.append((trigger.key, trigger.detail))

    async with start_server(settings, [consume_triggers]) as call_api:
        assert await call_api("triggers", {"key": "k", "detail": {"a": 1}}) == {"stored": True}
        await wait_until(lambda: triggers)
        assert await call_api("triggers", {"key": "k"}) == {"stored": False}
        await call_api("triggers", {"key": "k", "kind": "Free text"}, 400)
    assert triggers == [("k", {"a": 1})]


async def test_each_effect_runs_on_one_replica(store, settings, task):
    async with AsyncExitStack() as stack:
        replicas = [await stack.enter_async_context(start_server(settings, enable_runs=True)) for _ in range(3)]
        body = {"id": "same", "spec": task.build_values(f"echo once >> $OUT/launched; {FIX}", integrate=True)}
        responses = await asyncio.gather(*[call_api("runs", body) for call_api in replicas])
        assert responses == responses[:1] * 3
        await asyncio.gather(*[call_api("triggers", {"key": str(id(call_api))}) for call_api in replicas])
        await wait_for_state(replicas[0], responses[0], "integrated")
    assert task.read_output("launched") == "once\n"


async def test_the_api_controls_inspects_and_streams_a_run(settings, task):
    async with start_server(settings, enable_runs=True) as call_api:
        run = await call_api("runs", {"spec": task.build_values("true", repair_rounds=1, budget={"attempts": 1})})
        path = f"runs/{run['id']}"
        await wait_for_state(call_api, run, "paused")
        await call_api(f"{path}/commands", {"action": "budget", "attempts": 2, "expect_revision": 1}, 409)
        await call_api(f"{path}/commands", {"action": "budget"}, 400)
        await call_api(f"{path}/commands", {"action": "budget", "attempts": 2})
        await call_api(f"{path}/commands", {"action": "revise", "spec": task.build_values(f"{FIX}; touch src/b")})
        await call_api(f"{path}/commands", {"action": "resume", "chain": True})
        await wait_for_state(call_api, run, "verified")
        page = await call_api(f"{path}/preview?limit=1&offset=1")
        assert [(row["path"], row["action"]) for row in page["changes"]] == [("src/b", "write")]
        assert (await call_api(f"{path}/artifact?name={page['attempt']}/files/src/a"))["text"] == "good\n"
        await call_api(f"{path}/artifact?name={page['attempt']}/../../../../secret", status=404)
        await call_api("runs/nothing", status=404)
        async with call_api.client.get("/api/events?event=run/verified", headers={"Last-Event-ID": "1"}) as stream:
            await stream.content.readuntil(b"data: ")
            assert json.loads(await stream.content.readline())["payload"]["run"] == run["id"]


async def test_a_server_executes_runs_only_with_enable_runs_and_the_same_upstream(settings, task, runner):
    other_values = task.build_values(upstream=task.upstream + "/other")
    await runner.create(upstream=other_values["upstream"])
    async with start_server(settings, enable_runs=True, upstream_key="real") as call_api:
        await call_api("runs", {"spec": other_values}, 403)
        await wait_for_state(call_api, await call_api("runs", {"spec": task.build_values()}), "verified")
        assert (await call_api(f"runs/{runner.id}"))["attempts"] == []
    async with start_server(settings) as call_api:
        await call_api("runs", {"spec": task.build_values()}, 403)


async def test_old_runs_are_pruned_unless_they_wait_for_the_operator(store, settings, runner):
    decided = await runner.run()
    await runner.create()
    await runner.send_command("pause")
    async with start_server(settings, retention_days=1e-9) as call_api:
        await wait_until(lambda: not (runner.controller.directory.path / decided.id).exists())
        assert [run["id"] for run in (await call_api("runs"))["runs"]] == [runner.id]
