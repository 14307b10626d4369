"""Formats an estimate as text for a terminal, and as an SVG bar chart."""

import textwrap
from collections.abc import Iterator
from html import escape

from guards.exact_json import Json
from proxy.system.text import format_columns, format_inline

_MEASURES = {
    "calls": "Provider calls",
    "input_tokens": "Input tokens",
    "price": "Price",
    "cautious_price": "Price, reasoning paid",
}

_WIDTH, _PLOT_LEFT, _PLOT_WIDTH = 720, 230, 420
_HEADER_HEIGHT, _TITLE_HEIGHT, _ROW_HEIGHT, _BAR_HEIGHT, _FOOTER_HEIGHT = 76, 30, 34, 13, 34
_ARMS = {"foregone": ("Foregone", "#1f6fb2"), "trimmed": ("with --trim", "#d9822b")}
_MAX_CHARTED_FILES = 8
_CHART_CAVEAT = "A ceiling: the plans were made with hindsight, and task success is not measured."


_PART_LABELS = {
    "cache_read": "Cache reads",
    "first_write": "First writes",
    "cache_miss": "Cache misses",
    "input": "Uncached input",
    "output": "Output",
}
_SETTING_LABELS = {"default": "Default", "idle": 'cache_renewal = "idle"', "trim_only": "--trim"}
_PLAN_LABELS = {"foregone": "Plans (a ceiling)", "trimmed": "Plans and --trim (a ceiling)"}
_MAX_LISTED_ERRORS = 5


def format_estimate(report: Json, lists_files: bool = False) -> Iterator[str]:
    """With `lists_files`, also print each file, the reasons for provider calls, and all skipped input."""
    for section in [report["total"], *(report["files"] if lists_files else ())]:
        yield from _format_section(section, report)
        if lists_files:
            yield "  Reasons for the remaining provider calls:"
            yield from format_columns([(r["count"], r["name"], r["words"]) for r in section["remaining_calls"]], "    ")
        yield ""
    skipped = [f"Skipped: {error}" for error in report["skipped"]]
    skipped += [f"Excluded because it contains no model reply: {name}" for name in report["empty_files"]]
    yield from map(format_inline, skipped if lists_files else skipped[:_MAX_LISTED_ERRORS])
    if not lists_files and len(skipped) > _MAX_LISTED_ERRORS:
        yield f"{len(skipped) - _MAX_LISTED_ERRORS:,} more were skipped; --files lists them."
    yield from _format_notes(report)


def _format_notes(report: Json) -> Iterator[str]:
    total, prices = report["total"], report["prices"]
    if count := total["direct"]["unpriced_calls"]:
        models = ", ".join(format_inline(model or "(no model name)") for model in total["unpriced_models"])
        yield f'Unpriced, and in no dollar figure: {count:,} calls to {models}. Add [prices."MODEL"] to the settings.'
    if total["direct"]["usd"] is None:
        yield (
            f"Percentages assume that new input costs {prices['cache_write']:g}, cached input {prices['cached']:g} "
            f"and output {prices['output']:g}."
        )
    if count := total["estimated_calls"]:
        yield f"{count:,} calls report no usage, and are estimated at 4 bytes per token under an ideal cache."
    if report["cache_renewal"] != "tools":
        yield f'The rows for --trim and plans use cache_renewal = "{report["cache_renewal"]}".'
    if not report["cache_ttl"] and not total["idle"]["renewals"] and "claude-code" in total["profiles"]:
        yield "Renewal needs the 5-minute cache of an API key; --cache-ttl 300 prices these logs on it."
    yield "Default adds missing cache breakpoints and renews the cache while a tool runs."
    yield from textwrap.wrap(report["caveat"], 100)


def _format_title(section: Json) -> str:
    count = section["conversations"]
    return f"{format_inline(section['name'])} ({count:,} conversation{'s' * (count != 1)})"


