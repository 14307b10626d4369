import time

import pytest
from aiohttp import ClientSession

from proxy.admin import create_admin_app
from proxy.admin.auth import create_ticket
from proxy.admin.metrics import Metrics
from tests.support.browser import serve_admin_port
from tests.support.proxy_fixture import DONE

TOKEN = "a token & more"


def build_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
async def client(proxy):
    await proxy.start([DONE], admin_token=TOKEN)
    async with serve_admin_port(proxy.service) as url, ClientSession(url) as client:
        yield client


@pytest.mark.parametrize(
    "headers",
    [
        {},
        build_auth_header(""),
        build_auth_header("wröng"),
        build_auth_header(TOKEN[:-1]),
        {"Cookie": f"token={TOKEN}"},
    ],
)
async def test_every_route_needs_the_token(proxy, client, headers):
    paths = {
        route.resource.canonical
        for route in create_admin_app(proxy.service, Metrics(proxy.service.ledger)).router.routes()
    }
    assert {"/", "/metrics", "/api/events", "/static/{key}/{name}"} < paths
    for path in [*paths, "/static/app.js", "/static//app.js", "/nothing"]:
        async with client.get(path, headers=headers) as response:
            assert (path, response.status) == (path, 401)
            assert TOKEN not in await response.text()


async def test_only_the_index_page_accepts_the_token_in_the_url(client):
    index = await client.get("/", params={"token": TOKEN})
    assert index.status == 200
    assert "Set-Cookie" not in index.headers
    assert index.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'none'" in index.headers["Content-Security-Policy"]
    assert "unsafe" not in index.headers["Content-Security-Policy"]
    assert (await client.get("/api/status", params={"token": TOKEN})).status == 401


async def test_the_static_key_authorizes_only_static_files(client):
    files = (await (await client.get("/entry", headers=build_auth_header(TOKEN))).json())["files"].removeprefix(".")
    assert (await client.get(f"{files}app.js")).content_type == "text/javascript"
    assert (await client.get(f"{files}..%2Fapp.py")).status in (401, 404)
    assert (await client.get("/api/status", headers=build_auth_header(files.split("/")[2]))).status == 401


async def test_a_ticket_is_single_use_and_expires(client):
    fresh = build_auth_header(create_ticket(TOKEN))
    assert (await client.get("/api/status", headers=fresh)).status == 401
    assert (await client.get("/entry", headers=fresh)).status == 200
    for rejected in (
        fresh,
        build_auth_header(create_ticket(TOKEN, str(time.time() - 1))),
        build_auth_header(create_ticket("another token")),
    ):
        assert (await client.get("/entry", headers=rejected)).status == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
async def test_other_origins_are_refused_even_with_the_token(client, headers):
    for path in ("/", "/api/status"):
        assert (await client.get(path, headers=build_auth_header(TOKEN) | headers)).status == 403


async def test_the_browser_token_is_read_only(client):
    stored_token = (await (await client.get("/entry", headers=build_auth_header(TOKEN))).json())["token"]
    assert (await client.get("/api/status", headers=build_auth_header(stored_token))).status == 200
    assert (await client.post("/api/runs", headers=build_auth_header(stored_token), json={})).status == 401


async def test_conversations_cannot_be_changed(client):
    for method in ("POST", "PUT", "DELETE"):
        assert (await client.request(method, "/api/conversations", headers=build_auth_header(TOKEN))).status == 405
