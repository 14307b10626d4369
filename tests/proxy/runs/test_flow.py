import asyncio
import json
import shutil
import sys

import pytest
from aiohttp import web

from proxy.runs import store, views
from proxy.runs.rules.run import CommandRejectedError
from proxy.runs.workspace import RunWorkspace
from proxy.system.tasks import stop_all
from tests.support.runs import (
    EXTRACT_MARK,
    FIX,
    PASS_REVIEW,
    get_reason_codes,
    is_alive,
    read_files,
    run_git,
    wrap_script,
    write_files,
)
from tests.support.waiting import wait_until

WAIT = "echo started > $OUT/started; until [ -e $OUT/go ]; do sleep 0.02; done"
CALL = f"""{sys.executable} -ISc '
import os, urllib.request as u
key = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
body = b"{{\\"model\\": \\"m\\", \\"messages\\": []}}"
u.urlopen(u.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))'"""
REVIEW_KEYS = {"requirements": ["It is good"], "review": wrap_script(PASS_REVIEW)}


async def test_verified_does_not_mean_written_back(runner, task):
    before = read_files(task.project)
    run = await runner.run(f"{FIX}; test ! -e .env", **REVIEW_KEYS)
    assert (run.state, [entry.role for entry in run.attempts]) == ("verified", ["work", "review"])
    assert read_files(task.project) == before
    assert not list(runner.controller.directory.path.rglob("README"))


@pytest.mark.parametrize(
    ("script", "overrides", "reasons"),
    [
        (f"{FIX}; echo more >> README", {}, ["out-of-scope"]),
        (f"{FIX}; chmod +x README", {}, ["out-of-scope"]),
        (
            f"{FIX}; echo README > .gitignore; git init -q; rm README",
            {"scope": ["src", ".gitignore"]},
            ["out-of-scope"],
        ),
        ("true", {}, ["command-failed"]),
        (FIX, {"accept": [["sleep", "9"]], "accept_timeout": 0.1}, ["command-failed"]),
        (f"{FIX}; exit 3", {}, ["agent-failed"]),
        (f"{FIX}; ln -s ../../.. src/up", {}, ["link-escapes"]),
        (f"{FIX}; ln -s .. src/top; ln -s top/.. src/up", {}, ["link-escapes"]),
        ("cd ..; rm -r work; ln -s $OUT/project work", {}, ["candidate-missing", "command-not-run"]),
        (f"{FIX}; echo x > ../../baseline/tree/README", {}, ["candidate-changed"]),
        (FIX, {"accept": [wrap_script("echo evil > ../files/src/a")]}, ["candidate-changed"]),
        (FIX, REVIEW_KEYS | {"review": wrap_script(f"{PASS_REVIEW}; echo x >> src/a")}, ["review-stale"]),
        (FIX, REVIEW_KEYS | {"review": wrap_script("echo VERDICT 0123456789ab 1 pass")}, ["review-stale"]),
        (FIX, REVIEW_KEYS | {"review": wrap_script('echo "$0"')}, ["review-missing"]),
        (FIX, REVIEW_KEYS | {"review": wrap_script(f"{PASS_REVIEW}; exit 1")}, ["review-missing"]),
        (
            FIX,
            REVIEW_KEYS | {"review": wrap_script(f"{EXTRACT_MARK} echo VERDICT $mark 1 fail: no")},
            ["requirement-unmet"],
        ),
        ("rm README; exit 1", {}, ["agent-failed", "out-of-scope", "command-failed"]),
    ],
)
async def test_each_fault_is_rejected_with_its_own_reason(runner, task, script, overrides, reasons):
    before = read_files(task.project)
    run = await runner.run(script, integrate=True, **overrides)
    assert (run.state, get_reason_codes(run)) == ("rejected", reasons)
    assert read_files(task.project) == before


async def test_a_repair_starts_from_the_changes_in_scope_and_receives_the_reasons(runner, task):
    script = f'if [ -e src/half ]; then echo "$0" > $OUT/prompt; {FIX}; else touch src/half stray; fi'
    run = await runner.run(script, repair_rounds=1, integrate=True)
    assert (run.state, run.repairs) == ("integrated", 1)
    assert task.read_output("prompt").startswith("Fix it\n")
    assert "changed stray" in task.read_output("prompt") and "grep -q good src/a` exited 1" in task.read_output(
        "prompt"
    )
    assert read_files(task.project).keys() == {"src/a", "src/half", "README", ".env"}


