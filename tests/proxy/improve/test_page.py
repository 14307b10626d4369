import pytest
from playwright.async_api import expect

from tests.support.browser import open_api_client, open_panel
from tests.support.improve_fixture import HELPFUL, make_candidate

MARKUP = f"{HELPFUL} <img src=x onerror=alert(1)>"


async def test_unknown_ids_return_404(experiment):
    async with open_api_client(experiment.proxy.service) as client:
        paths = (
            "improvement",
            "experiences",
            "revisions/default",
            "cycles/x",
            "revisions/x",
            "revisions/default?against=x",
        )
        assert [(await client.get(f"/api/{path}")).status for path in paths] == [200, 200, 200, 404, 404, 404]


@pytest.mark.browser
async def test_the_page_follows_a_cycle_and_plots_its_evidence(experiment):
    expect.set_options(timeout=20_000)
    async with open_panel(experiment.proxy.service, "#/improvement") as page:
        await expect(page.get_by_text("No cycle has run yet")).to_be_visible()
        ending = await experiment.run_cycle(make_candidate(MARKUP), observe_only=False)
        await expect(page.get_by_text(MARKUP)).to_be_visible()

        await page.get_by_role("link", name=ending["cycleId"]).first.click()
        await expect(page.get_by_text("Success holds, and the cost is lower.")).to_be_visible()
        await expect(page.locator("svg.interval")).to_have_count(4)
        await expect(page.locator("svg.interval line.margin")).to_have_count(2)

        await page.get_by_role("link", name=ending["revision"]).click()
        await expect(page.get_by_text(f"+  {MARKUP}")).to_be_visible()
