"""Codex's default model, concurrent callers, reported usage, compaction, and resuming without Foregone."""

import asyncio
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from proxy.demo.scripted import ToolCall, Usage
from tests.agents import rig
from tests.agents.harnesses import CODEX, CODEX_EXEC, HARNESSES, OPENCODE, PI
from tests.agents.session import (
    FINAL_ANSWER,
    SessionModel,
    get_modes,
    is_compaction,
    open_session,
    run_foregone,
    run_scenario,
)
from tests.agents.task import build_task_calls
from tests.agents.users import TASK
from tests.support.provider import Rules

pytestmark = pytest.mark.agents
all_agents_only = pytest.mark.skipif(not os.environ.get("ALL_AGENTS"), reason="ALL_AGENTS is not set")

CODEX_DEFAULT_MODEL = replace(CODEX, model="")
COMPACTION_THRESHOLD = 100_000
# A harness may insert its summary as an assistant turn.
AFTER_COMPACTION = Rules(own_turns_only=False)
RESUME_ARGUMENTS = {
    "claude-code": ("-p --permission-mode acceptEdits --allowedTools=Bash", "--continue"),
    "codex": (CODEX_EXEC, "resume --last"),
    "opencode": ("run --pure", "--continue"),
    "pi": ("-p", "--continue"),
}


def build_code_mode_call(command):
    return ToolCall("exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))", freeform=True)


async def run_codex_default_model(_, directory):
    commands = ["echo goodbye > greeting.txt", "./check", "touch shipped"]
    model = SessionModel({TASK: [build_code_mode_call(command) for command in commands]})
    async with open_session(model, directory) as session:
        exit_code, output = await session.run_harness(CODEX_DEFAULT_MODEL, f'{CODEX_EXEC} "$TASK"')
        counters = (await run_foregone("status"))["counters"]
        return {
            "output": [exit_code, output.strip()],
            "counts": [counters[name] for name in ("conversations", "calls", "substitutions")],
            "modes": await get_modes(),
            "refusals": session.provider.refusals,
        }


def test_codex_finishes_on_its_default_model_as_one_conversation(tmp_path):
    result = run_scenario(run_codex_default_model, None, tmp_path, CODEX)

    assert result == {"output": [0, FINAL_ANSWER], "counts": [1, 4, 0], "modes": {"code-mode": 1}, "refusals": []}
    assert (tmp_path / "repo/shipped").exists()


async def run_concurrent_callers(_, directory):
    """Both callers open with "hi", get the same reply, and then get the same plan."""
    commands = ["printenv CALLER", 'touch "shipped-by-$CALLER"']
    model = SessionModel({TASK: [PI.shell(command) for command in commands]})
    shared_proxy = [(rig.EXEC_PREFIX, f"OPENAI_BASE_URL=http://127.0.0.1:{rig.DEFAULT_PORT}/v1")]
    callers = {"alice-of-pi": (PI, "-p"), "bob-of-opencode": (OPENCODE, "run --pure")}
    async with open_session(model, directory) as session:
        for prompt in ("hi", '--continue "$TASK"'):
            async with asyncio.TaskGroup() as group:
                for caller, (harness, arguments) in callers.items():
                    options = {"replacements": shared_proxy, "API_KEY": f"key-{harness.profile}", "CALLER": caller}
                    group.create_task(session.run_harness(harness, f"{arguments} {prompt}", **options))
        conversations = []
        for conversation in (await run_foregone("status"))["recent"]:
            if conversation["mode"] != "no-tools":
                shown = json.dumps(await run_foregone("show", conversation["id"]))
                conversations.append([conversation["harness"], [caller for caller in callers if caller in shown]])
    outputs = {
        request.headers["Authorization"]: [caller for caller in callers if caller in "".join(request.results)]
        for request in model.requests[TASK]
    }
    return {"conversations": sorted(conversations), "outputs": outputs, "refusals": session.provider.refusals}


def test_concurrent_callers_with_the_same_opening_share_nothing(tmp_path):
    result = run_scenario(run_concurrent_callers, None, tmp_path, PI, OPENCODE)

    assert result == {
        "conversations": [["opencode", ["bob-of-opencode"]], ["pi", ["alice-of-pi"]]],
        "outputs": {"Bearer key-pi": ["alice-of-pi"], "Bearer key-opencode": ["bob-of-opencode"]},
        "refusals": [],
    }
    # Under `serve`, OpenCode reports no exit code. Its step would run only if its result were parsed as pi's.
    assert [path.name for path in (tmp_path / "repo").glob("shipped-*")] == ["shipped-by-alice-of-pi"]


def sum_input_tokens(output):
    """Sum the usage in the JSON lines of Codex or OpenCode."""
    total = 0
    for line in output.splitlines():
        match json.loads(line):
            case {"type": "turn.completed", "usage": usage}:
                total += usage["input_tokens"]
            case {"type": "step_finish", "part": {"tokens": tokens}}:
                total += tokens["input"] + tokens["cache"]["read"]
    return total