async def test_git_ignored_files_are_excluded_from_the_gate_and_from_acceptance(runner, task):
    write_files(task.project, {".gitignore": "build/\n*.lock\n", "deps.lock": "1"})
    run_git(task.project, "init")
    run_git(task.project, "add", "-f", "deps.lock")
    script = f"{FIX}; mkdir build src/__pycache__; touch build/out src/__pycache__/a"
    assert (await runner.run(script)).candidate.changes == 1
    assert get_reason_codes(await runner.run(script, accept=[["test", "-e", "build/out"]])) == ["command-failed"]
    assert get_reason_codes(await runner.run(f"{FIX}; echo 2 > deps.lock")) == ["out-of-scope"]


@pytest.mark.parametrize("rule", ["*", "project/"])
async def test_a_repository_that_ignores_the_entire_project_excludes_no_changes(runner, task, rule):
    run_git(write_files(task.directory, {".gitignore": rule}), "init")
    assert (await runner.run()).state == "verified"


async def test_exhausted_budgets_pause_and_are_never_refunded(runner, model):
    run = await runner.run("true", repair_rounds="budget", budget={"attempts": 2})
    assert (run.state, get_reason_codes(run), len(run.attempts)) == ("paused", ["budget-empty", "command-failed"], 2)

    run = await runner.run(f"{CALL} && {CALL} && {CALL} && {FIX}", budget={"tokens": 150})
    assert (run.state, get_reason_codes(run), run.attempts[0].ending) == ("paused", ["budget-empty"], "out-of-tokens")
    assert (runner.chain.budget.spent_tokens, len(model.requests)) == (200, 2)
    await runner.send_command("budget", tokens=1000)
    await runner.send_command("resume")
    assert (await runner.execute()).state == "verified"
    assert (runner.chain.budget.spent_attempts, runner.chain.budget.spent_tokens) == (2, 500)


async def test_calls_without_reported_usage_are_still_charged(runner, proxy):
    async def handle_request(request):
        return web.json_response({"choices": []})

    await proxy.start_with(handle_request)
    runner.controller.settings = runner.controller.settings.model_copy(update={"upstream": proxy.upstream})
    run = await runner.run(f"while {CALL}; do :; done", budget={"tokens": 10})
    assert (get_reason_codes(run), run.attempts[0].metered.tokens) == (["budget-empty"], 0)


async def test_a_review_that_waits_for_budget_does_not_repeat_the_work(runner):
    run = await runner.run(f"{CALL}; {FIX}", budget={"tokens": 100}, **REVIEW_KEYS)
    assert run.state == "paused"
    await runner.send_command("budget", tokens=200)
    await runner.send_command("resume")
    assert [entry.role for entry in (await runner.execute()).attempts] == ["work", "review"]


async def test_drain_lets_the_attempt_finish_and_resume_starts_a_new_one(runner, task):
    execution = await runner.start(f"{WAIT}; {FIX}")
    assert (await runner.send_command("pause"))["draining"]
    (task.directory / "go").touch()
    run = await execution
    assert (run.state, run.attempts[0].exit_code) == ("paused", 0)
    await runner.send_command("resume")
    run = await runner.execute()
    assert (run.state, len(run.attempts)) == ("verified", 2)


@pytest.mark.parametrize(
    ("action", "fields", "state"), [("cancel", {}, "cancelled"), ("pause", {"mode": "interrupt"}, "paused")]
)
async def test_interrupting_an_attempt_kills_its_process_group(runner, task, action, fields, state):
    execution = await runner.start(f"{CALL}; (trap '' TERM; exec sleep 60) & echo $! > $OUT/started; wait")
    await runner.send_command(action, **fields)
    run = await execution
    assert (run.state, run.attempts[0].ending, runner.chain.budget.spent_tokens) == (state, "interrupted", 100)
    assert await wait_until(lambda: not is_alive(task.read_output("started")))


async def test_revising_creates_a_new_baseline_and_discards_the_verdict(runner, task):
    assert (await runner.run()).state == "verified"
    write_files(task.project, {"new": "x"})
    await runner.send_command("revise", spec=runner.build_spec(f"test -e new && grep bad src/a && {FIX}"))
    with pytest.raises(CommandRejectedError):
        await runner.send_command("integrate")
    await runner.send_command("resume")
    run = await runner.execute()
    assert (run.state, [entry.edition for entry in run.attempts]) == ("verified", [1, 2])
    assert views.get_changes_page(runner.controller.directory, run, run.attempts[0].id, 0)["total"] == 1


