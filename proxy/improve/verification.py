"""Re-derive each compose decision from the trials of its `probe/completed`. Needs no content or secret."""

import math
from importlib.util import find_spec
from typing import Any

import msgspec

from guards.exact_json import Json
from ledger.verification.chains import Envelope, Fault
from proxy.improve.rules.trials import Trial

# Recorded values are rounded, and the last digits may differ between SciPy versions.
_TOLERANCE = 5e-4
_NO_PROBE = "not derivable: no probe/completed of this cycle precedes it"


class ComposeVerifier:
    """A decision follows its probe in one chain. A decision held by `observe_only` may be repeated in any chain."""

    def __init__(self) -> None:
        self.decisions = 0
        self.rederived = 0
        self.postponed: list[Envelope] = []
        """Decisions read before their probe. Logs of several processes can be concatenated in any order."""
        self._newest_probes: dict[str, Envelope] = {}
        self._held_probes: dict[str, Envelope] = {}
        self._decided_probes: set[str] = set()

    def check(self, record: Envelope) -> None:
        if record.event == "probe/completed":
            self._newest_probes[record.chain] = record
            return
        self.decisions += 1
        if probe := self._held_probes.pop(_get_probe_id(record), None) or self._newest_probes.pop(record.chain, None):
            self._check_against(probe, record)
        else:
            self.postponed.append(record)

    def check_postponed(self, record: Envelope, is_store: bool) -> None:
        """Call after the last record. A log, unlike a store, may lack a probe that another process recorded."""
        if probe := self._held_probes.pop(_get_probe_id(record), None):
            self._check_against(probe, record)
        elif _get_probe_id(record) in self._decided_probes:
            raise Fault("not derivable: another decision on its probe was final")
        elif is_store:
            raise Fault(_NO_PROBE)

    def _check_against(self, probe: Envelope, record: Envelope) -> None:
        payload = record.payload
        if probe.payload["cycleId"] != payload["cycleId"]:
            raise Fault(_NO_PROBE)
        self._decided_probes.add(probe.id)
        if payload.get("reason") == "observe-only" and payload["gate"]["verdict"] == "apply":
            self._held_probes[probe.id] = probe
        if find_spec("scipy"):
            self.rederived += _rederive_decision(
                record.event, payload, msgspec.convert(probe.payload["trials"], list[Trial])
            )

    def list_unproven(self) -> list[str]:
        if self.rederived == self.decisions:
            return []
        missing = "their trials or a newer Foregone version" if find_spec("scipy") else "SciPy (the stats extra)"
        return [f"Compose decisions not derived again: {self.decisions - self.rederived:,}. This requires {missing}."]


def _get_probe_id(decision: Envelope) -> str:
    return str(decision.payload.get("previousSnapshotRef"))


def _rederive_decision(event: str, payload: Json, trials: list[Trial]) -> bool:
    from proxy.improve.rules.gate import VERSIONS, Gate, GateParameters

    if (version := payload["gate"]["version"]) not in VERSIONS:
        return False
    trial_keys = [(trial.candidate_id, trial.task) for trial in trials]
    if len(set(trial_keys)) < len(trial_keys):
        raise Fault("not derivable: a task is counted twice for one candidate")
    gate = Gate(trials, msgspec.convert(payload["gate"], GateParameters), version)
    is_applied = event == "compose/applied"
    if (recorded := "apply" if is_applied else payload["reason"]) != gate.outcome:
        raise Fault(f"not derivable: the recorded outcome is {recorded}, but its trials yield {gate.outcome}")
    if not _matches_candidates(payload, trials, gate.picked if is_applied else None):
        raise Fault("not derivable: the record names other candidates or edits than its trials")
    if not _is_close(payload["gate"], gate.report()):
        raise Fault("not derivable: the gate's values do not match the trials")
    return True


def _matches_candidates(payload: Json, trials: list[Trial], applied: str | None) -> bool:
    if applied is None:
        return set(payload["rejectedCandidateIds"]) == {trial.candidate_id for trial in trials}
    edit = next(trial for trial in trials if trial.candidate_id == applied).edit
    recorded = payload["appliedCandidateIds"], payload["appliedEdits"], payload["appliedComponents"]
    return recorded == ([applied], [edit], [edit["component"]])


def _is_close(recorded: Any, derived: Any) -> bool:
    if isinstance(derived, dict) and isinstance(recorded, dict):
        return recorded.keys() == derived.keys() and all(_is_close(recorded[name], derived[name]) for name in derived)
    if isinstance(derived, float) and isinstance(recorded, (int, float)):
        return math.isclose(recorded, derived, abs_tol=_TOLERANCE)
    return bool(recorded == derived)
