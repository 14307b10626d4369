"""The parts of a bill that a setting addresses."""

from typing import NamedTuple

from guards.exact_json import Json

_MAX_ADVICE_COUNT = 4
_MIN_SHARE = 0.01


class _Advice(NamedTuple):
    section: str
    part: str
    setting: str | None
    """None if only the agent's configuration addresses it."""
    description: str


_ADVICE = (
    _Advice(
        "misses",
        "expired",
        'cache_renewal = "idle"',
        "The cache expired between requests. Renewal keeps a 5-minute cache while a tool runs, and with this setting "
        "after a final answer too.",
    ),
    _Advice(
        "misses",
        "tools_changed",
        None,
        "The tools changed within a conversation. Connect MCP servers before the first prompt.",
    ),
    _Advice(
        "misses",
        "system_changed",
        None,
        "The system prompt changed within a conversation. Keep times and other changing text out of it.",
    ),
    _Advice(
        "misses",
        "model_changed",
        None,
        "The model changed within a conversation. Each model has its own cache, so switch in a new conversation.",
    ),
    _Advice(
        "misses",
        "history_changed",
        None,
        "Earlier messages were edited or removed. Check how often the agent prunes its history.",
    ),
    _Advice("misses", "trimmed", "trim = false", "Each trim makes the provider cache the rest of the history again."),
    _Advice(
        "parts",
        "cache_read",
        "trim = true",
        "Each request reads the whole history again. Trimming shortens old results, which the model then cannot see.",
    ),
    _Advice(
        "foregone",
        "renewals",
        'cache_renewal = "off"',
        "Renewals are billed as reads. Without them, the cache expires during long waits and is written again.",
    ),
    _Advice(
        "foregone",
        "plan_prompt",
        "holdout = 0.2",
        "The plan prompt is part of each request. With a control group, `foregone holdout` measures whether it pays.",
    ),
)


def list_advice(total: Json) -> list[Json]:
    """Return the largest addressable parts of the row `total`. `usd` is what a part cost, not what would be saved."""
    by_setting: dict[str, Json] = {}
    for section, part, setting, description in sorted(_ADVICE, key=lambda each: -total[each.section][each.part]):
        if total[section][part] > _MIN_SHARE * total["usd"]:
            # Two parts can call for opposite values of one setting. The larger part decides.
            entry = {"part": part, "usd": total[section][part], "setting": setting, "description": description}
            by_setting.setdefault((setting or part).partition(" ")[0], entry)
    return list(by_setting.values())[:_MAX_ADVICE_COUNT]
