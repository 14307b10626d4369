"""The panel in Chromium, on conversations that went through the real proxy."""

import asyncio
import json

import pytest
from aiohttp import web
from playwright.async_api import expect
from yarl import URL

from proxy.admin.auth import create_ticket
from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.state.stores import get_admin_token
from tests.support import sample_conversation
from tests.support.agent import TOOLS, result, schema
from tests.support.browser import open_browser_page, open_panel, serve_admin_port
from tests.support.ledgers import build_call_completed, run_foregone
from tests.support.proxy_fixture import DONE, bash, step

pytestmark = pytest.mark.browser
expect.set_options(timeout=20_000)

HOSTILE = "</pre></script><img src=x onerror=alert(1)><svg onload=alert(2)>\"'${3}"
CLIPBOARD = ["clipboard-read", "clipboard-write"]


def open_conversation(proxy, conversation, **options):
    return open_panel(proxy.service, f"#/conversations/{conversation}", **options)


def find_stat(page, name):
    return page.locator(".stats > div", has=page.get_by_text(name, exact=True)).locator("dd")


async def copy_to_clipboard(page, label):
    button = page.get_by_label(f"Copy {label}", exact=True).last
    await button.click()
    await expect(button).to_have_text("Copied")
    return await page.evaluate("navigator.clipboard.readText()")


