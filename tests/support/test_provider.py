"""The strict provider is the oracle of other tests, so each of its rules is tested."""

import asyncio
import json
import sys
from subprocess import PIPE

import aiohttp
import pytest

from proxy.demo.scripted import ScriptedTurn, ToolCall
from tests.support.provider import Rules, StrictProvider

SCRIPT = [ScriptedTurn(calls=[ToolCall("bash", '{"a": 1, "b": 2}')], thinking="Hm."), ScriptedTurn("Done.")]
TASK = {"role": "user", "content": "Go."}
MARKER = {"cache_control": {"type": "ephemeral"}}


async def post(url, body):
    async with aiohttp.request("POST", url, json=body) as response:
        return await response.json()


async def build_second_chat_request(url):
    body = {"tools": [{"function": {"name": "bash"}}], "messages": [{"role": "system", "content": "Work."}, {**TASK}]}
    turn = (await post(f"{url}/chat/completions", body))["choices"][0]["message"]
    body["messages"] += [turn, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "ok"}]
    return f"{url}/chat/completions", body


async def build_second_messages_request(url):
    body = {"tools": [{"name": "bash"}], "system": "Work.", "messages": [TASK]}
    blocks = (await post(f"{url}/messages", body))["content"]
    result = {"type": "tool_result", "tool_use_id": blocks[1]["id"], "content": "ok"}
    body["messages"] += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    return f"{url}/messages", body


async def get_refusal(build_request, change, **rules):
    async with StrictProvider(SCRIPT, rules=Rules(**rules)) as provider:
        url, body = await build_request(provider.url)
        change(body)
        await post(url, body)
    return "".join(provider.refusals)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda body: body["messages"][2]["tool_calls"][0]["function"].update(arguments='{"a":1,"b":2}'), "not write"),
        (lambda body: body["messages"][2].update(content="Words."), "not write"),
        (lambda body: body["messages"][0].update(content="Rest."), "does not extend"),
        (lambda body: body["tools"][0]["function"].update(description="New."), "does not extend"),
        (lambda body: body["messages"].append({"role": "developer", "content": "More."}), "System message"),
        (lambda body: body["messages"].pop(), "without results"),
        (lambda body: body["messages"][3].update(tool_call_id="other"), "no such call"),
    ],
)
async def test_chat_refusals(change, error):
    assert error in await get_refusal(build_second_chat_request, change)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda body: body["messages"][1]["content"][1].update(input={"b": 2, "a": 1}), "not write"),
        (lambda body: body["messages"][1]["content"].pop(0), "not write"),
        (lambda body: body.update(system="Rest."), "bound to a different conversation"),
        (lambda body: body.update(tools=[]), "bound to a different conversation"),
        (lambda body: body["messages"][2]["content"][0].update(status="failed", is_error=True), "sent together"),
        (lambda body: body["messages"].append(body["messages"][2]), "no such call"),
        (lambda body: body["messages"][2]["content"].extend([{"type": "text", "text": "."} | MARKER] * 5), "maximum"),
    ],
)
async def test_messages_refusals(change, error):
    assert error in await get_refusal(build_second_messages_request, change)


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body.update(system=[{"type": "text", "text": "Work."} | MARKER]),
        lambda body: body.update(system="Write a title.", tools=[], messages=[TASK]),
        lambda body: body.update(tools=[], thinking={"block_binding": {"prefix_mismatch_behavior": "drop_block"}}),
        lambda body: body["messages"][2]["content"].insert(
            0, body["messages"][2]["content"][0] | {"status": "running"}
        ),
    ],
)
async def test_accepted_messages_changes(change):
    assert await get_refusal(build_second_messages_request, change) == ""


@pytest.mark.parametrize(
    ("like", "call_id", "extra_fields", "error"),
    [
        ("deepseek", "step1", {"reasoning_content": "Step 1."}, "reasoning_content"),
        ("kimi", "functions.bash:1", {"reasoning_content": "Step 1."}, "reasoning_content"),
        ("gemini", "step1", {}, "thought_signature"),
        ("mistral", "abcdefgh9", {}, "length of 9"),
        ("openai", "step1", {}, "over 40"),
    ],
)
async def test_a_foreign_turn_needs_provider_specific_fields(like, call_id, extra_fields, error):
    def append_turn(call, fields):
        turn = {"role": "assistant", "tool_calls": [call | {"function": {"name": "bash", "arguments": "{}"}}]} | fields
        return lambda body: body["messages"].extend([turn, {"role": "tool", "tool_call_id": call["id"], "content": ""}])

    bypass = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
    bare, adapted = append_turn({"id": "x" * 41}, {}), append_turn({"id": call_id} | bypass, extra_fields)

    assert error in await get_refusal(build_second_chat_request, bare, own_turns_only=False, like=like)
    assert await get_refusal(build_second_chat_request, adapted, own_turns_only=False, like=like) == ""


