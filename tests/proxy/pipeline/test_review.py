"""Under the provider's review of tool calls no step is served, because Foregone has no verdict for it."""

from proxy.demo.scripted import ScriptedTurn
from tests.support.agent import result
from tests.support.proxy_fixture import DONE, bash, step

SAFEGUARDS = [{"type": "dangerous_tool_use"}]


async def test_a_reviewed_conversation_gets_no_plan_prompt(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("a", id="call_0")]), DONE])
    agent = proxy.agent("messages", safeguards=SAFEGUARDS)

    assert (await agent.finish())[0].calls[0].id == "call_0"
    assert [(request.system, b'"then"' in request.raw) for request in proxy.provider.requests] == [
        ("You fix code.", False)
    ] * 2
    assert [call["mode"] for call in await proxy.records("call/completed")] == ["reviewed"] * 2


async def test_the_model_is_notified_when_the_review_is_turned_on_and_off(proxy):
    await proxy.start([ScriptedTurn(calls=[bash(name, step(f"{name}1"))], thinking="Hm.") for name in "abc"] + [DONE])
    agent = proxy.agent("messages")
    await agent.act()
    agent.options["safeguards"] = SAFEGUARDS
    reviewed = await agent.act()
    await proxy.restart()
    del agent.options["safeguards"]

    assert (reviewed.step, reviewed.calls[0].arguments) == (None, {"command": "b"})
    assert [turn.commands for turn in await agent.finish()] == [["c"], ["c1"], []]
    first, second, _ = proxy.provider.requests[-1].results
    assert "Plans no longer run" in first
    assert "rejected, no step ran" in second
    assert "Plans run again" in second
    assert await proxy.deferrals() == ["review-required"]


async def test_a_step_is_not_served_after_its_tool_is_removed(proxy):
    """The removal precedes the plan, so it is not what interrupts it."""
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))]), DONE])
    agent = proxy.agent("messages")
    agent.add_message([{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "bash"}}], "system")
    await agent.act()

    assert (await agent.ask()).text == "Done."
    assert await proxy.deferrals() == ["step-invalid"]


async def test_only_a_completed_result_counts_as_success(proxy):
    await proxy.start([ScriptedTurn(calls=[bash("a", step("b"))]), DONE])
    agent = proxy.agent("messages")
    (call,) = (await agent.ask()).calls
    for status in ("failed", "running", "completed"):
        fork = agent.fork()
        fork.answer(call, result(), status=status)

        assert bool((await fork.ask()).step) == (status == "completed")
