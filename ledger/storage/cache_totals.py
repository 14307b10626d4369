"""The totals of a conversation that depend on the order of its records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from ledger.storage.store import Session, execute_in


@dataclass(slots=True)
class CacheTotals:
    """The fields are columns of the `conversations` table, in order."""

    shared_prefix_tokens: int = 0
    """The tokens that the first call read from the cache, which other conversations must have written."""
    lost_cache_tokens: int = 0
    """The tokens that were cached before a served step, and that the call after it did not read from the cache."""
    last_cache_tokens: int = 0
    """The tokens that the last call read from or wrote to the cache."""
    steps_since_call: int = 0

    def add_counts(self, counts: Mapping[str, int], is_first_call: bool) -> None:
        """`counts` are the counter increments of one record."""
        self.steps_since_call += counts.get("substitutions", 0)
        if not counts.get("measured_calls"):
            return
        cached = counts["cached_tokens"]
        if is_first_call:
            self.shared_prefix_tokens = cached
        if self.steps_since_call > 0:
            self.lost_cache_tokens += max(0, min(self.last_cache_tokens, counts["input_tokens"]) - cached)
        self.last_cache_tokens, self.steps_since_call = cached + counts["cache_write_tokens"], 0


CACHE_COLUMNS = tuple(field.name for field in fields(CacheTotals))


def load_cache_totals(session: Session, conversations: Sequence[str]) -> dict[str, CacheTotals]:
    """Return the stored totals of those `conversations` that have a call with usage."""
    query = f"SELECT id, {', '.join(CACHE_COLUMNS)} FROM conversations WHERE measured_calls > 0 AND id IN"
    return {name: CacheTotals(*values) for name, *values in execute_in(session, query, conversations)}
