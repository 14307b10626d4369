import json

import pytest

from proxy.improve.rules.candidates import InvalidProposal
from proxy.improve.rules.experience import (
    Experience,
    ExperienceCondition,
    apply_reflection,
    compute_confidence,
    derive_experience,
    select_offered,
)
from proxy.improve.rules.harness2 import Harness2Importer
from proxy.improve.rules.trials import AttemptMetrics, Trial


def make_experience(name="h", adoption="accepted", trials=3, source="measured", cycle="c"):
    return Experience(
        ExperienceCondition("slow"), "cand-1", "memory", "add", name, adoption, trials, source, {}, (cycle,)
    )


@pytest.mark.parametrize(
    ("trials", "adoption", "source", "expected", "is_offered"),
    [
        (1, "accepted", "measured", 0.400, True),
        (1, "accepted", "estimated", 0.360, False),
        (1, "rejected", "measured", 0.333, True),
        (1, "rejected", "estimated", 0.300, True),
        (3, "accepted", "measured", 0.600, True),
        (3, "accepted", "estimated", 0.540, True),
        (3, "rejected", "measured", 0.500, True),
        (3, "rejected", "estimated", 0.450, True),
    ],
)
def test_confidence_and_its_two_thresholds(trials, adoption, source, expected, is_offered):
    entry = make_experience(adoption=adoption, trials=trials, source=source)
    assert (entry.confidence, entry.is_offered) == (expected, is_offered)


def test_repeats_count_up_to_four_and_a_cycle_counts_once():
    confidences, latest = [], None
    for cycle in "aabcdef":
        latest = make_experience(cycle=cycle).merge_with(latest)
        confidences.append(latest.confidence)
    assert confidences == [0.6, 0.6, 0.66, 0.72, 0.78, 0.84, 0.84]
    assert compute_confidence("accepted", 100, 100, "measured") == 0.84


def test_the_five_most_confident_are_offered():
    entries = [make_experience(str(n), trials=n % 4, source="estimated") for n in range(12)]
    assert [entry.content_hash for entry in select_offered(entries)] == ["3", "7", "11", "2", "6"]


def test_an_experience_uses_only_the_candidates_valid_trials():
    old, new = (
        AttemptMetrics(False, 2, 5, 900, "measured", 0, 0, 900),
        AttemptMetrics(True, 0, 3, 400, "measured", 0, 0, 400),
    )
    trials = [
        Trial("a", "domain", "memory", "add", "ha", True, metrics=new, control_metrics=old),
        Trial("a", "domain", "memory", "add", "ha", False, error="provider-failed"),
        Trial("b", "invariant", "skills", "add", "hb", False, error="no-change"),
    ]
    entry = derive_experience("c", ExperienceCondition(""), trials, "a", "accepted")
    assert (entry.trials, entry.content_hash) == (1, "ha")
    assert entry.metric_delta == {"completion": 1, "toolFailures": -2, "stepCount": -2, "tokenCost": -500}
    assert derive_experience("c", ExperienceCondition(""), trials, "b", "rejected") is None


def test_a_reflection_changes_only_the_condition():
    reply = {"condition": {"failurePattern": "x" * 999, "taskDomain": "py"}, "confidence": 1, "content": "mine"}
    changed = apply_reflection(make_experience(), json.dumps(reply))
    assert changed.as_json() == make_experience().as_json() | {
        "condition": {"failurePattern": "x" * 300, "taskDomain": "py"}
    }


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"edit": {"contentHash": "other"}}, "reflection-edit-mismatch"),
        ({"outcome": {"adoption": "rejected"}}, "reflection-edit-mismatch"),
        ({"edit": 5}, "schema-invalid"),
        ({"condition": "x"}, "schema-invalid"),
    ],
)
def test_a_reflection_that_disagrees_is_refused(overrides, reason):
    with pytest.raises(InvalidProposal) as raised:
        apply_reflection(make_experience(), json.dumps({"condition": {"failurePattern": "x"}} | overrides))
    assert raised.value.reason == reason


def make_harness2_cycle(component, version=3, event="compose/applied", reason=None):
    metrics = {"completion": True, "toolFailures": 0, "stepCount": 1, "tokenCost": 80.5, "durationMs": 9.5}
    metrics |= {"tokenCostSource": "measured"} if version == 3 else {}
    trial = {"candidateId": "cand-1", "candidateType": "domain", "valid": True, "metrics": metrics}
    trial |= {"component": component, "operation": "inject", "editContentHash": "sha256:00"} if version == 3 else {}
    probe = {"baselineMetrics": metrics | {"completion": False}, "trials": [trial], "evidenceSummary": "tool=bash"}
    compose = {"reason": reason} if reason else {"appliedCandidateIds": ["cand-1"], "appliedComponents": [component]}
    names = ("version", "event") if version == 3 else ("schema", "type")
    return [
        json.dumps({names[0]: f"harness2-ledger/v{version}", names[1]: name, "payload": payload | {"cycleId": "c"}})
        for name, payload in (("probe/completed", probe), (event, compose))
    ]


def import_lines(lines):
    importer = Harness2Importer()
    importer.import_lines("file", lines)
    return importer


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tool-definitions", "tool-guidance"),
        ("tool-policy", "guardrails"),
        ("verification", "guardrails"),
        ("context-assembly", "system-prompt"),
        ("experience-memory", "memory"),
        ("subagent-composition", "subagents"),
        ("workflow-control", "skills"),
    ],
)
def test_v2_records_are_read_with_their_components_renamed(old, new):
    [entry] = import_lines(make_harness2_cycle(old, version=2)).experiences
    assert (entry.component, entry.migrated_from, entry.confidence) == (new, old, 0.36)


def test_only_regressions_are_imported_from_rejections():
    lines = [
        line
        for reason in ("low-evidence", "regression")
        for line in make_harness2_cycle("skills", 3, "compose/rejected", reason)
    ]
    [entry] = import_lines(lines).experiences
    assert (entry.adoption, entry.confidence, entry.migrated_from) == ("rejected", 0.333, None)


def test_a_number_with_a_trailing_zero_is_read():
    [entry] = import_lines([line.replace("80.5", "80.50") for line in make_harness2_cycle("memory")]).experiences
    assert entry.component == "memory"


def test_a_null_summary_is_an_unknown_failure():
    [entry] = import_lines([line.replace('"tool=bash"', "null") for line in make_harness2_cycle("memory")]).experiences
    assert entry.condition == ExperienceCondition("unknown failure")


def test_what_cannot_be_read_is_skipped_with_a_message():
    broken = '{"version": "harness2-ledger/v3", "event": "compose/applied", "payload": 3}'
    importer = import_lines([*make_harness2_cycle("magic"), "", "{torn", "[]", broken, *make_harness2_cycle("memory")])
    assert [entry.component for entry in importer.experiences] == ["memory"]
    assert [message.split(":")[0] for message in importer.messages] == [f"file, line {n}" for n in (2, 4, 5, 6)]
    assert "'magic'" in importer.messages[0]
