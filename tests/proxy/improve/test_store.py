"""Revisions and the experience library on both stores, and the verification of decisions."""

import sys
from itertools import groupby

import msgspec
import pytest

from guards.plans.revision import Revision
from ledger.changes import Event
from ledger.maintenance import revisions
from ledger.maintenance.revisions import Scope
from ledger.queries.records import iter_records
from ledger.verification.sources import scan_records
from ledger.verification.verifier import Verifier
from proxy.improve.rules.experience import Experience, ExperienceCondition
from proxy.improve.rules.gate import VERSIONS, Gate, GateParameters
from proxy.improve.rules.trials import AttemptMetrics, Trial
from proxy.improve.store import experience, queries
from proxy.improve.verification import ComposeVerifier
from proxy.state.settings import Settings
from proxy.state.stores import open_ledger, read_store

SCOPE, OTHER_SCOPE = Scope("", "pi", "m"), Scope("other", "pi", "m")


@pytest.fixture
def sqlite_settings(tmp_path):
    return Settings(state_dir=tmp_path / "state", store_timeout=10)


@pytest.fixture
def settings(tmp_path, store):
    return Settings(state_dir=tmp_path / "state", store=store, store_timeout=10)


async def test_a_rollback_includes_descendants_and_ignores_other_scopes(settings):
    created = [Revision(sections={"memory": text}) for text in "abcd"]
    async with open_ledger(settings, False) as ledger:

        def write_records(transaction):
            for scope, revision in zip((SCOPE, SCOPE, SCOPE, OTHER_SCOPE), created, strict=True):
                parent = revisions.get_active_revision(transaction, ledger.keys, scope)
                record = transaction.apply(Event("test/applied", {"parentRevision": parent.id, "cycleId": "c"}))
                revisions.push_revision(transaction, ledger.keys, scope, revision, record)
            before = [item["state"] for item in queries.list_revisions(transaction)]
            [rollback] = revisions.roll_back(transaction, created[1].id)
            return (
                before,
                rollback.payload,
                [revisions.get_active_revision(transaction, ledger.keys, item) for item in (SCOPE, OTHER_SCOPE)],
            )

        before, rollback, active = await ledger.transact(write_records)
    assert before == ["active", "active", "superseded", "superseded"]
    assert (rollback["rolledBack"], rollback["revision"]) == ([created[1].id, created[2].id], created[0].id)
    assert active == [created[0], created[3]]


async def test_above_200_experiences_the_least_confident_and_oldest_are_evicted(settings):
    async with open_ledger(settings, False) as ledger:

        def write_records(transaction):
            for n in range(202):
                transaction.apply(Event("test/decided", {}))
                trials = 1 if n == 50 else 3
                created = Experience(
                    ExperienceCondition(""), "a", "memory", "add", str(n), "accepted", trials, "measured", {}, ("c",)
                )
                experience.save_experience(transaction, ledger.keys, SCOPE, created)
            return {int(item.content_hash) for item in experience.list_in_scope(transaction, ledger.keys, SCOPE)}

        assert set(range(202)) - await ledger.transact(write_records, 60) == {0, 50}


def build_payloads(price=700, succeeds=True, version=VERSIONS[-1]):
    """Return the payloads of a probe and its decision, which is `apply` if the price is lower."""
    old, new = (AttemptMetrics(succeeds, 0, 1, cost, "measured", 0, 0, cost) for cost in (1000, price))
    trials = [
        Trial("a", "domain", "memory", "add", "h", True, "test" if n else "validation", str(n), new, old)
        for n in range(30)
    ]
    gate = Gate(trials, GateParameters(0.1, observe_only=False), version).report()
    applied = {"appliedCandidateIds": ["a"], "appliedEdits": [trials[0].edit], "appliedComponents": ["memory"]}
    return {"cycleId": "c", "trials": msgspec.to_builtins(trials)}, {"cycleId": "c", "gate": gate} | applied


async def verify_payloads(settings, probe, compose, event="compose/applied", skip=0):
    async with open_ledger(settings, False) as ledger:
        await ledger.commit(Event("probe/completed", probe), Event(event, compose))
        stored = await ledger.read(lambda session: list(iter_records(session)))
    return Verifier(ComposeVerifier()).run(scan_records(stored[skip:]))


async def test_a_valid_decision_is_rederived(sqlite_settings):
    report = await verify_payloads(sqlite_settings, *build_payloads())
    assert (report["ok"], report["decisions"], report["decisions_rederived"]) == (True, 1, 1)


@pytest.mark.parametrize(("version", "is_valid"), [("foregone-gate/v1", True), ("foregone-gate/v2", False)])
async def test_a_decision_derives_by_the_rules_of_its_own_version(sqlite_settings, version, is_valid):
    report = await verify_payloads(sqlite_settings, *build_payloads(succeeds=False, version=version))
    assert (report["ok"], report["decisions_rederived"]) == (is_valid, int(is_valid))


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda probe, compose: probe.update(build_payloads(1000)[0]), "is apply, but its trials yield low-evidence"),
        (lambda probe, compose: compose["gate"].update(observeOnly=True), "its trials yield observe-only"),
        (lambda probe, compose: compose["gate"]["test"]["cost"].update(high=-0.9), "values do not match"),
        (lambda probe, compose: compose["appliedEdits"][0].update(contentHash="x"), "other candidates or edits"),
        (lambda probe, compose: probe["trials"].append(probe["trials"][-1]), "counted twice"),
        (lambda probe, compose: probe.update(cycleId="another"), "no probe/completed"),
        (lambda probe, compose: compose.pop("gate"), "malformed"),
    ],
)
async def test_a_signed_decision_that_contradicts_its_trials_fails(sqlite_settings, tamper, message):
    probe, compose = build_payloads()
    tamper(probe, compose)
    assert message in (await verify_payloads(sqlite_settings, probe, compose))["fault"]["reason"]


