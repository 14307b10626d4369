"""Test clients for the admin port: HTTP, and a real Chromium."""

import shutil
from contextlib import asynccontextmanager

from aiohttp import ClientSession, web
from playwright.async_api import async_playwright

from proxy.admin import create_admin_app
from proxy.admin.metrics import Metrics
from proxy.state.stores import get_admin_token
from proxy.system.sockets import bind, get_socket_url


@asynccontextmanager
async def serve_admin_port(service, port=0):
    """Serve the admin application of `service`, and yield its URL."""
    runner = web.AppRunner(create_admin_app(service, Metrics(service.ledger)), access_log=None)
    await runner.setup()
    with bind("127.0.0.1", port) as listener:
        try:
            await web.SockSite(runner, listener).start()
            yield get_socket_url(listener)
        finally:
            await runner.cleanup()


@asynccontextmanager
async def open_api_client(service):
    """Yield an authenticated HTTP client: `await client.get("/api/status")`."""
    headers = {"Authorization": f"Bearer {get_admin_token(service.settings)}"}
    async with serve_admin_port(service) as url, ClientSession(url, headers=headers) as client:
        yield client


@asynccontextmanager
async def open_browser_page(**options):
    """Yield a page that fails the test on a script error, a dialog or a Content Security Policy violation."""
    errors = []
    executable = shutil.which("chromium")
    assert executable, "install Debian's chromium"
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=executable) as browser,
    ):
        context = await browser.new_context(**{"viewport": {"width": 1360, "height": 900}} | options)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("dialog", errors.append)
        context.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield await context.new_page()
    assert not errors


@asynccontextmanager
async def open_panel(service, fragment="", **options):
    """Yield a page with the panel at `fragment`, such as `#/runs`."""
    async with serve_admin_port(service) as url, open_browser_page(**options) as page:
        await page.goto(f"{url}/?token={get_admin_token(service.settings)}{fragment}")
        await page.locator("main:not(#login) h1").wait_for()
        yield page
