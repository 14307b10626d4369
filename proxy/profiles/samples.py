"""Evaluates a profile on recorded tool results."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from guards import exact_json
from guards.history.entries import Call, Result
from guards.history.tools import Tool
from guards.receipts.profile import Profile, apply_result_status
from guards.receipts.receipt import Outcome, Receipt
from proxy.dialects import read_result
from proxy.state.settings import format_validation_error
from proxy.system.errors import UsageError
from proxy.system.paths import JSON_LINES_HINT, open_text


class Sample(BaseModel):
    tool: str
    arguments: dict[str, Any] | str
    result: dict[str, Any] | str
    """The result's text, or its whole item in any dialect."""
    is_error: bool | None = None
    harness: str | None = None
    case: str | None = None
    true_outcome: Literal["ok", "failed", "running", "denied", "timeout"] | None = None


@dataclass(frozen=True)
class SampleEvaluation:
    line: int
    sample: Sample
    reported: Receipt
    """What the harness reported."""
    receipt: Receipt
    """What a guard evaluates."""
    interrupted: bool

    @property
    def is_wrong(self) -> bool:
        return self.reported.outcome is Outcome.OK and self.sample.true_outcome not in (None, "ok")

    def as_json(self) -> exact_json.Json:
        receipt = self.receipt
        return {
            "line": self.line,
            "case": self.sample.case,
            "tool": self.sample.tool,
            "true_outcome": self.sample.true_outcome,
            "reported": self.reported.outcome.value,
            "outcome": receipt.outcome.value,
            "doubt": receipt.doubt,
            "exit_code": receipt.exit_code,
            "stdout": receipt.stdout,
            "stderr": receipt.stderr,
            "complete": receipt.complete,
            "interrupted": self.interrupted,
            "wrong": self.is_wrong,
        }


def try_profile(profile: Profile, path: Path) -> list[SampleEvaluation]:
    """If any row names this profile as its harness, rows that name another harness are skipped."""
    samples = _read_samples(path)
    if any(sample.harness == profile.name for sample in samples.values()):
        samples = {line: sample for line, sample in samples.items() if sample.harness in (None, profile.name)}
    return [
        _evaluate_sample(profile, line, sample, _parse_result(sample, f"{path}:{line}"))
        for line, sample in samples.items()
    ]


def _read_samples(path: Path) -> dict[int, Sample]:
    with open_text(path) as file:
        samples = {
            number: _parse_sample(line, f"{path}:{number}") for number, line in enumerate(file, 1) if line.strip()
        }
    if not samples:
        raise UsageError(f"{path} contains no samples")
    return samples


def _parse_sample(line: str, location: str) -> Sample:
    try:
        return Sample.model_validate(exact_json.loads(line))
    except exact_json.InvalidJson as error:
        raise UsageError(f"{location} is not JSON: {error}; {JSON_LINES_HINT}") from None
    except ValidationError as error:
        raise UsageError(f"{location}: {format_validation_error(error)}") from None


def _parse_result(sample: Sample, location: str) -> Result:
    if isinstance(sample.result, str):
        return Result("sample", [sample.result], sample.is_error)
    result = read_result(sample.result)
    if result is None:
        raise UsageError(f"{location}: result must be a string, or a tool result as the harness sends it")
    return result if sample.is_error is None else replace(result, is_error=sample.is_error)


def _evaluate_sample(profile: Profile, line: int, sample: Sample, result: Result) -> SampleEvaluation:
    freeform = isinstance(sample.arguments, str)
    call = Call(result.call_id, sample.tool, sample.arguments, freeform)
    # A sample holds no schema, so any arguments pass.
    receipt = profile.read(call, result, Tool(sample.tool, None if freeform else {}))
    reported = apply_result_status(profile.read_reported(call, result), result)
    return SampleEvaluation(line, sample, reported, receipt, profile.is_interrupted(result))
