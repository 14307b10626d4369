"""`foregone holdout`: compares the measured usage of control and treated conversations."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import datetime
from statistics import fmean

from guards.cost.comparison import MIN_GROUP_SIZE, compute_saving, find_holdout_period
from guards.cost.prices import Prices
from guards.cost.usage import ConversationUsage
from guards.exact_json import Json
from guards.reasons import Mode
from ledger.queries.usage import count_ineligible_conversations, list_conversation_usage, list_harness_models
from ledger.storage.store import Session
from proxy.state.prices import PriceBook
from proxy.system.text import format_columns, format_inline

CAVEAT = (
    "Cost alone cannot show that tasks still succeed: an agent that stops early costs less. "
    "Compare the outcomes of the two arms too."
)
_RATIOS_NOTE = "Price: input costs 1, cached input {cached:g}, a cache write {cache_write:g} and output {output:g}."
_NO_CONTROLS_MESSAGE = "Not enough data: no conversation has been held out. Start the proxy with --holdout 0.1."

_MAX_ROUTES = 50
_MAX_CONVERSATIONS = 50_000
_MAX_LISTED_IDS = 10
_MEASURES: dict[str, tuple[str, Callable[[ConversationUsage, Prices], float]]] = {
    "price": ("Price", ConversationUsage.compute_price),
    "calls": ("Provider calls", lambda usage, prices: usage.paid_calls),
    "input_tokens": ("Input tokens", lambda usage, prices: usage.input_tokens),
    "output_tokens": ("Output tokens", lambda usage, prices: usage.output_tokens),
}


def build_holdout_report(session: Session, price_book: PriceBook, since: str = "") -> Json:
    routes = []
    for harness, model in list_harness_models(session, Mode.HOLDOUT, _MAX_ROUTES):
        conversations = list_conversation_usage(session, harness, model, _MAX_CONVERSATIONS, since)
        if any(usage.mode == Mode.HOLDOUT for usage in conversations):
            ineligible_count = count_ineligible_conversations(session, harness, model, since)
            comparison = _compare_arms(conversations, ineligible_count, model, price_book)
            routes.append({"harness": harness, "model": model} | comparison)
    return {
        "routes": routes,
        "prices": routes[0]["prices"] if routes else asdict(price_book.get_unpriced_ratios()),
        "caveat": CAVEAT if routes else f"{_NO_CONTROLS_MESSAGE} {CAVEAT}",
    }


def _compare_arms(
    newest_first: list[ConversationUsage], ineligible_count: int, model: str, price_book: PriceBook
) -> Json:
    """Back-off and a rejected plan prompt are effects of Foregone, so those conversations count as treated."""
    randomized = newest_first[find_holdout_period([usage.mode == Mode.HOLDOUT for usage in newest_first])]
    control = [usage for usage in randomized if usage.mode == Mode.HOLDOUT]
    treated = [usage for usage in randomized if usage.mode != Mode.HOLDOUT]
    arms = [[usage for usage in arm if usage.is_measured] for arm in (treated, control)]
    prices = price_book.find_ratios(model, newest_first[0].provider or "")
    measures = {
        name: _compare_values(label, *([get_value(usage, prices) for usage in arm] for arm in arms))
        for name, (label, get_value) in _MEASURES.items()
    }
    treated_usd, control_usd = (_list_usd(arm, model, price_book) for arm in arms)
    usd = None if treated_usd is None or control_usd is None else _compare_values("Dollars", treated_usd, control_usd)
    # Only dollars include the rates of 1 h writes and long contexts. A model priced at $0 has no saving in dollars.
    uses_usd = usd and usd["saving"] and not price_book.has_ratio_overrides
    verdict, description = _get_verdict((usd if usd and uses_usd else measures["price"])["saving"])
    return {
        "verdict": verdict,
        "words": description,
        "control": _summarize_arm(control),
        "treated": _summarize_arm(treated),
        "usd": usd,
        "measures": measures,
        "prices": asdict(prices),
        "notes": list(_iter_notes(treated, control, ineligible_count + len(newest_first) - len(randomized))),
    }


def _list_usd(conversations: list[ConversationUsage], model: str, price_book: PriceBook) -> list[float] | None:
    """Price each conversation at its start time, in the tier of its mean request. Return None if any is unpriced."""
    amounts = []
    for usage in conversations:
        mean_input = (usage.input_tokens - usage.renewal_tokens) // usage.measured_calls
        prices = price_book.find_prices(
            model, usage.provider or "", datetime.fromisoformat(usage.started_at), mean_input
        )
        if prices is None:
            return None
        amounts.append(usage.compute_usd(prices))
    return amounts


def _compare_values(label: str, treated_values: list[float], control_values: list[float]) -> Json:
    saving = compute_saving(treated_values, control_values)
    return {
        "label": label,
        "control": fmean(control_values) if control_values else None,
        "treated": fmean(treated_values) if treated_values else None,
        "saving": asdict(saving) if saving else None,
    }


def _get_verdict(saving: Json | None) -> tuple[str, str]:
    if saving is None:
        return "not-enough-data", f"Not enough data: each arm needs {MIN_GROUP_SIZE} measured conversations."
    if saving["low"] > 0:
        return "cheaper", "Conversations through Foregone cost less."
    if saving["high"] < 0:
        return "dearer", "Conversations through Foregone cost more."
    return "unclear", "No significant difference: the confidence interval includes zero."


def _summarize_arm(conversations: list[ConversationUsage]) -> Json:
    unmeasured = [usage.id for usage in conversations if not usage.is_measured]
    return {
        "measured": len(conversations) - len(unmeasured),
        "unmeasured": len(unmeasured),
        "unmeasured_ids": unmeasured[:_MAX_LISTED_IDS],
    }


def _iter_notes(
    treated: list[ConversationUsage], control: list[ConversationUsage], excluded_count: int
) -> Iterator[str]:
    for name, arm in (("Held out", _summarize_arm(control)), ("Through Foregone", _summarize_arm(treated))):
        if count := arm["unmeasured"]:
            listed_ids = ", ".join(arm["unmeasured_ids"]) + (", ..." if count > _MAX_LISTED_IDS else "")
            yield f"{name}, but excluded because a call reported no usage: {count:,} ({listed_ids})."
    if excluded_count:
        yield f"Excluded as not eligible for plans, or outside the holdout period: {excluded_count:,}."
    first, last = control[-1].started_at, control[0].started_at
    outside_count = sum(not first <= usage.started_at <= last for usage in treated)
    if len(control) >= MIN_GROUP_SIZE and outside_count > len(treated) / 4:
        yield (
            f"The arms cover different periods: {outside_count:,} conversations began before the first control "
            f"({first}) or after the last ({last}). `foregone holdout --since` excludes the earlier ones."
        )


def format_holdout_report(report: Json) -> Iterator[str]:
    for route in report["routes"]:
        yield f"{format_inline(route['harness'])} with {format_inline(route['model'] or None)}. {route['words']}"
        rows = [
            ("", "HELD OUT", "FOREGONE", "SAVED (95% INTERVAL)"),
            ("Conversations", route["control"]["measured"], route["treated"]["measured"], ""),
            _format_row(route["usd"], "${:,.4f}") if route["usd"] else ("Dollars", "unpriced", "unpriced", ""),
            *map(_format_row, route["measures"].values()),
        ]
        yield from format_columns(rows, indent="  ")
        yield f"  {_RATIOS_NOTE.format_map(route['prices'])}"
        yield from (f"  {format_inline(note)}" for note in route["notes"])
        yield ""
    if report["routes"]:
        yield 'Means per conversation. Dollars are list prices; [prices."MODEL"] in the configuration file sets others.'
    yield report["caveat"]


def _format_row(measure: Json, template: str = "{:,.1f}") -> tuple[str | None, ...]:
    means = (None if measure[arm] is None else template.format(measure[arm]) for arm in ("control", "treated"))
    saving = measure["saving"] and "{value:.1%} ({low:.1%} to {high:.1%})".format_map(measure["saving"])
    return measure["label"], *means, saving or "not enough data"