async def run_with_usage(options, directory):
    """The harness compacts at `COMPACTION_THRESHOLD`. The provider reports `input_tokens` until it has."""
    name, input_tokens, upstream = options
    harness = HARNESSES[name]
    model = SessionModel({TASK: [harness.shell(command) for command in ("true", "echo 1", "seq 7000", "echo 2")]})

    def select_turn(request):
        is_compacted = any(map(is_compaction, session.provider.requests))
        return replace(model(request), usage=Usage(100 if is_compacted else input_tokens))

    arguments = {
        "codex": f"{CODEX_EXEC} --json -c model_auto_compact_token_limit={COMPACTION_THRESHOLD}",
        "opencode": "run --pure --format json",
    }
    limit = json.dumps({"limit": {"context": COMPACTION_THRESHOLD + 8000, "output": 8000}})
    # Only Codex's choice of compaction reads `upstream`. All requests go to the test provider.
    replacements = [('": {}}', f'": {limit}}}'), ('case "${UPSTREAM', f'UPSTREAM={upstream}; case "${{UPSTREAM')]
    async with open_session(select_turn, directory, AFTER_COMPACTION) as session:
        exit_code, output = await session.run_harness(harness, f'{arguments[name]} "$TASK"', replacements=replacements)
    assert (exit_code, session.provider.refusals) == (0, [])
    compactions = [request.messages[-1].role for request in session.provider.requests if is_compaction(request)]
    return {"input_tokens": sum_input_tokens(output), "compactions": compactions}


@pytest.mark.parametrize("name", ["codex", "opencode"])
def test_steps_add_nothing_to_the_reported_usage(name, tmp_path):
    result = run_scenario(run_with_usage, (name, 20_000, ""), tmp_path, HARNESSES[name])

    assert result == {"input_tokens": 2 * 20_000, "compactions": []}


@pytest.mark.parametrize(
    ("name", "input_tokens", "upstream", "last_item"),
    [
        # Codex adds the output of a step to the last reported usage, and so reaches the threshold in mid-plan.
        ("codex", COMPACTION_THRESHOLD - 500, "https://api.openai.com/v1", "compaction_trigger"),
        ("codex", COMPACTION_THRESHOLD - 500, "https://gateway.example/v1", "user"),
        ("opencode", COMPACTION_THRESHOLD + 500, "", "user"),
    ],
)
def test_the_harness_still_compacts(name, input_tokens, upstream, last_item, tmp_path):
    result = run_scenario(run_with_usage, (name, input_tokens, upstream), tmp_path, HARNESSES[name])

    assert result["compactions"] == [last_item]


async def resume_direct(options, directory):
    """Run a plan through Foregone. Then resume without it: on the same model, and if that fails on another."""
    name, replacements = options
    harness, (arguments, resume_argument) = HARNESSES[name], RESUME_ARGUMENTS[name]
    tasks = {TASK: build_task_calls(harness, directory / "repo"), "Go on.": [harness.shell("touch resumed")]}
    model = SessionModel(tasks)
    async with open_session(model, directory, Rules(own_turns_only=False, only_grows=False)) as session:
        await session.run_harness(harness, f'{arguments} "$TASK"', replacements=replacements)
        assert (len(model.requests[TASK]), session.provider.refusals) == (2, [])
        attempts = []
        for resumed_harness in (harness, replace(harness, model="another-model")):
            session.provider.refusals.clear()
            # pi's setup does not overwrite this file.
            (Path.home() / ".pi/agent/models.json").unlink(missing_ok=True)
            resume = f'{arguments} {resume_argument} "Go on."'
            await session.run_harness(resumed_harness, resume, direct=True, replacements=replacements)
            assert any(b"Go on." in request.raw and request.turns >= 4 for request in session.provider.requests)
            attempts.append({"refusal_count": len(session.provider.refusals), "resumed": Path("resumed").exists()})
            if Path("resumed").exists():
                return attempts
    return attempts


def test_claude_code_resumes_direct_after_one_refusal(tmp_path):
    attempts = run_scenario(resume_direct, ("claude-code", []), tmp_path, HARNESSES["claude-code"])

    assert attempts == [{"refusal_count": 1, "resumed": True}]


@all_agents_only
@pytest.mark.parametrize("name", ["codex", "opencode", "pi"])
def test_chat_and_responses_harnesses_resume_direct(name, tmp_path):
    attempts = run_scenario(resume_direct, (name, []), tmp_path, HARNESSES[name])

    assert attempts == [{"refusal_count": 0, "resumed": True}]


@all_agents_only
@pytest.mark.parametrize(
    ("name", "replacements"),
    [
        ("opencode", [("@ai-sdk/openai-compatible", "@ai-sdk/anthropic")]),
        ("pi", [("openai-completions", "anthropic-messages")]),
    ],
)
def test_other_harnesses_on_messages_resume_direct_only_on_another_model(name, replacements, tmp_path):
    attempts = run_scenario(resume_direct, (name, replacements), tmp_path, HARNESSES[name])

    assert attempts == [{"refusal_count": 1, "resumed": False}, {"refusal_count": 0, "resumed": True}]
