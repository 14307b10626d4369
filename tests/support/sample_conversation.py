"""A scripted conversation through the real proxy that contains every kind of turn."""

from proxy.demo.scripted import ScriptedTurn, ToolCall, Usage
from tests.support.agent import result
from tests.support.proxy_fixture import bash, step

_FAILURE = "FAILED tests/test_cart.py::test_discount - assert 90 == 81\n1 failed, 41 passed in 0.62s\n"
_EDIT = {"path": "shop/cart.py", "old": "total - discount", "new": "total * (1 - discount)"}
_BRANCHING = [
    step("pytest -q"),
    step("git diff --stat", when={"stdout_lacks": "skipped"}),
    step("pytest -q --lf -x", after=1, when={"return_code": 1}),
    step("git commit -am 'Fix discounts'", after=2),
]
_TURNS = [
    (bash("git status --short"), [result(0, " M shop/cart.py\n")]),
    (bash("make deps", step("pytest -q"), step("git push")), [result(0, "up to date\n"), result(1, _FAILURE)]),
    (bash("cat shop/cart.py", {"tool": "browse", "args": {}}), [result(0, "def total(): ...\n")]),
    (bash("pytest -q | tail -3", step("git diff")), [result(0, _FAILURE)]),
    (bash("grep -rn discount shop"), [result(0, "shop/cart.py:12\n")]),
    (
        ToolCall("edit", _EDIT | {"then": _BRANCHING}),
        [result(0, "edited"), result(0, "42 passed in 0.58s\n"), result(0, "1 file changed\n"), result(0, "3f1c2ab\n")],
    ),
]


def _build_usage(turn):
    return Usage(input=4200 + 1350 * turn, cached=turn and 2800 + 1350 * turn, output=60 + 37 * (turn * 5 % 7))


SCRIPT = [ScriptedTurn(calls=[call], usage=_build_usage(turn)) for turn, (call, _) in enumerate(_TURNS)]
SCRIPT.append(ScriptedTurn("Done.", usage=_build_usage(len(_TURNS))))


async def run_conversation(proxy, dialect="chat"):
    """Return the conversation id. `proxy` must have been started with SCRIPT."""
    agent = proxy.agent(dialect)
    agent.model = "scripted"
    for _, results in _TURNS:
        for tool_result in results:
            await agent.act(tool_result)
    await agent.ask()
    return (await proxy.records("call/completed"))[-1]["conversation"]
