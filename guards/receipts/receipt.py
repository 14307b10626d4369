"""A receipt: the outcome, exit code and output that were parsed from a tool result."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    RUNNING = "running"
    DENIED = "denied"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Receipt:
    """The ledger stores these fields by name, and `verify` evaluates `blocks_siblings` on the stored values."""

    outcome: Outcome
    exit_code: int | None = None
    """None unless the command's output cannot have forged it."""
    stdout: str = ""
    """Without framing, reminders or an echoed command. Holds both streams where the harness merges them."""
    stderr: str | None = None
    """None where the harness merges the streams."""
    complete: bool = True
    """False if the harness truncated the output."""
    source: Literal["profile", "signed"] = "profile"
    doubt: str | None = None
    """Why the outcome is unknown, as a fixed name such as `masked-status`. Never text from the result."""
    looks_failed: bool = False
    """The outcome is unknown and may be a failure: any command, or a result that the harness flagged as an error."""

    @property
    def blocks_siblings(self) -> bool:
        """Whether this result stops plans that belong to other calls of its turn."""
        return self.looks_failed or self.outcome in (Outcome.FAILED, Outcome.RUNNING, Outcome.DENIED)


def mark_unknown(receipt: Receipt, doubt: str) -> Receipt:
    """The same output, with a status that cannot be trusted."""
    if receipt.outcome not in (Outcome.OK, Outcome.FAILED):
        return receipt
    return replace(receipt, outcome=Outcome.UNKNOWN, exit_code=None, doubt=doubt, looks_failed=receipt.blocks_siblings)
