"""One row of the cost report."""

from collections import Counter
from dataclasses import dataclass, field

from guards.cost.context import limit_sizes
from guards.cost.misses import MissCause
from guards.cost.prices import BYTES_PER_TOKEN
from guards.exact_json import Json

COUNTS = ("calls", "unpriced_calls", "calls_without_usage", "failed_calls", "renewal_calls")
SECTIONS = {
    "parts": ("cache_read", "first_write", "input", "output", "cache_miss", "renewal"),
    "misses": tuple(cause.value for cause in MissCause),
    "foregone": ("renewals", "plan_prompt", "retries"),
}

_FRACTION_DIGITS = 9
_REPORTED_NAME_COUNT = 50
_RETAINED_NAME_COUNT = 500


@dataclass(slots=True)
class Totals:
    amounts: dict[str, float] = field(default_factory=dict)
    """Calls by the names in `COUNTS`, and dollars by the names in `SECTIONS`."""
    schema_bytes: Counter[str] = field(default_factory=Counter)
    result_bytes: Counter[str] = field(default_factory=Counter)

    def add_amounts(self, amounts: dict[str, float]) -> None:
        for name, amount in amounts.items():
            self.amounts[name] = self.amounts.get(name, 0) + amount

    def add_sizes(self, schema_bytes: dict[str, int], result_bytes: dict[str, int]) -> None:
        self.schema_bytes = _add_sizes(self.schema_bytes, schema_bytes)
        self.result_bytes = _add_sizes(self.result_bytes, result_bytes)

    def to_json(self, key: str | None) -> Json:
        return {
            "key": key,
            **{name: int(self.amounts.get(name, 0)) for name in COUNTS},
            "usd": self._sum_dollars(*SECTIONS["parts"]),
            **{section: {name: self._sum_dollars(name) for name in names} for section, names in SECTIONS.items()},
            "context": {"schemas": _estimate_tokens(self.schema_bytes), "results": _estimate_tokens(self.result_bytes)},
        }

    def _sum_dollars(self, *names: str) -> float:
        return max(0.0, round(sum(self.amounts.get(name, 0.0) for name in names), _FRACTION_DIGITS))


def _add_sizes(totals: Counter[str], sizes: dict[str, int]) -> Counter[str]:
    if sizes:
        totals.update(sizes)
    return Counter(limit_sizes(totals, _RETAINED_NAME_COUNT)) if len(totals) > 2 * _RETAINED_NAME_COUNT else totals


def _estimate_tokens(sizes: Counter[str]) -> dict[str, int]:
    return {name: -(-size // BYTES_PER_TOKEN) for name, size in limit_sizes(sizes, _REPORTED_NAME_COUNT).items()}
