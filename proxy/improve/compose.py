"""Compose: record a cycle's decision, its revision and its experiences in one transaction."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec

from ledger.changes import Event
from ledger.maintenance import revisions
from ledger.storage.transaction import Transaction
from proxy.improve.prober import Prober
from proxy.improve.rules.candidates import Candidate, apply_edit
from proxy.improve.rules.experience import Adoption, Experience, ExperienceCondition, derive_experience
from proxy.improve.rules.gate import Gate, GateParameters
from proxy.improve.rules.trials import Trial, compute_means, get_valid_pairs
from proxy.improve.store import cycles, experience
from proxy.system.errors import CommandError

Reflect = Callable[[Experience], Awaitable[Experience]]


async def compose_decision(
    prober: Prober,
    candidates: Mapping[str, Candidate],
    trials: Sequence[Trial],
    parameters: GateParameters,
    summary: str,
    reflect: Reflect | None = None,
) -> None:
    # The statistics are too slow to run in a transaction, which only checks that the parent is still active.
    gate = await asyncio.to_thread(Gate, trials, parameters)
    report = await asyncio.to_thread(gate.report)
    experiences = _derive_experiences(prober.cycle.id, gate, candidates, trials, summary)
    experiences = [await reflect(entry) for entry in experiences] if reflect else experiences
    cycle, keys = prober.cycle, prober.ledger.keys
    held_probe = cycle.probe_record if cycle.state == "held" else None

    def commit(transaction: Transaction) -> bool:
        if (stored := cycles.find_newest_cycle(transaction, "id", cycle.id)) and stored.state == "closed":
            raise CommandError(f"another process has decided {cycle.id}")
        parent = revisions.get_active_revision(transaction, keys, cycle.scope) if cycle.route else None
        if parent and parameters.parent_is_active and parent.id != cycle.parent:
            return False
        probe = held_probe or prober.record_probe(transaction, trials, summary, trigger=cycle.trigger).id
        payload = (
            prober.get_record_fields()
            | {"gate": report, "previousSnapshotRef": probe}
            | _compute_test_means(trials, gate.picked)
        )
        if gate.outcome == "apply":
            assert gate.picked is not None and parent is not None
            revision = apply_edit(parent, candidates[gate.picked].edit)
            payload |= _describe_applied_edit(trials, gate.picked) | {"revision": revision.id}
            record = transaction.apply(Event("compose/applied", payload))
            revisions.push_revision(transaction, keys, cycle.scope, revision, record)
        else:
            payload |= {"reason": gate.outcome, "rejectedCandidateIds": gate.candidates}
            record = transaction.apply(Event("compose/rejected", payload))
        for entry in experiences:
            experience.save_experience(transaction, keys, cycle.scope, entry)
        prober.close_cycle(
            transaction, record, "held" if parameters.observe_only and gate.verdict == "apply" else "closed"
        )
        return True

    if not await prober.transact(commit):
        await compose_decision(
            prober, candidates, trials, msgspec.structs.replace(parameters, parent_is_active=False), summary
        )


def _derive_experiences(
    cycle_id: str, gate: Gate, candidates: Mapping[str, Candidate], trials: Sequence[Trial], summary: str
) -> list[Experience]:
    adoptions: dict[str, Adoption] = dict.fromkeys(gate.harmful, "rejected")
    if gate.verdict == "apply" and gate.picked:
        adoptions[gate.picked] = "accepted"
    condition, held_back = ExperienceCondition(summary), gate.parameters.observe_only
    entries = [
        derive_experience(
            cycle_id, condition, trials, name, adoption, content=candidates[name].edit.content, held_back=held_back
        )
        for name, adoption in adoptions.items()
    ]
    return [entry for entry in entries if entry]


def _describe_applied_edit(trials: Sequence[Trial], picked: str) -> dict[str, Any]:
    edit = next(trial for trial in trials if trial.candidate_id == picked).edit
    return {
        "appliedCandidateIds": [picked],
        "appliedEdits": [edit],
        "appliedComponents": [edit["component"]],
        "applyMode": "next-task-ledger",
    }


def _compute_test_means(trials: Sequence[Trial], picked: str | None) -> dict[str, Any]:
    """Return the mean metrics of both arms on the test tasks."""
    pairs = get_valid_pairs([trial for trial in trials if (trial.part, trial.candidate_id) == ("test", picked)])
    return {
        "baselineMetrics": compute_means([old for old, _ in pairs]),
        "candidateMetrics": compute_means([new for _, new in pairs]),
    }