async def test_revising_a_working_run_replaces_its_attempt(runner):
    execution = await runner.start(WAIT)
    await runner.send_command("revise", spec=runner.build_spec())
    assert [entry.ending for entry in (await execution).attempts] == ["interrupted", "exited"]


async def test_commands_are_idempotent_and_revision_checked(runner):
    await runner.create()
    with pytest.raises(CommandRejectedError, match="revision 1, not 7"):
        await runner.send_command("pause", expect_revision=7)
    first = await runner.send_command("pause", id="one", expect_revision=1)
    await runner.send_command("resume")
    assert await runner.send_command("pause", id="one", expect_revision=1) == first
    with pytest.raises(CommandRejectedError, match="another command"):
        await runner.send_command("cancel", id="one")
    assert (await runner.controller.load_run(runner.id))[1].state == "queued"


async def test_edits_to_other_files_do_not_conflict(runner, task):
    (task.project / "src/a").chmod(0o640)
    run = await runner.run(f"{FIX}; echo mine > $OUT/project/README; touch src/$(printf '\\377')", integrate=True)
    assert run.state == "integrated"
    assert read_files(task.project) == {"src/a": "good\n", "src/\udcff": "", "README": "mine\n", ".env": "secret\n"}
    assert (task.project / "src/a").stat().st_mode & 0o777 == 0o640
    assert read_files(RunWorkspace(runner.controller.directory, run).get_write_back_directory(1) / "backup") == {
        "src/a": "bad\n"
    }


async def test_a_newer_edit_blocks_the_write_back_until_it_is_reverted(runner, task):
    run = await runner.run(f"{FIX}; touch src/0; echo mine > $OUT/project/src/a", integrate=True)
    assert (run.state, get_reason_codes(run)) == ("conflict", ["edited-meanwhile"])
    assert read_files(task.project / "src") == {"a": "mine\n"}
    preview = views.get_changes_page(runner.controller.directory, run, None, 0, preview=True)
    assert [row["action"] for row in preview["changes"]] == ["write", "conflict"]
    write_files(task.project, {"src/a": "bad\n"})
    await runner.send_command("integrate")
    assert (await runner.execute()).state == "integrated"


async def test_a_conflict_can_create_a_child_run_with_the_same_budget(runner, task):
    script = "grep -q mine src/a || echo mine > $OUT/project/src/a; echo good >> src/a"
    await runner.run(script, integrate=True, on_conflict="child")
    assert [(run.state, run.parent) for run in runner.chain.runs] == [("conflict", None), ("integrated", runner.id)]
    assert (runner.chain.budget.spent_attempts, read_files(task.project)["src/a"]) == (2, "mine\ngood\n")


async def test_a_result_that_fails_its_acceptance_is_rolled_back(runner, task):
    script = f"{FIX}; mkdir src/new; touch src/new/b $OUT/project/veto"
    run = await runner.run(script, integrate=True, accept=[["test", "!", "-e", "veto"]])
    assert (run.state, get_reason_codes(run)) == ("conflict", ["final-acceptance-failed"])
    assert [path.name for path in (task.project / "src").iterdir()] == ["a"]
    assert read_files(task.project)["src/a"] == "bad\n"


async def test_cancelling_during_the_final_acceptance_rolls_back_the_write_back(runner, task):
    execution = await runner.start(
        integrate=True, accept=[wrap_script(f"if grep good $OUT/project/src/a; then {WAIT}; fi")]
    )
    await runner.send_command("cancel")
    assert ((await execution).state, read_files(task.project)["src/a"]) == ("cancelled", "bad\n")


async def test_a_complete_write_back_with_later_user_edits_survives_a_restart(runner, task):
    blocking_command = wrap_script(f"if grep good $OUT/project/src/a; then {WAIT}; fi")
    await stop_all([await runner.start(f"{FIX}; touch src/b", integrate=True, accept=[blocking_command])])
    write_files(task.directory, {"project/src/b": "mine", "go": ""})
    assert (await runner.execute()).state == "integrated"
    assert read_files(task.project / "src") == {"a": "good\n", "b": "mine"}


async def test_one_run_at_a_time_writes_to_a_project(runner, task):
    exclusive_script = "if [ -e $OUT/go ]; then mkdir $OUT/lock && sleep 0.3 && rmdir $OUT/lock; fi"
    execution = []
    for name in "bc":
        await runner.run(f"touch src/{name}", accept=[wrap_script(exclusive_script)])
        await runner.send_command("integrate")
        execution.append(runner.id)
    (task.directory / "go").touch()
    for index, runner.id in enumerate(execution):
        execution[index] = asyncio.create_task(runner.execute())
        await asyncio.sleep(0)
    assert [run.state for run in await asyncio.gather(*execution)] == ["integrated"] * 2


