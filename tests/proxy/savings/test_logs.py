import gzip
import json

import pytest

from guards.history.entries import Message
from proxy.profiles import load_profiles
from proxy.savings.estimate import estimate_savings
from proxy.savings.logs import find_log_files
from proxy.savings.logs import read_log as read_log_file
from proxy.savings.marks import mark_plannable_turns
from proxy.state.settings import Settings
from proxy.system.errors import UsageError
from tests.agents import rig
from tests.agents.harnesses import HARNESSES
from tests.agents.task import build_task_calls, make_repo

TASK = {"role": "user", "content": "Fix it."}
CALL = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"command":"make"}'}}
FAILURE = "<returncode>2</returncode>\n<output>\nno\n</output>"

CHAT = {
    "messages": [TASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c1"}],
    "usage": [{"output": 7}],
    "error_ids": ["c1"],
}
MINI_FENCED = {
    "trajectory_format": "mini-swe-agent-1",
    "messages": [
        TASK,
        {
            "role": "assistant",
            "content": "THOUGHT: build\n```bash\nmake\n```",
            "extra": {"response": {"usage": {"completion_tokens": "7"}}},
        },
        {"role": "user", "content": [{"type": "text", "text": FAILURE}]},
    ],
}
MINI_RESPONSES = {
    "trajectory_format": "mini-swe-agent-1.1",
    "messages": [
        TASK,
        {
            "object": "response",
            "output": [{"type": "reasoning"}, {"type": "function_call", "call_id": "c1"} | CALL["function"]],
            "usage": {"output_tokens": 7},
        },
        {"type": "function_call_output", "call_id": "c1", "output": FAILURE},
    ],
}
PI_CALL = {"type": "toolCall", "id": "c1", "name": "bash", "arguments": {"command": "make"}}
PI = [
    {"type": "session", "version": 3},
    {"type": "message", "message": TASK},
    {"type": "message", "message": {"role": "assistant", "content": [], "stopReason": "error"}},
    {"type": "message", "message": {"role": "assistant", "content": [PI_CALL], "usage": {"output": 7.0}}},
    {"type": "message", "message": {"role": "toolResult", "toolCallId": "c1", "content": [], "isError": True}},
]
CODEX_USAGE = {"input_tokens": 9, "output_tokens": 7}
CODEX = [
    {"type": "session_meta", "payload": {}},
    {"type": "response_item", "payload": {"type": "message"} | TASK},
    {"type": "response_item", "payload": {"type": "function_call", "call_id": "c1"} | CALL["function"]},
    {"type": "response_item", "payload": {"type": "function_call_output", "call_id": "c1", "output": "Exit code: 2\n"}},
    *[
        {
            "type": "event_msg",
            "payload": {
                "type": "token_count",
                "info": {"last_token_usage": CODEX_USAGE, "total_token_usage": CODEX_USAGE},
            },
        }
    ]
    * 2,
]
OPENCODE_CALL = {"type": "tool", "tool": "bash", "callID": "c1", "state": {"input": {"command": "make"}, "error": "no"}}
OPENCODE = {
    "info": {"id": "ses_1"},
    "messages": [
        {"info": {"role": "user"}, "parts": [{"type": "text", "text": "Fix it."}]},
        {"info": {"role": "assistant", "tokens": {"output": 4, "reasoning": 3}}, "parts": [OPENCODE_CALL]},
    ],
}


def build_claude_row(uuid, role, *blocks, **message):
    return {"type": role, "uuid": uuid, "message": {"content": list(blocks), "usage": {"output_tokens": 7}} | message}


CLAUDE = [
    {"type": "summary", "leafUuid": "1"},
    {"type": "user", "uuid": "1", "message": TASK},
    build_claude_row("2", "assistant", {"type": "thinking", "signature": "s"}, id="m"),
    *[
        build_claude_row(
            "3", "assistant", {"type": "tool_use", "id": "c1", "name": "Bash", "input": {"command": "make"}}, id="m"
        )
    ]
    * 2,
    build_claude_row("4", "user", {"type": "tool_result", "tool_use_id": "c1", "is_error": True}),
    build_claude_row("5", "assistant", {"type": "text", "text": "API Error"}, model="<synthetic>"),
]


@pytest.fixture
def read_log(tmp_path):
    def read_log(content, name="log.jsonl"):
        lines = content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode()
        (tmp_path / name).write_bytes(lines)
        log = read_log_file(tmp_path / name)
        if log.errors:
            raise UsageError(log.errors[0])
        return log.recordings

    return read_log


@pytest.mark.parametrize(
    ("values", "harness", "code"),
    [
        ([CHAT], "json", 1),
        ([MINI_FENCED], "mini-swe-agent", 2),
        ([MINI_RESPONSES], "mini-swe-agent", 2),
        (PI, "pi", 1),
        (CODEX, "codex", 2),
        ([OPENCODE], "opencode", 1),
        (CLAUDE, "claude-code", 1),
    ],
)
def test_each_format_gives_the_same_turn_however_the_file_was_saved(read_log, values, harness, code):
    [recording] = read_log(values)

    [turn] = recording.turns
    [action] = turn.actions
    assert (recording.harness, turn.usage["output"]) == (harness, 7)
    assert turn.preceding_messages == (Message("user", ["Fix it."]),)
    assert (action.call.arguments, action.exit_code) == ({"command": "make"}, code)
    assert turn.is_signed == (harness == "claude-code")
    reformatted = ("\ufeff" + "\r\n\r\n".join(json.dumps(value, indent=1) for value in values) + "\r\n").encode()
    assert (
        read_log(reformatted)
        == read_log(gzip.compress(reformatted), "log.jsonl.gz")
        == read_log([values])
        == [recording]
    )


def test_chat_messages_that_went_through_a_data_frame_read_the_same(read_log):
    padded = [dict.fromkeys(["content", "tool_calls", "tool_call_id"]) | message for message in CHAT["messages"]]
    assert read_log([CHAT | {"messages": padded, "usage": [{"output": 7.0}]}]) == read_log([CHAT])
    assert read_log([CHAT | {"usage": [{"output": None}]}])[0].turns[0].usage["output"] == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"messages": [TASK, {"role": "assistant", "content": [{"type": "tool_use"}]}]}, r"tool_calls.*messages\[1\]"),
        ({"usage": [None, {"output": 7}, None]}, "usage has more entries"),
        ({"usage": [{"output": -1}]}, "Expected `int` >= 0"),
        ({"plannable": [1]}, "plannable has 1"),
    ],
)
def test_a_chat_line_that_would_give_a_wrong_estimate_is_rejected(read_log, overrides, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        read_log([CHAT | overrides])


def test_a_compaction_or_a_subagent_starts_a_new_conversation(read_log):
    reply = build_claude_row("9", "assistant", {"type": "text", "text": "Hi."}, id="n")
    subagent = reply | {"uuid": "7", "isSidechain": True}
    assert len(read_log([*CLAUDE, subagent, {"type": "system", "subtype": "compact_boundary"}, reply])) == 3

    _, compacted = read_log([*PI, {"type": "compaction", "summary": "So far."}, PI[3]])
    assert compacted.turns[0].preceding_messages == (Message("user", ["So far."]),)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (json.dumps(CHAT).encode() + b'\n\n{"messages": [', "a.jsonl", "line 3: not JSON"),
        ([CHAT, {"messages": [{"role": 1}]}], "a.jsonl", r"line 2: Expected `str`.*messages\[0\].role"),
        ([{"messages": [{"role": "Assistant"}]}], "a.jsonl", "Invalid enum value 'Assistant'"),
        ([MINI_FENCED | {"messages": [{"role": "Assistant"}]}], "a.json", "unknown role 'Assistant'"),
        ([{"name": "package"}], "a.json", "line 1: expected Chat messages"),
        ([*PI, 5], "a.jsonl", "line 6: Expected `object`"),
        (b"[" * 100_000, "a.json", "not JSON"),
        (json.dumps(CHAT).encode("utf-16"), "a.jsonl", "not UTF-8"),
        (gzip.compress(json.dumps(CHAT).encode())[:-9], "a.gz", "cannot read"),
    ],
    ids=["cut", "wrong type", "role", "mini role", "unknown format", "not a row", "deep", "utf-16", "cut gzip"],
)
def test_a_bad_file_is_reported_with_its_cause(read_log, content, name, message):
    with pytest.raises(UsageError, match=message):
        read_log(content, name)


