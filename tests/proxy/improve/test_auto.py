"""Cycles under a real `serve`."""

import asyncio
import json

import pytest

from proxy.demo.scripted import ScriptedTurn
from proxy.server.serve import serve_until_stopped
from proxy.state.settings import Settings
from proxy.system.errors import UsageError
from tests.support.improve_fixture import HELPFUL, make_candidate, run_task_script
from tests.support.serve import AUTHORIZED, Serve
from tests.support.waiting import wait_until


async def send_three_tool_failures(http, url):
    tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
    body = {"model": "m", "messages": [{"role": "user", "content": "Go."}], "tools": tools}
    failure = json.dumps({"return_code": 1, "stdout": "", "stderr": ""})
    for _ in range(4):
        reply = await http.post(f"{url}/v1/chat/completions", json=body, headers={"x-foregone-harness": "json"})
        turn = reply.json()["choices"][0]["message"]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": failure} for call in turn.get("tool_calls", [])
        ]
        body["messages"] += [turn, *results]


async def test_tool_failures_start_a_cycle_that_resumes_after_a_restart_and_sets_the_cooldown(
    experiment, proxy, tmp_path
):
    experiment.write_spec(observe_only=False, parallel=1)
    with Serve(proxy.upstream, proxy.state_dir, improve_spec=experiment.spec_file) as serve:
        proxy.url = serve.url
        await send_three_tool_failures(proxy.http, serve.url)
        await wait_until(lambda: experiment.attempt_count > 12)
        assert await asyncio.to_thread(serve.stop) == 0
        serve.start()
        await wait_until(lambda: serve.read_records("compose/applied"))
        assert [record["kind"] for record in serve.read_records("trigger/stored")] == ["tool-failures"]
        assert experiment.attempt_count <= 1 + 20 + 1
        assert "One tool failed 3 times" in experiment.prompts[0]
        assert HELPFUL in await experiment.fetch_system_prompt()

        metrics = (await proxy.http.get(f"{serve.admin_url}/metrics", headers=AUTHORIZED)).text
        assert "foregone_probes_total 1.0" in metrics
        assert 'foregone_composes_total{outcome="applied"} 1.0' in metrics

        initial_count = experiment.attempt_count
        reply = await proxy.http.post(f"{serve.admin_url}/api/triggers", json={"key": "again"}, headers=AUTHORIZED)
        await asyncio.sleep(2.5)
        assert (reply.is_success, experiment.attempt_count) == (True, initial_count)
        await asyncio.to_thread(serve.stop)

        proxy.state_dir = tmp_path / "empty-state-directory"
        assert "Compose decisions: 1 (1 derived again" in await experiment.run_command("verify", serve.stdout_path)


async def test_a_trigger_from_the_api_starts_a_cycle(experiment, proxy):
    experiment.proposer_replies = ["No."]
    with Serve(proxy.upstream, proxy.state_dir, improve_spec=experiment.spec_file) as serve:
        await proxy.http.post(f"{serve.admin_url}/api/triggers", json={"key": "nightly"}, headers=AUTHORIZED)
        await wait_until(lambda: serve.read_records("propose/failed"))
    assert experiment.attempt_count == 2


async def test_an_applied_edit_reaches_an_agent_that_was_backed_off(experiment, proxy):
    experiment.agent_script = lambda request: (
        ScriptedTurn("Done.") if request.messages[-1].text == "Go." else run_task_script(request)
    )
    assert "" in [await experiment.fetch_system_prompt() for _ in range(8)]
    await experiment.run_cycle(make_candidate(HELPFUL), observe_only=False)
    assert all([HELPFUL in await experiment.fetch_system_prompt() for _ in range(8)])


async def test_a_spec_with_another_upstream_is_rejected_before_any_state_is_written(experiment, tmp_path):
    experiment.write_spec(upstream=experiment.proxy.url)
    settings = Settings(
        upstream=experiment.proxy.upstream, improve_spec=experiment.spec_file, state_dir=tmp_path / "new"
    )
    with pytest.raises(UsageError, match="differs from the proxy's upstream"):
        await serve_until_stopped(settings.model_copy(update={"port": 0, "admin_port": 0}))
    assert not settings.state_dir.exists()
