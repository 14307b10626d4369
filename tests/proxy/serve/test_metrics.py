import sqlite3
from contextlib import closing

from proxy.admin.metrics import MAX_NAMES
from proxy.demo.scripted import ScriptedTurn, ToolCall, Usage
from tests.support.agent import result
from tests.support.proxy_fixture import DONE, bash, step
from tests.support.raw import PATHS, Recorder, build_first_request
from tests.support.serve import AUTHORIZED


async def test_metrics_match_the_records(deployment):
    plan = ScriptedTurn(calls=[bash("make", step("pytest"), step("git diff"))], usage=Usage(100, 40, 7))
    rejected = ScriptedTurn(
        calls=[ToolCall("bash", {"command": "ls", "then": [{"tool": "nothing"}]})], usage=Usage(200, 0, 3)
    )
    await deployment.start_provider([plan, rejected, ScriptedTurn(DONE.text, usage=Usage(300, 60, 1))])
    serve = await deployment.serve()
    agent = deployment.create_agent(serve)
    for outcome in (result(0), result(1), result(0), None):
        await agent.act(outcome)
    await deployment.create_agent(serve, "messages", harness=None, stream=False).ask()

    metrics = await deployment.wait_for_metric(serve, 4, "foregone_provider_calls_total")

    expected = [
        (3, "foregone_provider_calls_total", {"harness": "json", "model": "test-model", "mode": "planning"}),
        (1, "foregone_provider_calls_total", {"harness": "", "mode": "unrecognised"}),
        (1, "foregone_plans_total", {"outcome": "stored"}),
        (1, "foregone_plans_total", {"outcome": "rejected"}),
        (1, "foregone_steps_total", {"tool": "bash", "state": "substituted"}),
        (1, "foregone_steps_total", {"tool": "bash", "state": "certified"}),
        (1, "foregone_guards_total", {"verdict": "pass"}),
        (1, "foregone_guards_total", {"verdict": "fail"}),
        (1, "foregone_deferrals_total", {"reason": "guard-failed"}),
        (4, "foregone_records_total", {"event": "call/completed"}),
        (140, "foregone_cached_tokens_total", {"direction": "read"}),
        (700, "gen_ai_client_token_usage_sum", {"gen_ai_token_type": "input"}),
        (18, "gen_ai_client_token_usage_sum", {"gen_ai_token_type": "output"}),
        (3, "gen_ai_client_operation_time_to_first_chunk_seconds_count", {"gen_ai_provider_name": "openai"}),
        (4, "gen_ai_client_operation_duration_seconds_count", {"error_type": "", "server_address": "127.0.0.1"}),
        (1, "foregone_store_available", {}),
    ]
    assert [(metrics.sum_samples(name, **labels), name, labels) for _, name, labels in expected] == expected
    assert "\nforegone_probes_total 0" in metrics.text


async def test_records_of_the_runtime_are_counted_too(deployment):
    serve = await deployment.serve()

    await deployment.http.post(f"{serve.admin_url}/api/triggers", json={"key": "k"}, headers=AUTHORIZED)

    assert await deployment.wait_for_metric(serve, 1, "foregone_records_total", event="trigger/stored")


async def test_untrusted_label_values_are_bounded_and_escaped(deployment):
    await deployment.start_provider_with(Recorder(status=404))
    serve = await deployment.serve(workers=2)
    unsafe_models = ['a"} 1\nforged_metric{b="\\', "\ud800\0", "m" * 100_000]
    for model in [*unsafe_models, *map(str, range(2 * MAX_NAMES))]:
        await deployment.session.post(serve.url + PATHS["chat"], json=build_first_request("chat", model=model))

    metrics = await deployment.wait_for_metric(serve, 2 * MAX_NAMES + 3, "foregone_provider_calls_total")

    models = metrics.get_label_values("model")
    assert len(models) == MAX_NAMES + 1 and max(map(len, models)) <= 200
    assert "other" in models and "\nforged_metric" not in metrics.text
    assert metrics.get_label_values("error_type") == {"404"}
    assert metrics.sum_samples("gen_ai_client_token_usage_count") == 0


async def test_metrics_report_whether_and_why_the_store_is_unavailable(deployment):
    serve = await deployment.serve(store_timeout=0.2)
    with closing(sqlite3.connect(deployment.state_dir / "ledger.sqlite3")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        await deployment.create_agent(serve).finish()

        metrics = await deployment.wait_for_metric(serve, 0, "foregone_store_available")
        (problem,) = metrics.get_label_values("problem")
        assert "locked" in problem or "did not answer" in problem

    metrics = await deployment.wait_for_metric(serve, 1, "foregone_store_available")
    assert metrics.get_label_values("problem") == set()