async def test_a_link_in_the_project_is_never_written_through(runner, task):
    await runner.run(f"{FIX}; touch src/b")
    shutil.move(task.project / "src", task.directory / "outside")
    (task.project / "src").symlink_to(task.directory / "outside")
    await runner.send_command("integrate")
    assert ((await runner.execute()).state, read_files(task.directory / "outside")) == ("conflict", {"a": "bad\n"})


async def test_a_candidate_modified_after_the_gate_is_neither_shown_nor_written(runner, task):
    run = await runner.run()
    name, directory = f"{run.candidate.attempt}/files/src/a", runner.controller.directory
    assert views.get_artifact_page(directory, run, name, 1, 2) | {"digest": ""} == {
        "name": name,
        "digest": "",
        "bytes": 5,
        "text": "oo",
        "next": 3,
    }
    (RunWorkspace(directory, run).directory / name).write_text("good but evil\n")
    with pytest.raises(views.CorruptArtifactError):
        views.get_artifact_page(directory, run, name, 0)
    await runner.send_command("integrate")
    assert (get_reason_codes(await runner.execute()), read_files(task.project)["src/a"]) == (
        ["candidate-changed"],
        "bad\n",
    )


async def test_a_failed_effect_is_retried_without_spending_an_attempt(runner, task):
    await runner.create()
    task.project.rename(task.directory / "away")
    execution = asyncio.create_task(runner.execute())

    async def has_failed():
        return (await runner.controller.load_run(runner.id))[1].failures

    await wait_until(has_failed)
    (task.directory / "away").rename(task.project)
    assert ((await execution).state, runner.chain.budget.spent_attempts) == ("verified", 1)


async def test_records_and_the_store_contain_no_plaintext_content(runner, settings):
    await runner.run("echo Quagga; touch Quagga; exit 1", task="Quagga", accept=[wrap_script("echo Quagga; exit 1")])
    records = await runner.controller.read_store(lambda session: store.list_records(session, runner.id, 0))
    assert json.loads(records[-1].line)["payload"]["reasons"] == ["agent-failed", "out-of-scope", "command-failed"]
    assert not [path for path in settings.state_dir.glob("ledger*") if b"Quagga" in path.read_bytes()]


async def test_a_project_below_the_state_directory_keeps_its_changes(runner, task, settings):
    task.project = task.project.rename(settings.state_dir / "project")
    assert (await runner.run()).state == "verified"


async def test_a_state_directory_in_the_project_is_excluded_from_a_candidate(runner, task, settings):
    task.project = task.directory
    run = await runner.run("test ! -e state && mkdir state && touch state/a b", scope=["."], accept=[["true"]])
    assert (run.state, run.candidate.changes) == ("verified", 1)


async def test_a_changed_file_is_newer_than_existing_build_outputs(runner, task):
    write_files(task.project, {"built": "good\n"})
    build = wrap_script("[ built -nt src/a ] || cp src/a built; grep good built")
    assert get_reason_codes(await runner.run("echo worse > src/a; touch -t 200001010000 src/a", accept=[build])) == [
        "command-failed"
    ]


async def test_a_call_that_the_agent_abandoned_is_charged(runner, proxy):
    async def handle_request(request):
        (runner.task.directory / "go").touch()
        await asyncio.sleep(1)

    await proxy.start_with(handle_request)
    runner.controller.settings = runner.controller.settings.model_copy(update={"upstream": proxy.upstream})
    await runner.run(f"{CALL} & {WAIT}")
    assert runner.chain.budget.spent_tokens > 0


async def test_the_copy_of_a_worktree_has_a_separate_repository(runner, task):
    for arguments in (["init"], ["add", "src"], ["commit", "-m", "Start"], ["worktree", "add", "../topic"]):
        run_git(task.project, *arguments)
    task.project = task.directory / "topic"
    commit = "git -c user.name=t -c user.email=t@example.com commit -qam Fix"
    run = await runner.run(f"{FIX}; (git status -sb; git remote) > $OUT/status; {commit}", integrate=True)
    assert (run.state, task.read_output("status")) == ("integrated", "## topic\n M src/a\n")
    assert (run_git(task.project, "log", "--all", "--format=%s"), run_git(task.project, "status", "-s")) == (
        "Start\n",
        " M src/a\n",
    )
