"""A step's condition on the receipt of the call before it."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict

from guards import exact_json
from guards.receipts.receipt import Outcome, Receipt


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNKNOWN = "unknown"


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class JsonEquals(_StrictModel):
    path: list[str | int]
    value: Any


class Guard(_StrictModel):
    """A conjunction. Unless it names `return_code`, the call must also have succeeded."""

    return_code: int | None = None
    stdout_contains: str | list[str] | None = None
    stdout_lacks: str | list[str] | None = None
    stdout_equals: str | None = None
    stderr_empty: bool | None = None
    json_equals: JsonEquals | None = None

    def check(self, receipt: Receipt) -> Verdict:
        if receipt.outcome is Outcome.DENIED:
            return Verdict.FAIL
        if receipt.outcome in (Outcome.RUNNING, Outcome.UNKNOWN):
            return Verdict.UNKNOWN
        results = set(self._evaluate_conditions(receipt))
        if False in results:
            return Verdict.FAIL
        return Verdict.UNKNOWN if None in results else Verdict.PASS

    def _evaluate_conditions(self, receipt: Receipt) -> Iterator[bool | None]:
        """Whether each condition holds; None where the receipt does not determine it."""
        yield _has_exit_code(receipt, self.return_code or 0)
        for text in _to_list(self.stdout_contains):
            yield _contains_text(receipt, text)
        for text in _to_list(self.stdout_lacks):
            is_found = _contains_text(receipt, text)
            yield None if is_found is None else not is_found
        if self.stdout_equals is not None:
            # Some harnesses drop the final newline, so it cannot count.
            is_equal = receipt.stdout.rstrip("\r\n") == self.stdout_equals.rstrip("\r\n")
            yield is_equal if receipt.complete else None
        if self.stderr_empty is not None:
            is_known = receipt.stderr is not None and (receipt.complete or receipt.stderr != "")
            yield (receipt.stderr == "") == self.stderr_empty if is_known else None
        if self.json_equals is not None:
            yield _matches_json(receipt, self.json_equals)


def _to_list(texts: str | list[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else texts or []


def _has_exit_code(receipt: Receipt, code: int) -> bool | None:
    succeeded = receipt.outcome is Outcome.OK
    if code == 0 or succeeded:
        return code == 0 and succeeded
    return None if receipt.exit_code is None else receipt.exit_code == code


def _contains_text(receipt: Receipt, text: str) -> bool | None:
    if text in receipt.stdout:
        return True
    return False if receipt.complete else None


def _matches_json(receipt: Receipt, condition: JsonEquals) -> bool | None:
    if not receipt.complete:
        return None
    try:
        value = exact_json.loads(receipt.stdout)
    except exact_json.InvalidJson:
        return None
    for key in condition.path:
        in_object = isinstance(value, dict) and key in value
        in_array = isinstance(value, list) and isinstance(key, int) and 0 <= key < len(value)
        if not (in_object or in_array):
            return False
        value = value[key]
    return exact_json.is_equal(value, condition.value)
