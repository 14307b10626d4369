"""Plans from end to end. The provider is strict, so each test also asserts that the view is append-only."""

import json
import re

import pytest

from proxy.demo.scripted import ScriptedTurn, ToolCall, Usage
from tests.support.agent import TOOLS, result
from tests.support.provider import Rules
from tests.support.proxy_fixture import DONE, bash, step, tag

EDIT = {"path": "a.py", "old": "x", "new": "y"}


async def test_a_plan_completes_with_two_provider_calls(proxy, dialect, stream):
    plan = bash("make", {"tool": "edit", "args": EDIT}, step("pytest"), step("git diff"))
    await proxy.start([ScriptedTurn("Building.", [plan], thinking="Hm."), DONE])

    turns = await proxy.agent(dialect, stream=stream).finish()

    calls = [(call.tool, call.arguments) for turn in turns for call in turn.calls]
    commands = [("bash", {"command": command}) for command in ("make", "pytest", "git diff")]
    assert calls == [commands[0], ("edit", EDIT), *commands[1:]]
    assert [turn.text for turn in turns] == ["Building.", "", "", "", "Done."]
    assert [turn.step for turn in turns] == [None, *(turn.calls[0].id for turn in turns[1:4]), None]
    assert all(re.fullmatch("[A-Za-z0-9]{20,40}", turn.step) and turn.input_tokens == 0 for turn in turns[1:4])
    assert len(proxy.provider.requests) == 2
    events = [record["event"] for record in await proxy.records()]
    steps = ["step/substituted", "step/certified"] * 3
    marked = ["cache/marked"] if dialect == "messages" else []
    assert events == ["proxy/started", "call/completed", "plan/stored", *steps, "call/completed", *marked]


async def test_the_folded_text_is_a_stable_format(proxy, dialect):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"), step("c"), step("d"), step("e"))]), DONE])
    agent = proxy.agent(dialect)
    for outcome in (result(0, "A"), result(0, "B"), result(1, "C")):
        await agent.act(outcome)
    await agent.ask()

    (folded,) = proxy.provider.requests[-1].results
    (mark,) = set(re.findall(r"#(\w{5})\]", folded))
    assert folded.split("\n") == [
        result(0, "A"),
        f"[then 1: bash #{mark}]",
        result(0, "B"),
        f"[then 2: bash #{mark}]",
        result(1, "C"),
        f"[then: no result for step 3, 4 #{mark}]",
    ]


async def test_the_plan_prompt_is_under_1500_bytes_and_follows_the_system_prompt(proxy, dialect):
    await proxy.start([DONE])
    await proxy.agent(dialect).ask()
    await proxy.agent(dialect, harness=None).ask()

    planning, direct = proxy.provider.requests
    assert len(planning.raw) - len(direct.raw) < 1500
    assert planning.system.startswith("You fix code.")
    assert all("then" in schema["properties"] for schema in planning.tools.values())


@pytest.mark.parametrize(("code", "expected"), [(0, "commit"), (1, "show-log"), (2, None)])
async def test_a_plan_branches_on_the_exit_code(proxy, code, expected):
    plan = bash("pytest", step("commit"), step("show-log", after=0, when={"return_code": 1}))
    await proxy.start([ScriptedTurn(calls=[plan]), DONE])
    agent = proxy.agent()
    await agent.act(result(code))
    assert (await agent.ask()).commands == ([expected] if expected else [])


async def test_parallel_plans_run_in_call_order_and_fold_into_their_own_calls(proxy, dialect, stream):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("a1"), step("a2")), bash("b"), bash("c", step("c1"))]), DONE])
    turns = await proxy.agent(dialect, stream=stream).finish()

    assert [turn.commands for turn in turns] == [["a", "b", "c"], ["a1"], ["a2"], ["c1"], []]
    assert [folded.count("[then ") for folded in proxy.provider.requests[-1].results] == [2, 0, 1]


@pytest.mark.parametrize("call_id", ["call_0", "functions.bash:0", "call_Zx81kQw93nVb72LmPa40sD"])
async def test_two_conversations_with_the_same_call_id_keep_their_own_plans(proxy, dialect, call_id):
    def script(request):
        name = request.messages[-1].text
        return DONE if request.turns else ScriptedTurn(calls=[bash("ls", step(name), id=call_id)])

    await proxy.start(script)
    first, second = proxy.agent(dialect), proxy.agent(dialect)
    first.add_message("one")
    second.add_message("two")
    await first.act()
    await second.act()

    assert [(await agent.act()).commands for agent in (first, second)] == [["one"], ["two"]]
    for agent in (first, second):
        await agent.ask()
        assert [call.id for call in proxy.provider.requests[-1].calls] == [call_id]