async def test_manual_thinking_must_open_the_turn():
    def drop_thinking(body):
        body["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        body["messages"][1]["content"].pop(0)

    error = await get_refusal(build_second_messages_request, drop_thinking, own_turns_only=False, like="anthropic")

    assert "must start with a thinking block" in error


async def test_an_older_model_does_not_bind_thinking():
    error = await get_refusal(build_second_messages_request, lambda body: body.update(tools=[]), binds_thinking=False)

    assert error == ""


def drop_thinking_blocks(messages, turn_indexes):
    return [
        message | {"content": message["content"][1:]} if index % 2 and index // 2 in turn_indexes else message
        for index, message in enumerate(messages)
    ]


@pytest.mark.parametrize(
    ("dropped_before_last_turn", "dropped", "is_accepted"),
    [
        ([], [], True),
        ([], [0], True),
        ([], [2], True),
        ([], [0, 2], True),
        ([], [0, 1, 2], True),
        ([], [1], False),
        ([0], [0], True),
        ([1], [1], True),
        ([0], [], False),
    ],
)
async def test_thinking_may_be_dropped_only_from_the_ends(dropped_before_last_turn, dropped, is_accepted):
    rules = Rules(own_turns_only=False, only_grows=False)
    async with StrictProvider(lambda _: ScriptedTurn("Yes.", thinking="Hm."), rules=rules) as provider:
        url, messages = f"{provider.url}/messages", [TASK]
        for turn_indexes in ([], [], dropped_before_last_turn):
            reply = await post(url, {"messages": drop_thinking_blocks(messages, turn_indexes)})
            messages += [{"role": "assistant", "content": reply["content"]}, TASK]
        await post(url, {"messages": drop_thinking_blocks(messages, dropped)})

    assert (provider.refusals == []) == is_accepted


async def test_a_request_with_safeguards_gets_a_verdict_for_each_call():
    calls = [ToolCall("bash", {}, "safe"), ToolCall("bash", {}, "dangerous", flagged=True)]
    async with StrictProvider([ScriptedTurn(calls=calls)]) as provider:
        url, body = f"{provider.url}/messages", {"messages": [TASK]}
        unreviewed = await post(url, body)
        reviewed = await post(url, body | {"safeguards": [{"type": "dangerous_tool_use"}]})

    assert "safeguard_results" not in unreviewed
    [result] = reviewed["safeguard_results"]
    outcomes = {call_id: verdict["outcome"] for call_id, verdict in result["status"]["tool_uses"].items()}
    assert outcomes == {"safe": "not_flagged", "dangerous": "flagged"}


async def test_the_script_sets_the_stop_reason_in_each_dialect():
    async with StrictProvider([ScriptedTurn("Cut", stop_reason="server_timeout")]) as provider:
        chat = await post(f"{provider.url}/chat/completions", {"messages": [TASK]})
        messages = await post(f"{provider.url}/messages", {"messages": [TASK]})
        responses = await post(f"{provider.url}/responses", {"input": [TASK]})

    assert chat["choices"][0]["finish_reason"] == messages["stop_reason"] == "server_timeout"
    assert (responses["status"], responses["incomplete_details"]) == ("incomplete", {"reason": "server_timeout"})


async def test_it_runs_as_a_process(tmp_path):
    (tmp_path / "script").write_text(json.dumps([{"calls": [{"tool": "bash", "arguments": {"command": "true"}}]}]))
    command = [sys.executable, "-m", "tests.support.provider", tmp_path / "script", "--log", tmp_path / "log"]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE)
    try:
        _, body = await build_second_chat_request((await process.stdout.readline()).decode().strip())
    finally:
        process.terminate()
        await process.wait()

    assert body["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"command": "true"}'
    assert json.loads((tmp_path / "log").read_text())["path"] == "/v1/chat/completions"
