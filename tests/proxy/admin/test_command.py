"""`foregone panel`, and the admin port's shutdown."""

import asyncio
import signal
from contextlib import asynccontextmanager
from subprocess import PIPE

from aiohttp import ClientSession
from yarl import URL

from tests.support.browser import serve_admin_port
from tests.support.ledgers import build_call_completed, load_stored_records, run_foregone
from tests.support.proxy_fixture import DONE
from tests.support.serve import AUTHORIZED, FOREGONE, TOKEN, Serve
from tests.support.waiting import wait_until


@asynccontextmanager
async def run_panel_command(*arguments, env=None):
    process = await asyncio.create_subprocess_exec(*FOREGONE, "panel", *map(str, arguments), stdout=PIPE, env=env)
    try:
        yield process, URL((await process.stdout.readline()).decode().strip())
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGINT)
        await process.wait()


async def fetch_json(login_url, path):
    headers = {"Authorization": f"Bearer {login_url.query['token']}"}
    async with ClientSession(headers=headers, raise_for_status=True) as client:
        return await (await client.get(login_url.with_path(path))).json()


async def test_it_opens_the_running_proxy_without_putting_the_token_on_a_command_line(proxy, tmp_path):
    await proxy.start([DONE])
    browser, url_file = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\nprintf %s "$1" > {url_file}\n')
    browser.chmod(0o700)
    with Serve(proxy.upstream, tmp_path / "served", env={"BROWSER": str(browser)}) as serve:
        process = await asyncio.to_thread(serve.run, "panel")

        assert (process.returncode, process.stdout) == (0, f"{serve.admin_url}/?token={TOKEN}\n")
        assert TOKEN not in url_file.read_text()
        assert "app.js" in (await fetch_json(URL(url_file.read_text()), "/entry"))["names"]
        assert serve.run("panel", "--token").stdout == f"{TOKEN}\n"

        serve.kill()
        async with run_panel_command("--no-open", env=serve.env) as (_, login_url):
            assert login_url.query["token"] != TOKEN
            assert (await fetch_json(login_url, "/api/status"))["counters"]["records"] == 1


async def test_without_a_proxy_it_serves_the_store_and_writes_nothing(proxy, conversation):
    settings = proxy.service.settings
    await proxy.stop()
    records_before = load_stored_records(settings)

    async with run_panel_command("--no-open", "--state-dir", proxy.state_dir) as (process, login_url):
        assert (await fetch_json(login_url, f"/api/conversations/{conversation}"))["turns"] == 11
        assert (await fetch_json(login_url, "/api/cost"))["total"]["unpriced_calls"] == 7

    assert process.returncode == 0
    assert load_stored_records(settings) == records_before


async def test_a_wrong_secret_is_reported(proxy, monkeypatch):
    await proxy.start([DONE])
    monkeypatch.setenv("FOREGONE_SECRET", "another secret, long enough")
    assert "another secret" in run_foregone(proxy.service.settings, "panel", "--no-open", code=2)


async def test_streams_end_at_shutdown_also_for_a_client_that_has_stopped_reading(proxy):
    await proxy.start([DONE], admin_token=TOKEN)
    await proxy.service.ledger.commit(*[build_call_completed(model="m" * 50_000)] * 400)
    async with ClientSession(headers=AUTHORIZED) as client, asyncio.timeout(30):
        async with serve_admin_port(proxy.service) as url:
            idle, stalled = [await client.get(f"{url}/api/events{query}") for query in ("", "?after=0")]
            await wait_until(lambda: stalled.content.total_bytes > 50_000)
        assert await idle.read() == b"retry: 1000\nid: 401\n\n"
