from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.attempts.models import ExitStatus
from proxy.runs.rules import progress
from proxy.runs.rules.changes import apply_changes, compute_write_actions, diff_manifests
from proxy.runs.rules.commands import RunCommand, apply_command
from proxy.runs.rules.gate import Reason, parse_verdicts
from proxy.runs.rules.run import (
    ATTEMPT_STATES,
    TRANSITIONS,
    CommandRejectedError,
    FrozenCandidate,
    Run,
    RunBudget,
    RunChain,
    RunState,
)
from proxy.runs.rules.spec import RunSpec

MANIFESTS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["file:1", "file:2", "link:1"]))
ACTIONS = ["pause", "resume", "cancel", "resolve", "integrate", "revise"]


def build_spec(**overrides):
    return RunSpec(agent=["a"], task="t", accept=[["c"]], **overrides)


@pytest.mark.parametrize(
    ("pattern", "included", "excluded"),
    [
        ("src/", "src/a/b", "src2/a"),
        ("./a.py", "a.py", "a.pyc"),
        ("src/*.py", "src/a.py", "src/deep/a.py"),
        ("**/*.md", "a/b/c.md", "a/b/c.py"),
        ("app/[id]/", "app/[id]/page", "app/i/page"),
    ],
)
def test_scope_patterns_match_paths(pattern, included, excluded):
    assert build_spec(scope=[pattern]).is_in_scope(included) and not build_spec(scope=[pattern]).is_in_scope(excluded)


@given(MANIFESTS, MANIFESTS, MANIFESTS)
def test_only_files_that_the_user_did_not_edit_are_written(baseline, candidate, current):
    changes = diff_manifests(baseline, candidate)
    assert apply_changes(baseline, changes) == candidate
    for change, action in zip(changes, compute_write_actions(changes, dict.fromkeys("abcd") | current), strict=True):
        assert (action in ("write", "delete")) == (current.get(change.path) == baseline.get(change.path))
        assert (action == "same") == (current.get(change.path) == candidate.get(change.path))


def test_a_file_and_a_directory_can_replace_each_other():
    changes = diff_manifests({"a": "file:1", "b/c": "file:1"}, {"a/c": "file:1", "b": "file:1"})
    current = {"a": "file:1", "b/c": "file:1", "a/c": "obstructed", "b": "directory"}
    assert compute_write_actions(changes, current) == ["delete", "delete", "write", "write"]


def test_verdicts_are_parsed_from_prose_markdown_and_json():
    output = '**VERDICT ab 1 PASS**: fine\n{"result": "VERDICT ab 2 fail: no\\nVERDICT ab 3 pass"}'
    assert [(verdict.requirement, verdict.met) for verdict in parse_verdicts(output)] == [
        (1, True),
        (2, False),
        (3, True),
    ]


def simulate_effect(chain, run, succeeds):
    attempt = f"att-{chain.budget.spent_attempts}"
    match run.state:
        case RunState.QUEUED | RunState.SUBMITTED:
            progress.reserve_attempt(chain, run, attempt)
        case RunState.WORKING | RunState.REVIEWING if not succeeds:
            progress.block_run(chain, run, {})
        case RunState.WORKING:
            progress.end_work(chain, run, "exited", ExitStatus(0, False), 1)
        case RunState.REVIEWING:
            progress.end_review(chain, run, "exited", 0, 1, None)
        case RunState.FREEZING:
            progress.record_candidate(chain, run, FrozenCandidate(attempt=run.attempts[-1].id, digest="d"))
        case RunState.CHECKING:
            progress.record_gate_result(chain, run, [] if succeeds else [Reason("command-failed", "")])
        case RunState.INTEGRATING if succeeds:
            progress.confirm_write_back(chain, run)
        case RunState.INTEGRATING:
            progress.reject_write_back(chain, run, [], "now")


@given(st.lists(st.sampled_from([*ACTIONS, *[True] * 20, *[False] * 4]), min_size=30, max_size=80), st.booleans())
def test_invariants_hold_for_every_order_of_commands_and_results(events, has_review):
    review = {"review": ["r"], "requirements": ["x"]} if has_review else {}
    spec = build_spec(repair_rounds="budget", on_conflict="child", integrate=True, **review)
    chain = RunChain(runs=[], budget=RunBudget(attempts=5, tokens=None), detached=False)
    chain.add_run(Run(id="run-1", created_at="now", spec=spec))
    for event in events:
        if event in ACTIONS:
            command = RunCommand(id="1", action=event, chain=True, spec=spec if event == "revise" else None)
            with suppress(CommandRejectedError):
                apply_command(chain, chain.runs[0], command)
        elif run := chain.next_run:
            simulate_effect(chain, run, event)
        assert sum(len(run.attempts) for run in chain.runs) == chain.budget.spent_attempts <= 5
        for run in chain.runs:
            assert [entry.ending for entry in run.attempts].count(None) == (run.state in ATTEMPT_STATES)
            if run.state in (RunState.INTEGRATING, RunState.INTEGRATED):
                judged = run.get_attempt(run.candidate.attempt)
                assert (judged.refused_for, judged.edition) == ([], run.edition)
    assert all(
        f"run/{TRANSITIONS[payload['move']][payload['was']]}" == event
        for event, payload in chain.pending_events
        if "move" in payload
    )
    assert RunChain.model_validate(chain.model_dump()).runs == chain.runs