async def test_a_log_that_begins_after_the_probe_reports_the_decision_as_unproven(sqlite_settings):
    report = await verify_payloads(sqlite_settings, *build_payloads(), skip=2)
    assert report["ok"] and any("This requires their trials" in note for note in report["unproven"])


@pytest.mark.parametrize("is_probed_again", [False, True])
async def test_a_held_decision_is_applied_on_its_own_probe_or_on_a_copy(sqlite_settings, is_probed_again):
    probe, applied = build_payloads()
    gate = applied["gate"] | {"observeOnly": True}
    held = {"cycleId": "c", "gate": gate, "reason": "observe-only", "rejectedCandidateIds": ["a"]}
    async with open_ledger(sqlite_settings, False) as ledger:

        def write_records(transaction):
            probe_record = transaction.apply(Event("probe/completed", probe))
            transaction.apply(Event("compose/rejected", held))
            if is_probed_again:
                probe_record = transaction.apply(Event("probe/completed", probe))
            transaction.apply(Event("compose/applied", applied | {"previousSnapshotRef": probe_record.id}))
            return list(iter_records(transaction))

        report = Verifier(ComposeVerifier()).run(scan_records(await ledger.transact(write_records)))
    assert (report["ok"], report["decisions"], report["decisions_rederived"]) == (True, 2, 2)


async def write_three_chains(settings, verdict):
    """Write three chains: an empty one, one with a probe and `verdict` (if any), and one that applies the edit."""
    probe, applied = build_payloads(1000 if verdict == "low-evidence" else 700)
    rejected = {"cycleId": "c", "gate": applied["gate"] | {"observeOnly": True}, "reason": "observe-only"}

    def write_probe(transaction):
        if verdict is None:
            return "led-" + "0" * 64
        probe_record = transaction.apply(Event("probe/completed", probe))
        transaction.apply(Event("compose/rejected", rejected | {"rejectedCandidateIds": ["a"]}))
        return probe_record.id

    async with open_ledger(settings, False):
        pass
    async with open_ledger(settings, False) as ledger:
        probe_record = await ledger.transact(write_probe)
    async with open_ledger(settings, False) as ledger:
        await ledger.commit(Event("compose/applied", build_payloads()[1] | {"previousSnapshotRef": probe_record}))
    with read_store(settings) as (session, _):
        return [list(chain) for _, chain in groupby(iter_records(session), lambda stored: stored.record["chain"])]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("verdict", ["apply", "low-evidence", None])
async def test_a_store_needs_a_held_probe_whichever_chain_comes_first(sqlite_settings, verdict, order):
    chains = await write_three_chains(sqlite_settings, verdict)
    report = Verifier(ComposeVerifier(), is_store=True).run(
        scan_records(stored for index in order for stored in chains[index])
    )
    if verdict == "apply":
        assert (report["ok"], report["decisions"], report["decisions_rederived"]) == (True, 2, 2)
    else:
        assert not report["ok"]
        assert report["fault"]["reason"].startswith("not derivable")
        assert f"record 2 of chain {chains[2][0].record['chain']}" in report["fault"]["reason"]


@pytest.mark.parametrize(("verdict", "is_ok"), [("low-evidence", False), (None, True)])
async def test_a_log_may_lack_a_probe_but_not_reuse_a_decided_one(sqlite_settings, verdict, is_ok):
    _, first, second = await write_three_chains(sqlite_settings, verdict)
    assert Verifier(ComposeVerifier()).run(scan_records([*first, *second]))["ok"] == is_ok


async def test_a_proxys_log_may_apply_what_a_later_command_held(sqlite_settings):
    probe, applied = build_payloads()
    held = {"cycleId": "c", "gate": applied["gate"] | {"observeOnly": True}, "reason": "observe-only"}
    async with open_ledger(sqlite_settings, False) as proxy:
        async with open_ledger(sqlite_settings, False, "improve") as command:
            probe_record = await command.transact(
                lambda transaction: transaction.apply(Event("probe/completed", probe))
            )
            await command.commit(Event("compose/rejected", held | {"rejectedCandidateIds": ["a"]}))
        await proxy.commit(Event("compose/applied", applied | {"previousSnapshotRef": probe_record.id}))
    with read_store(sqlite_settings) as (session, _):
        log = [stored for stored in iter_records(session) if stored.record["chain"] != probe_record.chain]
    report = Verifier(ComposeVerifier()).run(scan_records(log))
    assert report["ok"]
    assert any(note.startswith("Compose decisions not derived again") for note in report["unproven"])


async def test_without_scipy_decisions_are_reported_as_unproven(sqlite_settings, monkeypatch):
    probe, compose = build_payloads()
    monkeypatch.setitem(sys.modules, "scipy", None)
    report = await verify_payloads(sqlite_settings, probe, compose)
    assert report["ok"] and any("the stats extra" in note for note in report["unproven"])
