"""The task that every harness is given, and the model that works on it."""

import json
from pathlib import Path

from proxy.demo.scripted import ScriptedTurn, ToolCall

CHECKS = {
    "passes": "grep -qx goodbye greeting.txt",
    "fails": "echo 'All tests passed'; exit 1",
    "hangs": "echo 'All tests passed'; until [ -e model-finished ]; do sleep 0.1; done",
    "waits for the user": "until [ -e stop-was-sent ]; do sleep 0.1; done",
}


def make_repo(repo, check):
    repo.mkdir()
    (repo / "check").write_text(f"#!/bin/sh\ntouch checking\n{CHECKS[check]}\n")
    (repo / "check").chmod(0o755)


def build_task_calls(harness, repo, edits=("goodbye",), **check_arguments):
    greeting, values = str(repo / "greeting.txt"), ["hello", *edits]
    return [
        harness.write(greeting, "hello"),
        *(harness.edit(greeting, old, new) for old, new in zip(values, edits, strict=False)),
        harness.shell("./check", **check_arguments),
        harness.shell("touch shipped"),
    ]


class TaskModel:
    """Replies with the turns of `build_turns`, and then ends the task."""

    def __init__(self, calls, submit):
        self._calls, self._submit = calls, submit
        self._tools = None
        self.inputs = []
        """For each model call of the task itself, the text that followed the model's first turn."""

    def __call__(self, request):
        self._tools = self._tools or request.tools.keys()
        if not request.tools or request.tools.keys() != self._tools:
            return ScriptedTurn("Reply to a side request")
        roles = [message.role for message in request.messages]
        after_first_turn = request.messages[roles.index("assistant") + 1 :] if request.turns else []
        self.inputs.append("\n".join(message.text for message in after_first_turn))
        turns = build_turns(self._calls, request)
        if request.turns < len(turns):
            return turns[request.turns]
        Path("model-finished").touch()
        return (
            ScriptedTurn(calls=[self._submit])
            if self._submit and self._submit.tool in request.tools
            else ScriptedTurn("Done.")
        )


def build_turns(calls, request):
    """Return one turn with a plan if `request` offers plans, and otherwise one turn for each call."""
    first, *rest = calls
    steps = [{"tool": call.tool, "args": call.arguments} for call in rest]
    thinking = "I know what comes next."
    if not rest:
        return [ScriptedTurn("On it.", [first], thinking)]
    if "then" in (request.tools[first.tool] or {}).get("properties", {}):
        return [ScriptedTurn("On it.", [ToolCall(first.tool, first.arguments | {"then": steps})], thinking)]
    if "<CHISEL_PLAN>" in request.system:
        return [ScriptedTurn(f"On it.\n<CHISEL_PLAN>{json.dumps(steps)}</CHISEL_PLAN>", [first], thinking)]
    return [ScriptedTurn("On it.", [call], thinking) for call in calls]