def test_a_damaged_line_is_named_and_the_other_lines_are_read(tmp_path):
    lines = [json.dumps(row).encode() for row in CLAUDE]
    (path := tmp_path / "log.jsonl").write_bytes(b"\n".join([*lines[:2], b'{"type": "us\xff', *lines[2:]]))

    log = read_log_file(path)

    assert log.errors == [f"{path}, line 3: not JSON"]
    assert [action.exit_code for action in log.recordings[0].actions] == [1]


@pytest.mark.parametrize(("api", "expected"), [("anthropic-messages", False), ("openai-completions", None)])
def test_the_error_flag_of_pi_is_kept_if_its_dialect_sends_it(read_log, api, expected):
    reply, result = PI[3]["message"] | {"api": api}, PI[4]["message"] | {"isError": False}

    [recording] = read_log([*PI[:2], PI[3] | {"message": reply}, PI[4] | {"message": result}])

    assert recording.turns[0].results[0].is_error is expected


def test_repeats_and_turns_after_a_successful_edit_are_marked(read_log):
    turns = [
        ("pytest", "1 failed", False),
        ("sed -i s/a/b/ a.py", "", False),
        ("cat > b.py <<E\nE", "wrote backup_17", True),
        ("rm backup_17", "", False),
        ("pytest", "1 failed", True),
        ("sed -i s/b/c/ missing.py", "failed", False),
        ("ls", "", False),
    ]
    messages = [TASK]
    for command, output, _ in turns:
        call = {"id": command, "function": {"name": "bash", "arguments": {"command": command}}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": command, "content": output}]
    [recording] = read_log([{"messages": messages, "error_ids": [turns[5][0]]}])

    mark_plannable_turns(recording, load_profiles([])["json"])

    assert [turn.is_plannable for turn in recording.turns] == [is_marked for _, _, is_marked in turns]


@pytest.mark.agents
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("pi", ".pi/agent/sessions"),
        ("mini-swe-agent", "**/*.traj.json"),
        ("claude-code", ".claude/projects"),
        ("codex", ".codex/sessions"),
        ("opencode", ".local/share/opencode/opencode.db"),
    ],
)
def test_the_log_that_a_real_harness_saves_can_be_estimated(tmp_path, name, pattern):
    make_repo(repo := tmp_path / "repo", "fails")
    rig.run(rig.Job(name, build_task_calls(HARNESSES[name], repo), direct=True), tmp_path)

    report = estimate_savings(find_log_files(list((tmp_path / "home").glob(pattern))), Settings(), lambda count: None)

    total = report["total"]
    assert (total["profiles"], total["direct"]["calls"], total["foregone"]["calls"]) == ([name], 5, 3)
    assert (total["estimated_calls"], report["skipped"]) == (0, [])