def _format_section(section: Json, report: Json) -> Iterator[str]:
    direct = section["direct"]
    basis = f"on a {report['cache_ttl']:g}-second cache" if report["cache_ttl"] else "as recorded"
    yield f"{_format_title(section)}, read as {', '.join(section['profiles'])}"
    yield f"  Bill, {basis}: {_format_usd(direct['usd'])} for {direct['calls']:,} calls"
    if usd := direct["usd"]:
        parts = [(label, direct["parts"][part]) for part, label in _PART_LABELS.items()]
        yield from format_columns([(label, _format_usd(cost), f"{cost / usd:.0%}") for label, cost in parts], "    ")
    yield ""
    rows = [["THROUGH FOREGONE", "BILL", "CHANGE", "CALLS", "RENEWALS", "CACHE BREAKS"]]
    for name, label in (_SETTING_LABELS | (_PLAN_LABELS if report["plans"] else {})).items():
        arm, percent_less = section[name], section[name]["percent_less"]
        change = f"{0 - percent_less['usd' if direct['usd'] else 'price']:+.1f}%"
        calls = f"{arm['calls']:,}" + (f" ({0 - percent_less['calls']:+.1f}%)" if percent_less["calls"] else "")
        rows.append([label, _format_usd(arm["usd"]), change, calls, arm["renewals"], arm["prefix_breaks"]])
    yield from format_columns(rows, "  ")
    if not section["foregone"]["changed_requests"]:
        yield "  Every request reached the provider byte for byte."


def _format_usd(usd: float | None) -> str:
    return "unpriced" if usd is None else f"${usd:,.4f}" if 0 < usd < 0.1 else f"${usd:,.2f}"


def render_chart(report: Json) -> str:
    sections = report["files"] if len(report["files"]) <= _MAX_CHARTED_FILES else [report["total"]]
    values = [section[arm]["percent_less"][name] for section in sections for arm in _ARMS for name in _MEASURES]
    low, high = min(0, *values), max(10, *values)
    scale = _PLOT_WIDTH / (high - low)
    section_height = _TITLE_HEIGHT + _ROW_HEIGHT * len(_MEASURES)
    height = _HEADER_HEIGHT + section_height * len(sections) + _FOOTER_HEIGHT
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img"'
        ' font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f"<title>Per cent less than going direct. {_CHART_CAVEAT}</title>",
        f'<rect width="{_WIDTH}" height="{height}" fill="#ffffff"/>',
        _render_text(20, 30, "Per cent less than going direct", 'font-size="17" font-weight="600"'),
        *_render_legend(),
    ]
    for index, section in enumerate(sections):
        shapes += _render_section(section, _HEADER_HEIGHT + index * section_height, _PLOT_LEFT - low * scale, scale)
    return "\n".join([*shapes, _render_text(20, height - 14, _CHART_CAVEAT, 'fill="#59636e"'), "</svg>\n"])


def _render_legend() -> Iterator[str]:
    for index, (label, colour) in enumerate(_ARMS.values()):
        yield _render_bar(20 + 110 * index, 46, _BAR_HEIGHT, colour)
        yield _render_text(39 + 110 * index, 57, label)


def _render_section(section: Json, top: float, zero_x: float, scale: float) -> Iterator[str]:
    yield _render_text(20, top + 18, _format_title(section), 'font-weight="600"')
    for row, (name, label) in enumerate(_MEASURES.items()):
        y = top + _TITLE_HEIGHT + row * _ROW_HEIGHT
        yield _render_text(36, y + 18, label)
        for index, (arm, (_, colour)) in enumerate(_ARMS.items()):
            value, bar_top = section[arm]["percent_less"][name], y + index * (_BAR_HEIGHT + 1)
            yield _render_bar(zero_x + min(0, value) * scale, bar_top, abs(value) * scale, colour)
            yield _render_text(zero_x + max(0, value) * scale + 5, bar_top + 11, f"{value:.1f}", 'font-size="11"')
    yield f'<path d="M{zero_x:.1f} {top + _TITLE_HEIGHT - 3}v{_ROW_HEIGHT * len(_MEASURES)}" stroke="#59636e"/>'


def _render_bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_BAR_HEIGHT}" fill="{colour}"/>'


def _render_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
