"""Joining each substitution or deferral with its result, for `foregone audit`."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from ledger.verification.sources import ScanResult, UnreadableLog

EVENTS = ("step/substituted", "step/deferred", "step/certified", "step/uncertified")

# Rows are buffered until an earlier step's result arrives, to keep their order. This bounds the buffer.
_MAX_BUFFERED_ROWS = 10_000


class _Receipt(msgspec.Struct, rename="camel"):
    outcome: str
    exit_code: int | None = None


class _Payload(msgspec.Struct, rename="camel"):
    conversation: str | None
    harness: str | None
    model: str
    step: int
    tool: str
    step_id: str = ""
    verdict: str | None = None
    reason: str | None = None
    result: _Receipt | None = None


class _StepRecord(msgspec.Struct, rename="camel"):
    id: str
    event: str
    chain: str
    recorded_at: str
    payload: _Payload


@dataclass(slots=True)
class Decision:
    time: str
    conversation: str | None
    harness: str | None
    model: str
    tool: str
    step: int
    decision: str
    """substituted, deferred, or not-served for a step whose record was not durable in time."""
    verdict: str | None
    reason: str | None
    record: str
    certified: bool = False
    certificate: str | None = None
    outcome: str | None = None
    """The outcome of the step itself, once its result has arrived."""
    exit_code: int | None = None


def iter_decisions(source: Iterable[ScanResult]) -> Iterator[Decision]:
    buffered: OrderedDict[str, Decision] = OrderedDict()
    # By step id, then by chain: after a store failure, two proxies may each have a record of one step.
    awaiting: dict[str, dict[str, Decision]] = {}
    unresolved: set[str] = set()
    early_results: dict[str, _StepRecord] = {}
    for record in _iter_step_records(source):
        step_id = record.payload.step_id
        if record.event in ("step/substituted", "step/deferred"):
            row = buffered[record.id] = _create_decision(record)
            if step_id in early_results:
                _apply_result(row, early_results.pop(step_id))
            elif step_id:
                awaiting.setdefault(step_id, {})[record.chain] = row
                unresolved.add(row.record)
        elif rows_by_chain := awaiting.get(step_id):
            awaiting_row = rows_by_chain.pop(record.chain, None) or rows_by_chain.popitem()[1]
            if not rows_by_chain:
                del awaiting[step_id]
            _apply_result(awaiting_row, record)
            unresolved.discard(awaiting_row.record)
            buffered.setdefault(awaiting_row.record, awaiting_row)
        else:
            # One replica's log may come before that of the replica which served the step.
            early_results[step_id] = record
        while buffered and (next(iter(buffered)) not in unresolved or len(buffered) > _MAX_BUFFERED_ROWS):
            if (oldest := buffered.popitem(last=False)[1]).record not in unresolved:
                yield oldest
    yield from (
        row for rows_by_chain in awaiting.values() for row in rows_by_chain.values() if row.record not in buffered
    )
    yield from buffered.values()


def _iter_step_records(source: Iterable[ScanResult]) -> Iterator[_StepRecord]:
    for location, value in source:
        if isinstance(value, dict) and value.get("event") in EVENTS:
            try:
                yield msgspec.convert(value, _StepRecord)
            except msgspec.ValidationError as error:
                raise UnreadableLog(f"the record at {location} is malformed: {error}") from None


def _create_decision(record: _StepRecord) -> Decision:
    step = record.payload
    return Decision(
        time=record.recorded_at,
        conversation=step.conversation,
        harness=step.harness,
        model=step.model,
        tool=step.tool,
        step=step.step,
        decision=record.event.removeprefix("step/"),
        verdict=step.verdict,
        reason=step.reason,
        record=record.id,
    )


def _apply_result(row: Decision, result_record: _StepRecord) -> None:
    if result := result_record.payload.result:
        row.certified, row.certificate, row.outcome, row.exit_code = (
            True,
            result_record.id,
            result.outcome,
            result.exit_code,
        )
    row.reason = result_record.payload.reason
    if row.reason == "not-served":
        row.decision = "not-served"
