"""`/metrics`, for Prometheus. Every counter is derived from records.

The `gen_ai_` names and buckets follow OpenTelemetry's semantic conventions v1.41.1, as its Prometheus exporter
writes them.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client import disable_created_metrics as hide_creation_times
from prometheus_client.core import GaugeMetricFamily

from guards.exact_json import Json
from ledger.records import format_timestamp
from ledger.storage.store import escape_text
from ledger.storage.totals import compute_counts
from ledger.writer.ledger import Ledger
from proxy.admin.cost_metrics import CostMetrics
from proxy.admin.replies import Backend
from proxy.improve import metrics as improvement

MAX_NAMES = 50
"""The maximum number of distinct label values for models, and for tools."""

_MAX_LABEL_LENGTH = 200
_GEN_AI_LABELS = ["gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model", "server_address"]
_DURATION_BUCKETS = [0.01 * 2**power for power in range(14)]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_COUNTERS = {
    "records": ("Records written by this proxy, including those of runs.", ["event"]),
    "provider_calls": ("Calls to the provider. Only mode planning asks for plans.", ["harness", "model", "mode"]),
    "cached_tokens": ("Input tokens read from or written to the provider's cache.", ["model", "direction"]),
    "plans": ("Plans that a model wrote.", ["harness", "model", "outcome"]),
    "steps": (
        "Steps by state. Certified means that the result was recorded, not that it was ok.",
        ["harness", "tool", "state"],
    ),
    "guards": ("Verdicts of guards.", ["harness", "verdict"]),
    "deferrals": ("Requests that went to the provider although a plan had steps left.", ["harness", "reason"]),
}
_HISTOGRAMS = {
    "operation_duration_seconds": ("Duration of provider calls.", [*_GEN_AI_LABELS, "error_type"], _DURATION_BUCKETS),
    "operation_time_to_first_chunk_seconds": (
        "Time to the first chunk of a stream.",
        _GEN_AI_LABELS,
        _DURATION_BUCKETS,
    ),
    "token_usage": (
        "Tokens of a call, as the provider reported them.",
        [*_GEN_AI_LABELS, "gen_ai_token_type"],
        _TOKEN_BUCKETS,
    ),
}


class _BoundedLabels:
    """Limits label cardinality: the first `MAX_NAMES` names are kept, and later ones become `other`."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}

    def get_label(self, name: str) -> str:
        name = name[:_MAX_LABEL_LENGTH]
        if name not in self._labels and len(self._labels) < MAX_NAMES:
            self._labels[name] = escape_text(name)
        return self._labels.get(name, "other")


class Metrics:
    def __init__(self, ledger: Ledger) -> None:
        self.workers: dict[int, str | None] = {}
        """The store error, or None, of each additional worker process, by process id."""
        self.started_at = format_timestamp(datetime.now(UTC))
        self._ledger = ledger
        self._models, self._tools = _BoundedLabels(), _BoundedLabels()
        self._registry = registry = CollectorRegistry()
        self.worker_restarts = Counter("foregone_worker_restarts", "Workers that were replaced.", registry=registry)
        families: dict[str, Any] = {}
        for name, (description, labels) in _COUNTERS.items():
            families[name] = Counter(f"foregone_{name}", description, labels, registry=registry)
        for name, (description, labels, buckets) in _HISTOGRAMS.items():
            families[name] = Histogram(f"gen_ai_client_{name}", description, labels, registry=registry, buckets=buckets)
        # A `labels` lookup is slower than the increment, so it is cached.
        self._series = cache(lambda name, *labels: families[name].labels(*labels))
        registry.register(self)
        hide_creation_times()  # type: ignore[no-untyped-call]
        ledger.subscribe_records(lambda record: self.count(record.event, record.payload))

    def count(self, event: str, payload: Json) -> None:
        self._series("records", event).inc()
        kind, _, outcome = event.partition("/")
        harness = payload.get("harness") or ""
        if kind == "call":
            self._count_call(harness, self._models.get_label(payload["model"]), payload)
        elif kind == "plan":
            self._series("plans", harness, self._models.get_label(payload["model"]), outcome).inc()
        elif kind == "step":
            self._count_step(harness, outcome, payload)

    def _count_step(self, harness: str, state: str, payload: Json) -> None:
        if state == "deferred":
            self._series("deferrals", harness, payload["reason"]).inc()
        else:
            self._series("steps", harness, self._tools.get_label(payload["tool"]), state).inc()
        if verdict := payload.get("verdict"):
            self._series("guards", harness, verdict).inc()

    def _count_call(self, harness: str, model: str, call: Json) -> None:
        self._series("provider_calls", harness, model, call["mode"]).inc()
        gen_ai = "chat", "anthropic" if call["dialect"] == "messages" else "openai", model, call["provider"]
        self._series("operation_duration_seconds", *gen_ai, _get_error_type(call)).observe(call["durationMs"] / 1000)
        if call["stream"] and call["firstByteMs"] is not None:
            self._series("operation_time_to_first_chunk_seconds", *gen_ai).observe(call["firstByteMs"] / 1000)
        if call["usage"]:
            counts = compute_counts("call/completed", call)
            self._series("token_usage", *gen_ai, "input").observe(counts["input_tokens"])
            self._series("token_usage", *gen_ai, "output").observe(counts["output_tokens"])
            self._series("cached_tokens", model, "read").inc(counts["cached_tokens"])
            self._series("cached_tokens", model, "write").inc(counts["cache_write_tokens"])

    def collect(self) -> Iterator[GaugeMetricFamily]:
        states = [self._ledger.problem, *self.workers.values()]
        problems = {escape_text(problem[:_MAX_LABEL_LENGTH]) for problem in states if problem}
        yield GaugeMetricFamily("foregone_workers", "Processes that serve the proxy port.", len(states))
        yield GaugeMetricFamily("foregone_store_available", "0 while no step can be recorded.", int(not problems))
        problem_gauge = GaugeMetricFamily("foregone_store_problem", "Why the store is unavailable.", labels=["problem"])
        for problem in sorted(problems):
            problem_gauge.add_metric([problem], 1)
        yield problem_gauge

    def render(self) -> bytes:
        return generate_latest(self._registry)


def _get_error_type(call: Json) -> str:
    status = call["status"] or 0
    return call["error"] or (str(status) if status >= 400 else "")


def build_metrics_routes(service: Backend, metrics: Metrics) -> list[web.RouteDef]:
    cost_metrics = CostMetrics(service, metrics.started_at)

    async def scrape(request: web.Request) -> web.Response:
        body = metrics.render() + await cost_metrics.render() + await improvement.render_metrics(service.ledger)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return [web.get("/metrics", scrape)]
