"""The commands, run as subprocesses."""

import json
import signal

import pytest

from tests.support.improve_fixture import HELPFUL, make_candidate
from tests.support.waiting import wait_until


async def test_a_candidate_file_is_applied_listed_compared_and_rolled_back(experiment, tmp_path):
    (file := tmp_path / "candidate.json").write_text(json.dumps(make_candidate(HELPFUL)), encoding="utf-8-sig")
    output = await experiment.run_command("improve", experiment.spec_file, "--candidate", file, "--apply")
    assert "applied. Success holds, and the cost is lower." in output
    assert "Test: 6 pairs, 0 gained, 0 lost" in output
    assert HELPFUL in await experiment.fetch_system_prompt()

    [revision] = json.loads(await experiment.run_command("revisions", "list", "--json"))
    assert (revision["state"], revision["model"]) == ("active", "m")
    assert f"+[guardrails]\n+  {HELPFUL}" in await experiment.run_command("revisions", "compare", revision["id"])
    assert f"-  {HELPFUL}" in await experiment.run_command("revisions", "compare", revision["id"], "default")
    assert f"```text\n{HELPFUL}\n```" in await experiment.run_command("experience", "--markdown")
    status = await experiment.run_command("status")
    assert all(message in status for message in ("Cycles and probes: 1", "-o-", revision["id"], "Experiences: 1"))

    assert f"New conversations get {revision['parent']}" in await experiment.run_command(
        "revisions", "rollback", revision["id"]
    )
    assert HELPFUL not in await experiment.fetch_system_prompt()
    assert "already rolled back" in await experiment.run_command("revisions", "rollback", revision["id"], code=2)
    assert "Compose decisions: 1 (1 derived again" in await experiment.run_command("verify")


@pytest.mark.parametrize("command", [["probe"], ["improve", "--apply"]])
async def test_tasks_that_never_pass_show_no_gain(experiment, tmp_path, command):
    tasks = [json.loads(line) for line in (tmp_path / "tasks.jsonl").read_text().splitlines()]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task | {"accept": [["false"]]}) + "\n" for task in tasks))
    assert "The candidate succeeded in no task" in await experiment.run_command(*command, experiment.spec_file)
    assert json.loads(await experiment.run_command("revisions", "list", "--json")) == []


async def test_a_held_cycle_is_applied_on_its_one_probe_and_verifies(experiment, tmp_path):
    for flags in ([], ["--apply"]):
        await experiment.run_command("improve", experiment.spec_file, *flags)

    lines = (await experiment.run_command("export")).splitlines()
    [probe] = [json.loads(line) for line in lines if '"event":"probe/completed"' in line]
    [applied] = [json.loads(line) for line in lines if '"event":"compose/applied"' in line]
    assert applied["payload"]["previousSnapshotRef"] == probe["id"]
    assert "Compose decisions: 2 (2 derived again" in await experiment.run_command("verify")
    (export := tmp_path / "export").write_text("\n".join(lines))
    assert "is Foregone's own ledger" in await experiment.run_command("experience", export, code=2)
    (file := tmp_path / "later").write_text("".join(f"{line}\n" for line in lines if applied["chain"] in line))
    assert "This requires their trials" in await experiment.run_command("verify", file)


@pytest.mark.parametrize("command", ["probe", "improve"])
async def test_the_real_key_reaches_neither_another_upstream_nor_the_agent(experiment, tmp_path, command):
    (config := tmp_path / "foregone.toml").write_text(
        f'upstream_key = "k"\nupstream = "{experiment.proxy.upstream}/other"'
    )
    assert "is sent only to the configured upstream" in await experiment.run_command(
        command, experiment.spec_file, "--config", config, code=2
    )
    (config := tmp_path / "project/foregone.toml").write_text('upstream_key = "k"')
    assert "key, in foregone.toml" in await experiment.run_command(
        command, experiment.spec_file, "--config", config, code=2
    )
    assert not experiment.proxy.provider.requests


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_cycle_resumes_without_repeating_attempts(experiment, stop_signal):
    experiment.write_spec(parallel=1)
    process = await experiment.start_command("improve", experiment.spec_file)
    await wait_until(lambda: experiment.attempt_count >= 14)
    process.send_signal(stop_signal)
    _, progress = await process.communicate()
    assert b"training 1/2: " in progress and b" tokens, price " in progress

    report = json.loads(await experiment.run_command("improve", experiment.spec_file, "--json"))
    assert (report["evidence"]["verdict"], report["evidence"]["level"]) == ("apply", 0.05)
    assert 20 <= experiment.attempt_count <= report["spent"]["attempts"] <= 21
    assert len(experiment.prompts) == 1


async def test_a_candidate_that_is_not_json_fails_with_its_cause(experiment, tmp_path):
    (file := tmp_path / "candidate.json").write_text("Be quick.")
    assert "not-json: the text is not JSON" in await experiment.run_command(
        "improve", experiment.spec_file, "--candidate", file, code=1
    )
    assert len(await experiment.proxy.records("propose/failed")) == 1


async def test_a_cycle_reports_skipped_lines_of_experience_files(experiment, tmp_path):
    record = {"version": "harness2-ledger/v3", "event": "propose/failed", "payload": {}}
    (file := tmp_path / "harness2.jsonl").write_text(json.dumps(record) + "\n{torn")
    await experiment.run_cycle("Not a candidate.", experience_files=[file.name])
    assert experiment.progress_lines[0].startswith("experience_files: 1 skipped")
    assert experiment.progress_lines[0].endswith(f"{file}, line 2: skipped: the line is not JSON")


@pytest.mark.parametrize("names", [("version", "event", "v3"), ("schema", "type", "v2")])
async def test_a_harness2_ledger_is_only_read_and_is_reported_as_unsigned(experiment, tmp_path, names):
    record = {names[0]: f"harness2-ledger/{names[2]}", "id": "led-1", names[1]: "propose/failed", "payload": {}}
    (file := tmp_path / "ledger.jsonl").write_text(text := json.dumps(record) + "\n")
    assert "Unsigned" in await experiment.run_command("experience", file)
    assert "unsigned" in await experiment.run_command("verify", file, code=1)
    assert file.read_text() == text
