"""Complete cycles, with real attempts."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from guards.plans.revision import Revision
from ledger.maintenance import retention, revisions
from proxy.demo.scripted import ScriptedTurn, ToolCall
from proxy.demo.scripted.model import BadRequestError
from proxy.improve.store import experience
from proxy.improve.store.queries import get_overview
from proxy.system.errors import CommandError, UsageError
from tests.support.improve_fixture import HARMFUL, HELPFUL, NO_OP, ImproveFixture, make_candidate, run_task_script
from tests.support.waiting import wait_until


async def load_experiences(experiment):
    ledger = experiment.proxy.service.ledger
    return await ledger.read(lambda session: experience.load_library(session, ledger.keys))


async def test_a_helpful_edit_is_applied_and_reaches_the_next_conversation(experiment, proxy):
    experiment.write_tasks(49)
    assert HELPFUL not in await experiment.fetch_system_prompt()

    ending = await experiment.run_cycle(margin=0.1, observe_only=False)

    assert (ending["event"], ending["applyMode"]) == ("compose/applied", "next-task-ledger")
    assert (ending["appliedComponents"], ending["gate"]["why"], ending["gate"]["pairs"]) == (
        ["guardrails"],
        "lower-cost",
        29,
    )
    assert (ending["harness"], ending["model"], ending["parentRevision"]) == ("json", "m", Revision().id)
    assert ending["gate"]["test"]["marginAchieved"] <= 0.1
    assert ending["gate"]["breakEvenTasks"] > 0
    assert (ending["baselineMetrics"]["stepCount"], ending["candidateMetrics"]["stepCount"]) == (4, 2)
    assert HELPFUL in await experiment.fetch_system_prompt()
    assert HELPFUL not in await experiment.fetch_system_prompt(model="another")
    assert HELPFUL not in await experiment.fetch_system_prompt(**{"x-foregone-project": "another"})
    assert not proxy.provider.refusals

    [probe] = await proxy.records("probe/completed")
    probed_tasks = {trial["task"] for trial in probe["trials"]}
    prompted_tasks = {
        digest for text, digest in experiment.compute_task_digests().items() if text in experiment.prompts[0]
    }
    assert (len(prompted_tasks), len(probed_tasks), prompted_tasks & probed_tasks) == (10, 39, set())
    assert HELPFUL not in json.dumps(await proxy.records())
    assert not any(HELPFUL.encode() in path.read_bytes() for path in proxy.state_dir.iterdir() if path.is_file())


@pytest.mark.parametrize(
    ("content", "reason", "adoptions"), [(NO_OP, "low-evidence", []), (HARMFUL, "regression", ["rejected"])]
)
async def test_a_no_op_edit_and_an_edit_that_skips_the_task_are_rejected(experiment, content, reason, adoptions):
    ending = await experiment.run_cycle(make_candidate(content), observe_only=False)
    assert (ending["event"], ending["reason"], len(ending["rejectedCandidateIds"])) == ("compose/rejected", reason, 1)
    assert content not in await experiment.fetch_system_prompt()
    assert [item["adoption"] for item in await load_experiences(experiment)] == adoptions


async def test_by_default_nothing_is_applied_and_applying_later_costs_nothing(experiment):
    held = await experiment.run_cycle()
    assert (held["reason"], held["gate"]["verdict"]) == ("observe-only", "apply")
    assert HELPFUL not in await experiment.fetch_system_prompt()
    assert [(item["heldBack"], item["confidence"]) for item in await load_experiences(experiment)] == [(True, 0.6)]

    initial_count = len(experiment.proxy.provider.requests)
    applied = await experiment.run_cycle(observe_only=False)
    assert (applied["event"], applied["cycleId"]) == ("compose/applied", held["cycleId"])
    assert len(experiment.proxy.provider.requests) == initial_count
    assert HELPFUL in await experiment.fetch_system_prompt()
    assert [(item["heldBack"], item["confidence"]) for item in await load_experiences(experiment)] == [(False, 0.6)]


async def test_a_running_conversation_keeps_its_revision(experiment, proxy):
    tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
    body = {"model": "m", "messages": [{"role": "user", "content": "Go."}], "tools": tools}

    async def send_next_turn():
        url, headers = f"{proxy.url}/v1/chat/completions", {"x-foregone-harness": "json"}
        turn = (await proxy.http.post(url, json=body, headers=headers)).json()["choices"][0]["message"]
        body["messages"] += [turn, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "{}"}]
        return proxy.provider.requests[-1].system

    before = await send_next_turn()
    await experiment.run_cycle(make_candidate(HELPFUL), observe_only=False)
    assert await send_next_turn() == before != await experiment.fetch_system_prompt()


async def test_reused_test_tasks_get_a_stricter_level_until_too_few_remain(experiment):
    experiment.write_tasks(14)
    levels = [(await experiment.run_cycle(make_candidate(f"{NO_OP} {n}")))["gate"]["level"] for n in range(2)]
    assert levels == [0.05, 0.025]
    initial_count = experiment.attempt_count
    with pytest.raises(UsageError, match="too few unused test tasks"):
        await experiment.run_cycle(make_candidate(HELPFUL))
    assert experiment.attempt_count == initial_count
    experiment.write_tasks(14 + 10)
    assert (await experiment.run_cycle(make_candidate(HELPFUL)))["gate"]["verdict"] == "apply"


@pytest.mark.parametrize(
    ("spec_keys", "message"),
    [
        ({"margin": 0.1}, "requires 49, of which 29 are test tasks, but the task file has 10"),
        ({"attempts": 19}, "up to 20 attempts"),
    ],
)
async def test_too_few_tasks_or_attempts_are_rejected_before_any_request(experiment, spec_keys, message):
    with pytest.raises(UsageError, match=message):
        await experiment.run_cycle(**spec_keys)
    assert not experiment.proxy.provider.requests


@pytest.mark.parametrize("tokens", [1, 5000, 30_000])
async def test_an_exhausted_token_budget_ends_in_cost_limit(experiment, tokens):
    ending = await experiment.run_cycle(tokens=tokens, observe_only=False, parallel=1)
    assert ending["reason"] == "cost-limit"
    assert tokens <= ending["gate"]["tokensSpent"] < tokens + 1500


async def test_a_bad_proposal_gets_one_retry_with_its_error(experiment):
    experiment.proposer_replies = [json.dumps(make_candidate({"margin": 0.9}, component="plugins")), "No."]
    ending = await experiment.run_cycle()
    assert (ending["event"], ending["reason"], ending["attempts"]) == ("propose/failed", "not-json", 2)
    assert len(experiment.prompts) == 2
    assert "'margin' is protected" in experiment.prompts[1]
    assert not await experiment.proxy.records("probe/completed")


async def test_a_proposer_error_names_the_status_path_and_model(experiment):
    def reject_proposer(request):
        if not request.tools:
            raise web.HTTPNotFound
        return run_task_script(request)

    await experiment.proxy.start(reject_proposer)
    ending = await experiment.run_cycle(proposer_model="lagre")
    [error] = (await experiment.proxy.service.ledger.load_contents([ending["lastError"]])).values()
    assert ending["reason"] == "llm-error"
    assert b"404 for /v1/chat/completions with the model 'lagre'; see proposer_model" in error


async def test_an_operators_bad_candidate_costs_nothing(experiment):
    ending = await experiment.run_cycle(make_candidate("x", component="gate"))
    assert (ending["event"], ending["reason"], experiment.attempt_count) == ("propose/failed", "component-invalid", 0)


@pytest.mark.parametrize(
    ("edit", "error"), [({"component": "scripts"}, "not-applicable"), ({"operation": "remove"}, "no-change")]
)
async def test_an_edit_that_changes_nothing_is_recorded_and_not_probed(experiment, edit, error):
    ending = await experiment.run_cycle(make_candidate("x", **edit), observe_only=False)
    [probe] = await experiment.proxy.records("probe/completed")
    assert (ending["reason"], experiment.attempt_count) == ("low-evidence", 1)
    assert [(trial["valid"], trial["error"]) for trial in probe["trials"]] == [(False, error)]


async def test_tool_output_reaches_a_proposer_only_for_a_labelled_project(experiment):
    experiment.proposer_replies.insert(0, "No.")
    experiment.proposer_replies.insert(0, "No.")
    await experiment.run_cycle()
    await experiment.run_cycle(project_label="web", observe_only=False)
    assert ["printed-by-a-tool" in prompt for prompt in experiment.prompts] == [False, False, True]
    assert HELPFUL not in await experiment.fetch_system_prompt()
    assert HELPFUL in await experiment.fetch_system_prompt(**{"x-foregone-project": "web"})
    assert "x-foregone-project" not in experiment.proxy.provider.requests[-1].headers


async def test_experience_goes_to_the_proposer_of_its_own_project_and_never_to_the_agent(experiment):
    experiment.write_tasks(14)
    assert (await experiment.run_cycle(make_candidate(HARMFUL)))["gate"]["verdict"] == "regression"
    experiment.proposer_replies, experiment.proxy.provider.requests[:] = ["No."], []
    await experiment.run_cycle()
    await experiment.run_cycle(project_label="another")
    assert [HARMFUL in prompt for prompt in experiment.prompts] == [True, True, False, False]
    assert not any(HARMFUL.encode() in request.raw for request in experiment.proxy.provider.requests if request.tools)


@pytest.mark.parametrize(("component", "is_accepted"), [("guardrails", True), ("memory", False)])
async def test_a_reflection_sets_the_condition_unless_it_misstates_the_edit(experiment, component, is_accepted):
    experiment.proposer_replies = [
        json.dumps({"condition": {"failurePattern": "Redundant commands"}, "edit": {"component": component}})
    ]
    await experiment.run_cycle(make_candidate(HELPFUL), reflect=True)
    await experiment.run_cycle(make_candidate(HELPFUL), reflect=True, observe_only=False)
    [entry] = await load_experiences(experiment)
    assert (entry["condition"]["failurePattern"] == "Redundant commands", entry["component"]) == (
        is_accepted,
        "guardrails",
    )
    refusals = [item["reason"] for item in await experiment.proxy.records("reflection/refused")]
    assert refusals == ([] if is_accepted else ["reflection-edit-mismatch"])


async def test_an_attempt_that_times_out_counts_with_its_tokens(experiment):
    hang = ScriptedTurn(calls=[ToolCall("bash", {"command": "touch done; sleep 60"})])
    attempts_before_test = 1 + 2 * 2
    experiment.agent_script = lambda request: (
        hang
        if NO_OP in request.system and experiment.attempt_count > attempts_before_test
        else run_task_script(request)
    )
    ending = await experiment.run_cycle(make_candidate(NO_OP), timeout=4, parallel=6)
    assert (ending["gate"]["voidPairs"], ending["candidateMetrics"]["completion"]) == (0, 0)
    assert ending["candidateMetrics"]["tokenCost"] > 0


async def test_an_outage_invalidates_its_pair_and_a_long_outage_suspends_the_cycle(experiment):
    def fail_attempts(attempts):
        def script(request):
            if request.turns == 0 and experiment.attempt_count in attempts:
                raise web.HTTPServiceUnavailable
            return run_task_script(request)

        return script

    experiment.write_tasks(12)
    experiment.agent_script = fail_attempts([3, *range(10, 15), 21])
    with pytest.raises(CommandError, match=r"the provider failed \(503\)"):
        await experiment.run_cycle(make_candidate(HELPFUL), parallel=1)
    gate = (await experiment.run_cycle(make_candidate(HELPFUL), parallel=1))["gate"]
    assert (gate["voidPairs"], gate["pairs"], gate["verdict"], gate["level"]) == (2, 6, "apply", 0.05)
    assert experiment.attempt_count == 1 + 2 * 10 + 5


async def test_a_concurrent_rollback_of_the_parent_prevents_applying(experiment, proxy):
    experiment.write_tasks(14)
    experiment.agent_script = lambda request: (
        run_task_script(request) if HELPFUL in request.system else ScriptedTurn("No.")
    )
    first = await experiment.run_cycle(make_candidate(HELPFUL), observe_only=False)
    assert first["gate"]["why"] == "higher-success"

    initial_count = experiment.attempt_count
    second = asyncio.create_task(experiment.run_cycle(make_candidate(NO_OP), observe_only=False))
    await wait_until(lambda: experiment.attempt_count >= initial_count + 5)
    await proxy.service.ledger.transact(lambda transaction: revisions.roll_back(transaction, first["revision"]))
    assert (await second)["gate"]["why"] == "parent-changed"


async def test_attempts_that_fall_back_to_passthrough_are_out_of_scope(experiment):
    def reject_edit(request):
        if NO_OP in request.system:
            raise BadRequestError("Invalid schema for function 'bash': then")
        return run_task_script(request)

    experiment.agent_script = reject_edit
    assert (await experiment.run_cycle(make_candidate(NO_OP), observe_only=False))["reason"] == "low-evidence"
    [probe] = await experiment.proxy.records("probe/completed")
    assert {trial["error"] for trial in probe["trials"]} == {"out-of-scope"}


@pytest.mark.parametrize("dialect", ["responses", "messages"])
async def test_the_proposer_supports_each_dialect_and_sends_the_upstream_key(experiment, proxy, dialect):
    await proxy.restart(upstream_key="real")
    experiment.proposer_replies = [json.dumps(make_candidate("x", component="scripts"))]
    ending = await experiment.run_cycle(proposer_dialect=dialect, proposer_model="large")
    last_request = proxy.provider.requests[-1]
    assert (ending["event"], last_request.dialect, last_request.body["model"]) == ("compose/rejected", dialect, "large")
    assert (last_request.headers.get("x-api-key") or last_request.headers["Authorization"]).endswith("real")


async def test_an_agent_without_planning_mode_fails_after_one_attempt(experiment):
    with pytest.raises(UsageError, match="no request of the agent was in planning mode"):
        await experiment.run_cycle(harness="claude-code")
    assert experiment.attempt_count == 1
    with pytest.raises(UsageError, match=r"Its output was:\n.*oops"):
        await experiment.run_cycle(agent=["echo", "oops"])


async def test_revisions_and_experiences_persist_across_pruning_and_restarts(proxy, tmp_path, store):
    experiment = await ImproveFixture(proxy, tmp_path).start(store=store)
    applied = await experiment.run_cycle(observe_only=False)
    await retention.prune(proxy.service.ledger, 0)
    await proxy.restart(store=store)
    ledger = proxy.service.ledger
    assert HELPFUL in await experiment.fetch_system_prompt()
    assert [item["content"] for item in await load_experiences(experiment)] == [HELPFUL]
    assert not await ledger.load_contents([item["evidenceSummary"] for item in await proxy.records("probe/completed")])

    await ledger.transact(lambda transaction: revisions.roll_back(transaction, applied["revision"]))
    assert HELPFUL not in await experiment.fetch_system_prompt()
    [revision_row] = (await ledger.read(get_overview))["revisions"]
    assert revision_row["state"] == "rolled-back"


async def test_a_task_file_in_the_project_reaches_neither_the_agent_nor_the_proposer(experiment, tmp_path):
    rows = (tmp_path / "tasks.jsonl").read_text().replace('"project": "project"', '"project": "."')
    (tmp_path / "project/tasks.jsonl").write_text(rows)
    (tmp_path / "project/notes.txt").write_text("some-notes")
    experiment.agent_script = lambda request: (
        ScriptedTurn("Done.") if request.turns else ScriptedTurn(calls=[ToolCall("bash", {"command": "cat *"})])
    )
    experiment.proposer_replies = ["No."]
    await experiment.run_cycle(tasks="project/tasks.jsonl", project_label="web")
    assert "some-notes" in experiment.prompts[0]
    assert len(set(re.findall(r"Do task <\d+>", str([item.raw for item in experiment.proxy.provider.requests])))) == 2
    assert (tmp_path / "project/tasks.jsonl").read_text() == rows


@pytest.mark.parametrize(("harness", "has_note"), [(None, True), ("json", False)])
async def test_the_report_notes_the_scope_of_the_signed_profile(experiment, harness, has_note):
    ending = await experiment.run_cycle(make_candidate("x", component="scripts"), harness=harness)
    assert ("only under `foregone exec`" in await experiment.format_report(ending)) == has_note
