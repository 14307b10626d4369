import sys

import pytest
from playwright.async_api import expect

from proxy.relay.service import open_service
from tests.support.browser import open_panel
from tests.support.runs import FIX

CALL_WITH_TOOL = f"""{sys.executable} -ISc '
import json, os, urllib.request as u
tool = dict(type="function", function=dict(name="bash", parameters=dict(type="object", properties=dict(command={{}}))))
body = json.dumps(dict(model="m", messages=[dict(role="user", content="hi")], tools=[tool])).encode()
key = dict(Authorization="Bearer " + os.environ["OPENAI_API_KEY"])
u.urlopen(u.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))'"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.browser
async def test_the_page_links_a_run_to_its_evidence_and_conversations(settings, runner):
    expect.set_options(timeout=30_000)
    script = f"{CALL_WITH_TOOL}; echo '{MARKUP}'; if [ -e src/half ]; then {FIX}; else touch src/half; fi"
    async with open_service(settings.model_copy(update={"port": 0})) as service, open_panel(service, "#/runs") as page:
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        run = await runner.run(script, task=MARKUP, repair_rounds=1)
        await expect(page.get_by_role("row").last).to_contain_text(f"verified{MARKUP}")
        await page.get_by_role("link", name=run.id).click()
        await expect(page.get_by_role("row").filter(has_text="1, work")).to_contain_text("command-failed")
        await expect(page.get_by_role("row").filter(has_text="src/a")).to_contain_text("write")

        await page.get_by_role("link", name="agent.log").first.click()
        await expect(page.get_by_role("heading", name="agent.log")).to_be_visible()
        await expect(page.locator("pre")).to_have_text(MARKUP)
        await page.go_back()
        link = page.get_by_role("link", name="conv-").last
        conversation = await link.inner_text()
        await link.click()
        await expect(page.get_by_role("heading", level=1)).to_contain_text("onversation")
        assert f"#/conversations/{conversation}" in page.url