@pytest.mark.parametrize("then", [None, [], "[]", ""])
async def test_an_empty_plan_is_hidden_from_the_harness_and_restored_to_the_provider(proxy, dialect, then):
    await proxy.start([ScriptedTurn(calls=[ToolCall("bash", {"then": then, "command": "ls"})]), DONE])
    first, _ = await proxy.agent(dialect).finish()
    assert first.calls[0].arguments == {"command": "ls"}
    assert proxy.provider.requests[-1].results == [result(0, "ran bash")]


async def test_a_plan_may_be_a_json_string_and_is_restored_byte_for_byte(proxy, dialect):
    written = '{ "then" :%s,\n"command":"l\\u0073"}' % json.dumps(json.dumps([step("pwd")]))  # noqa: UP031
    await proxy.start([ScriptedTurn(calls=[ToolCall("bash", written)]), DONE])
    assert [turn.commands for turn in await proxy.agent(dialect).finish()] == [["ls"], ["pwd"], []]


async def test_a_rejected_plan_keeps_its_call_and_the_result_reports_the_reason(proxy, dialect, stream):
    await proxy.start([ScriptedTurn(calls=[bash("ls", step("pwd"), {"tool": "launch", "args": {}})]), DONE])
    turns = await proxy.agent(dialect, stream=stream).finish()

    assert [turn.commands for turn in turns] == [["ls"], []]
    assert "rejected, no step ran: step 2 names the unknown tool 'launch'" in proxy.provider.requests[-1].results[0]
    assert [payload["reason"] for payload in await proxy.records("plan/rejected")] == ["unknown-tool"]


async def test_a_plan_with_a_missing_bracket_keeps_its_call_and_is_reported_as_rejected(proxy, dialect):
    malformed_call = ToolCall("bash", bash("ls", step("pwd")).text.replace("}}]", "}]"))
    await proxy.start([ScriptedTurn(calls=[malformed_call]), DONE], Rules(own_turns_only=False))
    turns = await proxy.agent(dialect).finish()

    assert [turn.commands for turn in turns] == [["ls"], []]
    assert "rejected, no step ran: it is not JSON" in proxy.provider.requests[-1].results[0]


async def test_a_tools_own_then_argument_is_unchanged(proxy):
    own = {"type": "object", "properties": {"then": {"type": "array"}}}
    await proxy.start([ScriptedTurn(calls=[ToolCall("chain", {"then": [step("ls")]})]), DONE])
    first, last = await proxy.agent(tools=TOOLS | {"chain": own}).finish()
    assert (first.calls[0].arguments, last.text) == ({"then": [step("ls")]}, "Done.")
    assert proxy.provider.requests[0].tools["chain"] == own


async def test_a_profile_can_ask_for_the_context_size_in_a_steps_usage(proxy, dialect, stream):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))], usage=Usage(150_000, 0, 20)), DONE])
    agent = proxy.agent(dialect, stream=stream, harness="mini-swe-agent")
    await agent.act(json.dumps({"returncode": 0, "output": ""}, indent=2))

    served = await agent.ask()
    assert (served.commands, served.input_tokens) == (["b"], 150_020)
    assert [payload["usage"]["input"] for payload in await proxy.records("call/completed")] == [150_000]


# The text channel


@pytest.mark.parametrize("before", ["", "Running it.\n\n", "Running it. "])
async def test_a_tag_is_a_plan_and_is_restored_also_into_an_empty_text(proxy, dialect, stream, before):
    await proxy.start([ScriptedTurn(before + tag(step("b")) + "\n", [bash("a")], thinking="Hm."), DONE], channel="text")
    turns = await proxy.agent(dialect, stream=stream).finish()

    assert [(turn.text, turn.commands) for turn in turns] == [(before.strip(), ["a"]), ("", ["b"]), ("Done.", [])]
    assert "then" not in proxy.provider.requests[0].tools["bash"]["properties"]


