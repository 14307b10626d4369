"""Back-off's decisions, for `status` and the panel."""

import time
from collections.abc import Iterator

from guards.cost.backoff import WINDOW, compute_backoff_state
from guards.exact_json import Json
from guards.reasons import Mode
from ledger.queries.status import get_policy
from ledger.queries.usage import list_conversation_usage, list_harness_models
from ledger.storage.store import Session
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings
from proxy.system.text import format_columns

_MAX_ROUTES = 20


def list_backoff_states(session: Session, settings: Settings) -> Json:
    routes, price_book = [], get_price_book(settings)
    for harness, model in list_harness_models(session, Mode.PLANNING, _MAX_ROUTES):
        if recent := list_conversation_usage(session, harness, model, WINDOW):
            prices = price_book.find_ratios(model, recent[0].provider or "")
            state = compute_backoff_state(recent, prices, time.time())
            routes.append({"harness": harness, "model": model, "decision": state.decision, "reason": state.reason})
    return {"enabled": (get_policy(session) or {}).get("backoff", settings.backoff), "routes": routes}


def format_backoff_states(report: Json) -> Iterator[str]:
    if report["routes"]:
        yield "Back-off:" if report["enabled"] else "Back-off is disabled (backoff = false). Its decisions would be:"
        yield from format_columns((list(route.values()) for route in report["routes"]), indent="  ")
