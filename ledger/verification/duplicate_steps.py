"""Detecting a step that was served twice. Substitutions go into a temporary database, so that memory is bounded."""

import sqlite3
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ledger.verification.chains import Envelope

_DUPLICATES_QUERY = """
    SELECT step_id, chain, max(seq), sum(served_count) FROM steps
    WHERE step_id IN (SELECT step_id FROM steps GROUP BY step_id HAVING sum(served_count) > 1)
    GROUP BY step_id, chain HAVING sum(served_count) > 0 ORDER BY step_id
"""


class StepCount(NamedTuple):
    """How often one chain records a step as served, net of `not-served` records."""

    step_id: str
    chain: str
    seq: int
    served_count: int


class DuplicateStepDetector:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(f"CREATE TABLE steps ({', '.join(StepCount._fields)})")

    def add_record(self, record: Envelope) -> None:
        is_cancellation = record.event == "step/uncertified" and record.payload["reason"] == "not-served"
        if is_cancellation or record.event == "step/substituted":
            row = StepCount(str(record.payload["stepId"]), record.chain, record.seq, -1 if is_cancellation else 1)
            self._database.execute("INSERT INTO steps VALUES (?, ?, ?, ?)", row)

    def iter_duplicates(self) -> Iterator[list[StepCount]]:
        """Yield the per-chain counts of each step whose total is above 1."""
        rows = map(StepCount._make, self._database.execute(_DUPLICATES_QUERY))
        for _, counts in groupby(rows, lambda row: row.step_id):
            yield list(counts)

    def close(self) -> None:
        self._database.close()