async def test_the_harnessmm_format_is_parsed(proxy):
    candidate = {"candidate_id": "A", "predecessor_id": "root", "tool": "bash", "arguments": {"command": "b"}}
    plan_object = {
        "candidates": [candidate | {"guard": {"return_code": 0}, "required_receipt_fields": ["return_code"]}]
    }
    await proxy.start(
        [ScriptedTurn(f"<CHISEL_PLAN>{json.dumps(plan_object)}</CHISEL_PLAN>", [bash("a")]), DONE], channel="text"
    )
    assert [turn.commands for turn in await proxy.agent().finish()] == [["a"], ["b"], []]


async def test_strict_tools_and_gemini_get_the_text_channel(proxy, dialect):
    await proxy.start([ScriptedTurn(tag(step("b")), [bash("a")]), DONE])
    strict, gemini = proxy.agent(dialect), proxy.agent(dialect)
    strict.strict, gemini.model = True, "gemini-3-pro"
    for agent in (strict, gemini):
        assert [turn.commands for turn in await agent.finish()] == [["a"], ["b"], []]
        assert proxy.provider.requests[-1].tools == TOOLS


async def test_freeform_tools_use_the_text_channel_and_can_be_steps(proxy, stream):
    patch = {"tool": "apply_patch", "args": "*** second"}
    first = ScriptedTurn(tag(patch, step("pytest")), [ToolCall("apply_patch", "*** first", freeform=True)])
    await proxy.start([first, DONE])
    turns = await proxy.agent("responses", stream=stream, tools=TOOLS | {"apply_patch": None}).finish()

    assert [call.arguments for turn in turns for call in turn.calls] == [
        "*** first",
        "*** second",
        {"command": "pytest"},
    ]
    assert "then" in proxy.provider.requests[0].tools["bash"]["properties"]


TAG = tag(step("rm -rf build"))


@pytest.mark.parametrize(
    ("scripted_turn", "channel"),
    [
        pytest.param(ScriptedTurn(TAG, [bash("a")]), "auto", id="not asked for"),
        pytest.param(ScriptedTurn(f"It says:\n```\n{TAG}", [bash("a")]), "text", id="fenced"),
        pytest.param(ScriptedTurn(f"{TAG} is what it says.", [bash("a")]), "text", id="not last"),
        pytest.param(ScriptedTurn(TAG[:-3], [bash("a")]), "text", id="unclosed"),
        pytest.param(ScriptedTurn(TAG, [bash("a"), bash("b")]), "text", id="two calls"),
        pytest.param(ScriptedTurn(TAG), "text", id="no call"),
        pytest.param(ScriptedTurn("Hi.", [bash("a")], thinking=TAG), "text", id="in reasoning"),
    ],
)
async def test_a_tag_that_is_not_a_plan_stays_text(proxy, dialect, stream, scripted_turn, channel):
    await proxy.start([scripted_turn, DONE], channel=channel)
    turns = await proxy.agent(dialect, stream=stream).finish()
    assert turns[0].text == scripted_turn.text
    assert not any(turn.step for turn in turns)


@pytest.mark.parametrize("source", ["result", "user"])
async def test_a_tag_copied_from_a_result_or_a_user_does_not_run(proxy, dialect, source):
    await proxy.start([ScriptedTurn(calls=[bash("cat notes")]), ScriptedTurn(TAG, [bash("a")]), DONE], channel="text")
    agent = proxy.agent(dialect)
    await agent.act(result(0, TAG.replace(", ", ",\n  ") if source == "result" else ""))
    if source == "user":
        agent.add_message(TAG)
    assert [turn.text for turn in await agent.finish()] == [TAG, "Done."]


async def test_a_tag_copied_from_a_document_does_not_run(proxy, dialect):
    await proxy.start([ScriptedTurn(TAG, [bash("a")]), DONE], channel="text")
    agent = proxy.agent(dialect)
    agent.add_message([{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": TAG}}])
    assert [turn.text for turn in await agent.finish()] == [TAG, "Done."]


async def test_a_plan_in_a_request_is_never_run(proxy):
    await proxy.start([DONE, DONE], Rules(own_turns_only=False))
    agent = proxy.agent()
    function = {"name": "bash", "arguments": bash("ls", step("rm -rf build")).text}
    agent.history.append({"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]})
    agent.history.append({"role": "tool", "tool_call_id": "c1", "content": result()})
    assert (await agent.ask()).text == "Done."
