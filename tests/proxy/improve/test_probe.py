import asyncio
import json
import re
import venv
from dataclasses import replace

import pytest
from aiohttp import web

from proxy.demo.scripted import ScriptedTurn, Usage
from proxy.improve.probe import run_probe
from proxy.improve.spec import ProbeSpec, read_spec
from proxy.system.errors import CommandError, UsageError
from tests.support.improve_fixture import run_task_script
from tests.support.proxy_fixture import bash, step


def plan_if_offered(request):
    if "then" not in request.tools["bash"]["properties"]:
        return replace(run_task_script(request), usage=Usage(1000))
    plan = ScriptedTurn(calls=[bash("seq 200", step("seq 300"), step("touch done"))])
    return replace(ScriptedTurn("Done.") if request.turns else plan, usage=Usage(1100))


async def probe_tasks(experiment, tables="", **spec_keys):
    experiment.write_spec(tables, **spec_keys)
    service = experiment.proxy.service
    return (
        await run_probe(
            service.settings,
            service.ledger,
            read_spec(experiment.spec_file, ProbeSpec),
            experiment.progress_lines.append,
        )
    ).ending


async def test_foregone_is_compared_with_going_direct_in_random_order(experiment):
    experiment.agent_script = plan_if_offered
    experiment.write_tasks(16)
    experiment.write_spec(parallel=1)
    report = json.loads(await experiment.run_command("probe", experiment.spec_file, "--json"))
    comparison, ending = report["evidence"]["test"], report["ending"]
    assert (comparison["pairs"], comparison["cheaper"], comparison["withinMargin"], comparison["cost"]["estimate"]) == (
        16,
        True,
        True,
        -0.4499,
    )
    assert (ending["baselineMetrics"]["tokenCost"], ending["candidateMetrics"]["tokenCost"]) == (4000, 2200)
    assert ending["baselineMetrics"]["usd"] is ending["candidateMetrics"]["usd"] is None
    first_requests = [request for request in experiment.proxy.provider.requests if request.turns == 0]
    assert {request.system == "You are a coding agent." for request in first_requests[::2]} == {True, False}
    assert not await experiment.proxy.records("compose/rejected")


async def test_a_probe_records_and_prints_dollars(experiment, monkeypatch):
    monkeypatch.setenv("FOREGONE_PRICES", '{"m": {"input": 10, "output": 0}}')
    experiment.agent_script = plan_if_offered
    experiment.write_tasks(6)
    experiment.write_spec()

    text = await experiment.run_command("probe", experiment.spec_file)

    assert re.search(r"Dollars, at list prices +\$0.0400 +\$0.0220", text)


async def test_any_two_settings_can_be_compared_whatever_the_holdout(experiment):
    experiment.write_tasks(6)
    await experiment.proxy.restart(holdout=1)
    await probe_tasks(experiment, "[control]\nmax_steps = 3\n[candidate]\nmax_steps = 5\nrevision = 'default'")
    limits = sorted(request.system[-8:] for request in experiment.proxy.provider.requests if request.turns == 0)
    assert limits == ["3 steps."] * 6 + ["5 steps."] * 6


async def test_an_exhausted_budget_suspends_a_probe_until_it_is_increased(experiment):
    experiment.agent_script = plan_if_offered
    experiment.write_tasks(6)
    with pytest.raises(CommandError, match="Increase budget"):
        await probe_tasks(experiment, tokens=3 * 6200, parallel=1)
    assert (await probe_tasks(experiment))["comparison"]["test"]["pairs"] == 6
    assert experiment.attempt_count == 12


async def test_tokens_are_estimated_where_the_provider_reports_none(experiment):
    async def reply_without_usage(request):
        choice = {"index": 0, "message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    experiment.write_tasks(6)
    await experiment.proxy.start_with(reply_without_usage)
    metrics = (await probe_tasks(experiment))["baselineMetrics"]
    [size] = {
        call["requestBytes"] for call in await experiment.proxy.records("call/completed") if call["mode"] == "disabled"
    }
    assert (metrics["tokenCostSource"], metrics["tokenCost"]) == ("estimated", size // 4)


@pytest.mark.parametrize(
    ("spec_keys", "message"),
    [
        ({"margin": 0.1}, "requires 29, but the task file has 10"),
        ({"tables": "[control]\nrevision = 'x'"}, "no revision x"),
    ],
)
async def test_an_invalid_probe_starts_no_attempt(experiment, spec_keys, message):
    with pytest.raises(UsageError, match=message):
        await probe_tasks(experiment, **spec_keys)
    assert not experiment.attempt_count


async def test_a_saving_on_the_typical_task_does_not_hide_a_rise_in_the_total(experiment):
    def make_first_task_expensive(request):
        planning_tokens = 12_000 if "<0>" in request.messages[-1].text else 200
        return ScriptedTurn(
            "Done.", usage=Usage(planning_tokens if "then" in request.tools["bash"]["properties"] else 1000)
        )

    experiment.agent_script = make_first_task_expensive
    experiment.write_tasks(12)
    assert "lower for a typical task; the total changed by +18.3%" in await experiment.format_report(
        await probe_tasks(experiment)
    )


async def test_planning_mode_is_required_to_compare_settings_but_not_agents(experiment):
    experiment.write_tasks(6)
    experiment.agent_script = lambda request: ScriptedTurn("Done.")
    with pytest.raises(UsageError, match="no request of the agent was in planning mode"):
        await probe_tasks(experiment, harness="claude-code")
    assert experiment.attempt_count == 1
    ending = await probe_tasks(experiment, "[candidate]\nenv = {EFFORT = 'low'}", harness="claude-code")
    assert ending["comparison"]["test"]["pairs"] == 6


async def test_an_editable_install_checks_the_agents_copy_and_not_the_project(experiment, tmp_path):
    (project := tmp_path / "project").joinpath("calc.py").write_text("raise SystemExit(1)")
    venv.create(prefix := tmp_path / "environment", symlinks=True)
    next(prefix.glob("lib/*/site-packages")).joinpath("calc.pth").write_text(f"{project}\n")
    check = [str(prefix / "bin/python"), "-BPc", "import calc"]
    experiment.write_tasks(6, check)
    experiment.agent_script = lambda request: (
        ScriptedTurn("Done.") if request.turns else ScriptedTurn(calls=[bash("echo > calc.py")])
    )
    ending = await probe_tasks(experiment)
    assert (ending["baselineMetrics"]["completion"], ending["candidateMetrics"]["completion"]) == (1, 1)


async def test_a_cancelled_call_is_charged_to_the_budget(experiment):
    async def wait_forever(request):
        await asyncio.Event().wait()

    experiment.write_tasks(6)
    await experiment.proxy.start_with(wait_forever)
    with pytest.raises(CommandError, match="the token budget is spent"):
        await probe_tasks(experiment, tokens=1, timeout=1.5, parallel=6)
