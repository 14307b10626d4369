"""Load time of the panel's pages in Chromium, with a small and a large store.

python -m bench.panel [--records 1000000] [--turns 5000] [--keep DIRECTORY]
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE

from bench.ledger import fill_ledger
from ledger.queries.conversations import list_conversations
from proxy.state.settings import Settings
from proxy.state.stores import has_state, open_ledger, read_store
from tests.support.browser import open_browser_page
from tests.support.ledgers import LedgerBuilder

ROUNDS = 5
LONG_CONVERSATION_ID = "conv-long"
TURNS_PER_BUILDER = 4
# Uses the page's clock, from the start of a load or click to the first frame after the content is inserted.
TIMER_SCRIPT = """
window.waitForRender = () => new Promise((resolve) => new MutationObserver((changes, observer) => {
  if (!changes.some(({ target }) => target.matches?.("main:not(#login)") && target.firstChild)) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
}).observe(document, { childList: true, subtree: true }));
window.loaded = waitForRender();
"""
FOLLOW_LINK_SCRIPT = """async (hash) => {
  const start = performance.now();
  location.hash = hash;
  return await waitForRender() - start;
}"""


async def create_store(directory, records, turns):
    """Write the long conversation first, so that all other records follow it."""
    settings = Settings(state_dir=directory, store_timeout=60)
    if not has_state(settings):
        async with open_ledger(settings, echo=False) as ledger:
            for _ in range(turns // TURNS_PER_BUILDER):
                for batch in LedgerBuilder(ledger.keys, LONG_CONVERSATION_ID).build_batches():
                    ledger.write(*batch)
            await fill_ledger(ledger, records)
    return settings


@asynccontextmanager
async def serve_panel(settings):
    command = [sys.executable, "-m", "proxy", "panel", "--no-open", "--state-dir", settings.state_dir]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=DEVNULL)
    try:
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.terminate()
        await process.wait()


def get_page_paths(settings):
    with read_store(settings) as (session, _):
        newest = list_conversations(session, limit=1)[0]["id"]
    return {"conversations": "", "a conversation": f"/{newest}", "the long conversation": f"/{LONG_CONVERSATION_ID}"}


async def get_thread_time(devtools):
    """Return the CPU milliseconds of the page's thread since load, which are insensitive to host load."""
    metrics = (await devtools.send("Performance.getMetrics"))["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration") * 1000


async def time_page_loads(page, devtools, url, address):
    """Open `address` by first visit, reload and link. Yield each method's name, wall time and CPU time."""
    await devtools.send("Network.clearBrowserCache")
    await page.goto("about:blank")
    await page.goto(url + address)
    yield "first visit", await page.evaluate("loaded"), await get_thread_time(devtools)
    await page.reload()
    yield "reload", await page.evaluate("loaded"), await get_thread_time(devtools)
    await page.evaluate(FOLLOW_LINK_SCRIPT, "#/nowhere")
    before = await get_thread_time(devtools)
    yield "link", await page.evaluate(FOLLOW_LINK_SCRIPT, address), await get_thread_time(devtools) - before
    assert await page.locator("tbody tr, .node").count()


async def measure_pages(directory, records, turns):
    small, large = (
        await create_store(directory / "small", 2500, 100),
        await create_store(directory / "large", records, turns),
    )
    async with serve_panel(small) as small_url, serve_panel(large) as large_url, open_browser_page() as page:
        await page.add_init_script(TIMER_SCRIPT)
        devtools = await page.context.new_cdp_session(page)
        await devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        pages_by_url = {small_url: get_page_paths(small), large_url: get_page_paths(large)}
        print(f"{'median ms':<38}{'small':>7}{'large':>7}{'ratio':>7}{'CPU':>7}")
        for name in pages_by_url[small_url]:
            times = defaultdict(lambda: defaultdict(list))
            for url in [*pages_by_url] * ROUNDS:
                async for method, *samples in time_page_loads(
                    page, devtools, url, f"#/conversations{pages_by_url[url][name]}"
                ):
                    times[method][url].append(samples)
            for method, samples in times.items():
                (small_ms, _), (large_ms, cpu) = (
                    map(statistics.median, zip(*store_samples, strict=True)) for store_samples in samples.values()
                )
                print(
                    f"{name + ', ' + method:<38}{small_ms:>7.0f}{large_ms:>7.0f}{large_ms / small_ms:>7.2f}{cpu:>7.0f}",
                    flush=True,
                )
        print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=5000)
    parser.add_argument("--keep", type=Path, help="the directory in which to keep the stores for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(measure_pages(options.keep or Path(temporary_directory), options.records, options.turns))


if __name__ == "__main__":
    main()
