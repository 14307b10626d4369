"""A provider and agents in the test's process, with real `foregone serve` processes between them."""

from contextlib import AsyncExitStack

import aiohttp
import httpx2
from prometheus_client.parser import text_string_to_metric_families

from proxy.demo.scripted import ScriptedTurn
from tests.support.agent import AGENTS
from tests.support.provider import STRICT, StrictProvider
from tests.support.proxy_fixture import DONE, bash, serve_provider, step
from tests.support.serve import AUTHORIZED, Serve
from tests.support.waiting import wait_until

PLAN = [ScriptedTurn(calls=[bash("make", step("pytest"), step("git diff"))]), DONE]


class Deployment(AsyncExitStack):
    """Agents open a new connection for each request, so that any worker may receive it."""

    def __init__(self, directory):
        super().__init__()
        self.state_dir = directory / "state"

    async def __aenter__(self):
        limits = httpx2.Limits(max_keepalive_connections=0)
        self.http = await self.enter_async_context(httpx2.AsyncClient(verify=False, trust_env=False, limits=limits))
        self.http.timeout = 60
        self.session = await self.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        return self

    async def start_provider(self, script=PLAN, rules=STRICT):
        self.provider = await self.enter_async_context(StrictProvider(script, rules=rules))
        self.upstream = self.provider.url

    async def start_provider_with(self, handler):
        self.upstream = await self.enter_async_context(serve_provider(handler))

    async def serve(self, **settings):
        if not hasattr(self, "upstream"):
            await self.start_provider()
        return self.enter_context(Serve(**{"upstream": self.upstream, "state_dir": self.state_dir} | settings))

    def create_agent(self, serve, dialect="chat", **options):
        return AGENTS[dialect](self.http, serve.url, **options)

    async def scrape_metrics(self, serve):
        reply = await self.http.get(f"{serve.admin_url}/metrics", headers=AUTHORIZED)
        return Scrape(reply.raise_for_status().text)

    async def wait_for_metric(self, serve, value, name, **labels):
        """Poll until the metric has `value`. Records are counted once they are stored, which is after the reply."""

        async def scrape():
            scraped = await self.scrape_metrics(serve)
            return scraped.sum_samples(name, **labels) == value and scraped

        return await wait_until(scrape)


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def sum_samples(self, name, **labels):
        return sum(
            sample.value for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def get_label_values(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}