async def is_within_viewport(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_an_empty_panel_shows_instructions_and_updates_live(proxy):
    await proxy.start(sample_conversation.SCRIPT)
    async with open_panel(proxy.service, "#/conversations") as page:
        await expect(page.get_by_text("foregone exec --upstream")).to_be_visible()
        await proxy.agent(harness=None).ask()
        await expect(page.get_by_text("Name its profile with --harness")).to_be_visible()
        older, newer = [await sample_conversation.run_conversation(proxy) for _ in range(2)]
        await expect(page.locator("tbody a")).to_contain_text([newer[:12], older[:12]])


async def test_a_conversation_shows_its_totals_and_why_plans_stopped(proxy, conversation):
    async with open_conversation(proxy, conversation) as page:
        await expect(find_stat(page, "Turns")).to_have_text(["11"])
        await expect(find_stat(page, "Guards passed")).to_have_text(["4", "1 failed, 1 unknown"])
        await expect(find_stat(page, "Cached tokens")).to_have_text(["45,150", "78.2% of input"])
        await expect(page.get_by_role("img", name="Input tokens per provider call").locator("g")).to_have_count(7)
        await expect(page.locator(".timeline")).to_contain_text("A pipe or a list of commands hides the exit code.")
        assert "saved" not in await page.inner_text("main")

        await page.get_by_text("Plan stopped before step 2").click()
        await expect(page.locator(".notice")).to_contain_text("The result did not meet the guard")
        await expect(page.locator(".node .foot")).to_have_text(
            ["The model's callok", "Certifiedfailed, exit 1", "Not served"]
        )

        await page.get_by_text("Plan rejected").click()
        await expect(page.locator(".notice")).to_contain_text("unknown tool 'browse'")
        await expect(page.locator(".inspector")).to_contain_text('"then": [{"tool": "browse"')

        await page.get_by_role("button", name="Substituted", exact=True).click()
        await expect(page.locator(".timeline li")).to_contain_text([f"Turn {turn} " for turn in (10, 9, 8, 3)])
        await expect(page.locator(".timeline li")).to_have_count(4)


async def test_a_step_opens_by_keyboard_and_can_be_copied_and_linked(proxy, conversation):
    certificate = [record for record in await proxy.records() if record["event"] == "step/certified"][2]
    async with open_conversation(proxy, conversation, permissions=CLIPBOARD) as page:
        await page.locator(".node").first.focus()
        for key in ("Tab", "Tab", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator(".inspector")).to_contain_text("42 passed")
        await expect(page.locator(".node[aria-pressed=true]")).to_be_focused()
        assert json.loads(await copy_to_clipboard(page, "arguments")) == {"command": "git diff --stat"}
        assert json.loads(await copy_to_clipboard(page, "guard")) == {"stdout_lacks": "skipped"}
        assert json.loads(await copy_to_clipboard(page, "certificate")) == certificate

        link = page.url
        await page.get_by_role("link", name="Conversations").click()
        await page.get_by_role("searchbox").fill(certificate["id"])
        await page.keyboard.press("Enter")
        await expect(page.locator(".inspector")).to_contain_text("Step 2: bash")
        assert page.url == link


async def test_the_graph_branches_zooms_and_fits_a_narrow_screen(proxy, conversation):
    async with open_conversation(proxy, conversation) as page:
        _, parent, left, right, _ = [await node.bounding_box() for node in await page.locator(".node").all()]
        assert parent["y"] < left["y"] == right["y"]
        assert left["x"] + left["width"] < right["x"]
        await page.get_by_label("Zoom in").click()
        await expect(page.get_by_title("Actual size")).to_have_text("125%")
        assert (await page.locator(".node").first.bounding_box())["width"] > parent["width"]

        await page.set_viewport_size({"width": 320, "height": 640})
        await page.get_by_role("button", name="Fit").click()
        assert await page.locator(".graph").evaluate("graph => graph.scrollWidth <= graph.clientWidth")
        assert await is_within_viewport(page)


async def test_the_theme_follows_the_system_until_one_is_chosen(proxy, conversation):
    async with open_conversation(proxy, conversation, color_scheme="dark") as page:
        await expect(page.locator("html")).to_have_css("background-color", "rgb(18, 21, 23)")
        await page.get_by_text("Theme: auto").click()
        await page.reload()
        await expect(page.locator("html")).to_have_css("background-color", "rgb(247, 247, 244)")


async def test_hostile_text_stays_text(proxy):
    output = f"{HOSTILE}\x1b[2J\u202e\ud83d" + "x" * 300_000
    arguments = {"text": HOSTILE, "number": 2**70 + 1}
    steps = [{"tool": HOSTILE, "args": arguments, "if": {"stdout_contains": HOSTILE}}]
    rejected = bash("ls", {"tool": f"{HOSTILE}?", "args": {}})
    await proxy.start(
        [
            ScriptedTurn(calls=[rejected]),
            ScriptedTurn(calls=[ToolCall("bash", {"command": "cat x", "then": steps})]),
            DONE,
        ]
    )
    agent = proxy.agent(tools=TOOLS | {HOSTILE: schema() | {"additionalProperties": True}})
    agent.model = HOSTILE * 20
    for _ in range(4):
        await agent.act(result(0, output, HOSTILE))
    await proxy.records()

    async with open_panel(proxy.service, "#/conversations", permissions=CLIPBOARD) as page:
        await expect(page.locator("tbody")).to_contain_text(HOSTILE)
        await page.locator("tbody a").click()
        await page.locator(".node").last.click()
        await expect(page.locator(".inspector")).to_contain_text(f"{HOSTILE}\\u001b[2J\\u202e")
        for part in (".facts", ".timeline", ".graph"):
            await expect(page.locator(part)).to_contain_text(HOSTILE)
        assert json.loads(await copy_to_clipboard(page, "arguments")) == arguments
        assert len(await copy_to_clipboard(page, "output")) == len(output)
        await expect(page.locator("body img, body script, [onload]")).to_have_count(0)
        await page.set_viewport_size({"width": 375, "height": 700})
        assert await is_within_viewport(page)


async def test_an_erased_plan_still_shows_its_structure(proxy, conversation):
    await asyncio.to_thread(run_foregone, proxy.service.settings, "erase", conversation)
    async with open_conversation(proxy, conversation) as page:
        await expect(page.get_by_text("This plan's content was pruned or erased")).to_be_visible()
        await page.locator(".node").nth(2).click()
        await expect(page.locator(".inspector")).to_contain_text("step/certified")
        assert "git diff" not in await page.inner_text("main")


async def test_a_live_page_resumes_after_a_restart_and_keeps_the_focus(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"), step("c"))]), DONE])
    agent = proxy.agent()
    await agent.act()
    await agent.act()
    conversation = (await proxy.records("plan/stored"))[0]["conversation"]
    async with open_browser_page() as page:
        async with serve_admin_port(proxy.service) as url:
            await page.goto(
                f"{url}/?token={create_ticket(get_admin_token(proxy.service.settings))}#/conversations/{conversation}"
            )
            await expect(page.get_by_role("status")).to_have_text("Live")
            await expect(page.locator(".node").nth(1)).to_contain_text("Awaiting its result")
            await page.locator(".node").nth(1).focus()
        await expect(page.get_by_role("status")).to_contain_text("Not live")
        await proxy.restart()
        await agent.finish()
        async with (
            page.expect_request(lambda request: "last-event-id" in request.headers),
            serve_admin_port(proxy.service, URL(url).port),
        ):
            await expect(page.locator(".notice")).to_have_text("Ended at step 2. Its outcome: ok")
            await expect(page.locator(".node").nth(1)).to_be_focused()


async def test_a_long_conversation_is_paginated(proxy):
    await proxy.start([ScriptedTurn(calls=[bash(f"echo {turn}")]) for turn in range(110)] + [DONE])
    await proxy.agent(stream=False).finish()
    conversation = (await proxy.records("call/completed"))[0]["conversation"]
    async with open_conversation(proxy, conversation) as page:
        await expect(page.locator(".timeline li").first).to_contain_text("Turn 111 ")
        for older in await page.get_by_role("button", name="Older").all():
            await older.click()
        await expect(page.locator(".timeline li").first).to_contain_text("Turn 81 ")
        await expect(page.locator(".ends").first).to_have_text("Call 1Call 11")


async def test_the_token_is_asked_for_once_and_reaches_no_other_port(proxy, aiohttp_raw_server):
    async def serve_other_origin(request):
        requests.append(f"{request.url} {request.headers}")
        return web.Response(text="<p>Another port", content_type="text/html")

    requests = []
    other = await aiohttp_raw_server(serve_other_origin)
    await proxy.start([DONE])
    token = get_admin_token(proxy.service.settings)
    async with serve_admin_port(proxy.service) as url, open_browser_page() as page:
        await page.goto(url)
        await page.get_by_label("Admin token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("No calls yet")).to_be_visible()
        await page.goto(f"{url}/?token=wrong#/conversations/nothing")
        await expect(page.get_by_text("There is no such conversation.")).to_be_visible()
        assert "token" not in page.url

        await page.evaluate("address => { location = address; }", str(other.make_url("/")))
        await expect(page.get_by_text("Another port")).to_be_visible()
        assert token not in str(requests)
        assert await page.evaluate("[document.cookie, document.referrer, localStorage.length]") == ["", "", 0]
        assert await page.evaluate("url => fetch(url).then(() => 'read', () => 'refused')", f"{url}/entry") == "refused"


async def test_every_page_in_the_navigation_opens_on_a_narrow_screen(proxy, conversation):
    async with open_panel(proxy.service, viewport={"width": 375, "height": 700}) as page:
        for link in await page.locator("nav a").all():
            await link.click()
            await expect(page.locator("h1")).to_have_text(await link.inner_text())
            assert await is_within_viewport(page)


async def test_the_reviewed_mode_is_explained_on_both_pages(proxy):
    await proxy.start([DONE])
    await proxy.service.ledger.commit(build_call_completed(mode="reviewed", harness=None))
    async with open_panel(proxy.service, "#/conversations") as page:
        await expect(page.locator(".notice")).to_contain_text("--permission-mode acceptEdits")
        await page.locator("tbody a").click()
        await expect(page.locator(".notice")).to_contain_text("This conversation gets no plans. The provider reviews")
