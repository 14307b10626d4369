"""Import experiences from the unsigned ledger files of the harness2-recursion plugins."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from guards import exact_json
from guards.exact_json import Json
from proxy.improve.rules.candidates import COMPONENTS
from proxy.improve.rules.experience import (
    MAX_CONDITION,
    Adoption,
    Experience,
    ExperienceCondition,
    derive_experience,
    rank_experiences,
)
from proxy.improve.rules.trials import Trial

RENAMED_COMPONENTS = {
    "tool-definitions": "tool-guidance",
    "tool-policy": "guardrails",
    "verification": "guardrails",
    "context-assembly": "system-prompt",
    "experience-memory": "memory",
    "subagent-composition": "subagents",
    "workflow-control": "skills",
}
_VERSIONS = ("harness2-ledger/v2", "harness2-ledger/v3")
_MALFORMED_ERRORS = (LookupError, TypeError, AttributeError, ValueError, OverflowError, msgspec.ValidationError)


class ForegoneLedgerError(Exception):
    """The file is Foregone's ledger, which has the same version string but only digests of an experience's text."""


@dataclass
class Harness2Importer:
    records: int = 0
    messages: list[str] = field(default_factory=list)
    _experiences: dict[str, Experience] = field(default_factory=dict)
    _probes: dict[str, Json] = field(default_factory=dict)

    @property
    def experiences(self) -> list[Experience]:
        return rank_experiences(reversed(self._experiences.values()))

    def import_lines(self, name: str, lines: Iterable[str]) -> None:
        """Raises ForegoneLedgerError."""
        for line_number, line in enumerate(lines, 1):
            try:
                skipped = list(self._import_record(exact_json.loads(line, allow_nan=True))) if line.strip() else []
            except exact_json.InvalidJson:
                skipped = ["the line is not JSON"]
            except _MALFORMED_ERRORS as error:
                skipped = [f"the record is malformed ({error!r})"]
            self.messages += (f"{name}, line {line_number}: skipped: {reason}" for reason in skipped)

    def _import_record(self, record: Json) -> Iterator[str]:
        """Import one record, and yield the reason for each skipped item."""
        if record.get("version", record.get("schema")) not in _VERSIONS:
            yield "the line is not a harness2-ledger v2 or v3 record"
            return
        if record.keys() >= {"chain", "signature"}:
            raise ForegoneLedgerError
        event, payload = record.get("event") or record["type"], record["payload"]
        self.records += 1
        if event == "probe/completed":
            self._probes[payload["cycleId"]] = payload
        elif event == "compose/applied":
            yield from self._import_decision(payload, "accepted", payload["appliedCandidateIds"])
        elif event == "compose/rejected" and payload["reason"] == "regression":
            yield from self._import_decision(payload, "rejected", payload.get("rejectedCandidateIds"))

    def _import_decision(self, compose: Json, adoption: Adoption, candidates: list[str] | None) -> Iterator[str]:
        cycle = self._probes.pop(compose["cycleId"], {}) | compose
        trials = cycle.get("trials", [])
        condition = ExperienceCondition(str(cycle.get("evidenceSummary") or "unknown failure")[:MAX_CONDITION])
        for candidate in candidates or dict.fromkeys(trial["candidateId"] for trial in trials):
            valid_trials = [trial for trial in trials if trial["candidateId"] == candidate and trial["valid"]]
            stored_component = (
                (valid_trials[0].get("component") or _find_applied_component(compose, candidate))
                if valid_trials
                else None
            )
            if not valid_trials:
                yield f"{candidate} has no valid trial"
            elif (component := RENAMED_COMPONENTS.get(str(stored_component), stored_component)) not in COMPONENTS:
                yield f"the component {stored_component!r} of {candidate} is unknown"
            else:
                converted = [
                    _convert_trial(trial | {"component": component}, cycle["baselineMetrics"]) for trial in valid_trials
                ]
                migrated_from = stored_component if stored_component != component else None
                entry = derive_experience(
                    str(compose["cycleId"]), condition, converted, candidate, adoption, migrated_from=migrated_from
                )
                assert entry is not None
                self._experiences[entry.id] = entry.merge_with(self._experiences.pop(entry.id, None))


def _find_applied_component(compose: Json, candidate: str) -> str | None:
    """Find the component in the compose record, because a v2 trial may omit it."""
    candidates, components = compose.get("appliedCandidateIds", []), compose.get("appliedComponents", [])
    return components[candidates.index(candidate)] if len(candidates) == len(components) > 0 else None


def _convert_trial(trial: Json, baseline: Json) -> Trial:
    defaults = {"candidateType": "unknown", "operation": "unknown", "editContentHash": trial["candidateId"]}
    metrics = {"metrics": _convert_metrics(trial["metrics"]), "controlMetrics": _convert_metrics(baseline)}
    return msgspec.convert(defaults | trial | metrics, Trial)


def _convert_metrics(metrics: Json) -> Json:
    counts = {name: round(metrics[name]) for name in ("toolFailures", "stepCount", "tokenCost", "durationMs")}
    merged = {"tokenCostSource": "estimated", "cachedTokens": 0, "price": metrics["tokenCost"]} | metrics | counts
    # msgspec rejects the float subclass in which exact_json keeps a literal such as 80.50.
    return merged | {"price": float(merged["price"])}
