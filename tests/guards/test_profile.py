import json
from pathlib import Path

import pytest

from guards.history.entries import Call, Message, Result
from guards.history.tools import Tool
from guards.plans.guard import Guard, Verdict
from guards.receipts.receipt import Outcome
from proxy.profiles import load_profiles
from proxy.profiles.samples import try_profile

PROFILES = load_profiles([])
HARNESSES = [name for name, profile in PROFILES.items() if profile.recognise]
SAMPLES_PATH = Path(__file__).parent.parent / "data" / "receipts.jsonl"
CLAUDE = PROFILES["claude-code"]
TOKENS = "<system-reminder>\n<total_tokens>14977876 tokens left</total_tokens>\n</system-reminder>"
STOP = "The user sent a new message while you were working:\nStop."


def read_receipt(harness, text, tool="bash", is_error=None, schema=None, **arguments):
    call = Call("1", tool, arguments or {"command": "make"})
    return PROFILES[harness].read(call, Result("1", [text], is_error), Tool(tool, schema or {}))


def format_result(code=0, **fields):
    return json.dumps({"return_code": code, "stdout": "out", "stderr": ""} | fields)


def has_readable_status(sample):
    is_imitable = sample.case == "spoof_failure_exit0" and sample.harness in ("pi", "dsh")
    return not is_imitable and (sample.harness, sample.tool) != ("opencode", "bash")


@pytest.mark.parametrize("harness", HARNESSES)
def test_recorded_results(harness):
    profile = PROFILES[harness]
    trials = try_profile(profile, SAMPLES_PATH)
    assert [trial.line for trial in trials if trial.is_wrong] == []
    planned = [
        trial for trial in trials if trial.sample.tool in profile.planning_tools and has_readable_status(trial.sample)
    ]
    successes = [trial for trial in planned if trial.sample.true_outcome == "ok"]
    assert successes
    assert [trial.line for trial in successes if trial.reported.outcome is not Outcome.OK] == []
    failures = [trial for trial in planned if trial not in successes and trial.reported.doubt != "hidden-status"]
    assert [trial.line for trial in failures if not trial.receipt.blocks_siblings] == []


@pytest.mark.parametrize("harness", HARNESSES)
def test_recorded_output_is_read_without_its_frame(harness):
    trials = [trial for trial in try_profile(PROFILES[harness], SAMPLES_PATH) if trial.sample.tool != "exec"]
    outputs = {"ok": "héllo", "empty": ""}
    for trial in trials:
        if trial.sample.case in outputs:
            assert trial.receipt.stdout.rstrip("\n") == outputs[trial.sample.case]
            assert not trial.interrupted
        if trial.sample.case == "huge":
            assert not trial.receipt.complete


@pytest.mark.parametrize(
    ("harness", "text"),
    [
        ("pi", "Blocked by user"),
        ("pi", "Operation aborted"),
        ("pi", "No result provided"),
        ("pi", "ok\n\n\nCommand terminated without an exit code"),
        ("pi", "ok\n\n\nCommand timed out after 1 seconds. The shell exited with code 0 after 0.1 seconds, but"),
        ("pi", 'Validation failed for tool "bash":\n'),
        ("dsh", "ok\n[timed out after 1000ms]"),
        ("dsh", "ok\n[stopped: by the user]"),
        ("dsh", "ok\n[exit code: 1]\n\nA notice of a later version"),
        ("mini-swe-agent", '{"returncode": -1, "output": "", "exception_info": "action was not executed"}'),
        ("json", "all tests passed"),
        ("json", format_result(False)),
        ("json", format_result(None)),
        ("json", "[]"),
    ],
)
def test_forms_that_are_not_success(harness, text):
    assert read_receipt(harness, text).blocks_siblings


def test_a_detached_command_is_running_although_cline_reports_success():
    text = json.dumps([{"result": "[Command is still running. Output will continue in /x]", "success": True}])
    assert read_receipt("cline", text, "run_commands", commands=["make"]).outcome is Outcome.RUNNING


def test_every_command_of_a_batch_needs_its_own_unmasked_success():
    entry = {"result": "a", "success": True}
    both, one = json.dumps([entry, entry]), json.dumps([entry])
    assert read_receipt("cline", both, "run_commands", commands=["a", "b"]).outcome is Outcome.OK
    assert read_receipt("cline", one, "run_commands", commands=["a", "b"]).outcome is Outcome.UNKNOWN
    assert read_receipt("cline", both, "run_commands", commands=["a", "b | c"]).doubt == "masked-status"


def test_a_printed_tag_does_not_hide_the_notice_after_it():
    text = f"<system-reminder>\nCommand did not complete within its 1s timeout\n\n{TOKENS}"
    assert read_receipt("claude-code", text, "Bash", is_error=False).outcome is Outcome.RUNNING


def test_a_background_argument_means_running_whatever_the_text():
    assert read_receipt("dsh", "ok\n", command="make", run_in_background=True).outcome is Outcome.RUNNING


@pytest.mark.parametrize("code", [0, 3])
def test_a_masked_status_satisfies_no_guard(code):
    receipt = read_receipt("json", format_result(code), command="pytest | tail")
    assert Guard(return_code=code).check(receipt) is Verdict.UNKNOWN
    assert receipt.blocks_siblings


def test_only_a_code_that_output_cannot_imitate_satisfies_a_guard():
    assert Guard(return_code=3).check(read_receipt("json", format_result(3))) is Verdict.PASS
    assert Guard(return_code=3).check(read_receipt("pi", "x\n\nCommand exited with code 3")) is Verdict.UNKNOWN


def test_a_call_that_fails_its_schema_is_never_ok():
    assert read_receipt("json", format_result(), schema={"required": ["cwd"]}).doubt == "invalid-call"
    assert PROFILES["json"].read(Call("1", "gone", {}), Result("1", [format_result()]), None).doubt == "invalid-call"


def test_the_error_flag_overrides_the_text():
    assert read_receipt("json", format_result(), is_error=True).outcome is Outcome.FAILED


def test_stderr_is_known_only_if_the_harness_separates_the_streams():
    assert read_receipt("json", format_result(stderr="warn")).stderr == "warn"
    assert read_receipt("pi", "out\n").stderr is None
    assert read_receipt("dsh", "out\n").stderr == ""
    assert Guard(stdout_lacks="FAIL").check(read_receipt("dsh", "[stderr]\nFAIL\n")) is Verdict.UNKNOWN


@pytest.mark.parametrize(
    ("expected", "headers", "tools", "opening"),
    [
        ("claude-code", {"user-agent": "claude-cli/2.1.358 (external, sdk-cli)"}, ["Bash"], ""),
        ("codex", {"user-agent": "codex_exec/0.177.4"}, ["exec_command"], ""),
        ("dsh", {"user-agent": "deepseek-harness/0.2.1"}, ["bash"], ""),
        ("opencode", {"user-agent": "opencode/1.19.5"}, ["bash"], ""),
        ("pi", {"user-agent": "pi/1.11.0 (linux)"}, ["bash", "read"], "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
        ("qwen-code", {"user-agent": "QwenCode/0.24.4"}, ["edit"], ""),
        ("openhands", {"x-title": "OpenHands"}, ["terminal"], ""),
        ("cline", {}, ["run_commands", "read_files", "editor"], ""),
        ("mini-swe-agent", {}, ["bash"], "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
        (None, {"user-agent": "OpenAI/Python"}, ["bash"], "Fix the tests."),
    ],
)
def test_recognition(expected, headers, tools, opening):
    offered = {name: Tool(name, {}) for name in tools}
    recognised = [
        name for name, profile in PROFILES.items() if profile.matches_request(headers, offered, lambda: opening)
    ]
    assert recognised == ([expected] if expected else [])


def test_code_mode():
    assert PROFILES["codex"].is_code_mode({"exec": Tool("exec", None)})
    assert not PROFILES["codex"].is_code_mode({"exec_command": Tool("exec_command", {})})


@pytest.mark.parametrize(
    ("tool", "sent", "echoed", "expected"),
    [
        ("Bash", {"command": "cd /repo && make"}, {"command": "make"}, True),
        ("Bash", {"command": "make"}, {"command": "cd /repo && make"}, False),
        ("Bash", {"command": "cd build && rm -r *"}, {"command": "rm -r *"}, False),
        ("Bash", {"command": "cd /a; check && make"}, {"command": "make"}, False),
        ("Bash", {"command": "make"}, {"command": "make", "run_in_background": True}, False),
        ("Write", {"content": "x  \r\ny\t\n\n  "}, {"content": "x\r\ny\n\n"}, True),
        ("Write", {"content": "  x"}, {"content": "x"}, False),
        ("Edit", {"new_string": "z \nq "}, {"new_string": "z\nq", "replace_all": False}, True),
        ("Edit", {"new_string": "z"}, {"new_string": "z", "replace_all": True}, False),
        ("Edit", {"old_string": "z "}, {"old_string": "z"}, False),
        ("Other", {"n": 1}, {"n": True}, False),
    ],
)
def test_rewrites(tool, sent, echoed, expected):
    assert CLAUDE.has_same_arguments(tool, sent, echoed) is expected


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([TOKENS], True),
        ([TOKENS, "<total_tokens>5 tokens left</total_tokens>"], True),
        ([f"{TOKENS}\nStop."], False),
        ([f"Stop.\n{TOKENS}"], False),
        ([f"{TOKENS}\nStop.\n{TOKENS}"], False),
        (["<system-reminder>\nPlan mode is active.\n</system-reminder>"], False),
        ([TOKENS, {"type": "image"}], False),
        ([""], False),
    ],
)
def test_reminders(parts, expected):
    assert CLAUDE.is_reminder(Message("user", parts)) is expected


@pytest.mark.parametrize(
    ("harness", "text", "expected"),
    [
        ("claude-code", f"ok\n\n{TOKENS}\n\n{TOKENS}", False),
        ("claude-code", f"ok\n\n<system-reminder>\n{STOP}\n</system-reminder>\n\n{TOKENS}", True),
        ("claude-code", f"ok\n\n{STOP}", True),
        ("claude-code", f"ok\n\n{TOKENS}\nStop.", True),
        ("claude-code", "ok\n\n<system-reminder>\nSomething new.\n</system-reminder>", True),
        ("claude-code", "ok\n\nCRITICAL: Respond with TEXT ONLY", True),
        ("qwen-code", "ok\n[User message received during tool execution]: Stop.", True),
    ],
)
def test_interruptions(harness, text, expected):
    assert PROFILES[harness].is_interrupted(Result("1", [text])) is expected


AGENT_TYPES = """Available agent types for the Agent tool:
- claude: Catch-all for any task that doesn't fit a more specific agent. (Tools: *)
- statusline-setup: Use this agent to configure the user's Claude Code status line setting. (Tools: Read, Edit)

When you launch multiple agents for independent work, send them in a single message with multiple tool uses so they \
run concurrently."""
SKILLS = "The following skills are available for use with the Skill tool:\n\n- dataviz: Use this skill for a chart."
DEFERRED_TOOLS = """The following deferred tools are now available via ToolSearch. Their schemas are NOT loaded — \
calling them directly will fail with InputValidationError. Use ToolSearch with query "select:<name>[,<name>...]" to \
load tool schemas before calling them:
CronCreate
WebFetch"""


@pytest.mark.parametrize("listing", [AGENT_TYPES, SKILLS, DEFERRED_TOOLS, f"{DEFERRED_TOOLS}\n\n{AGENT_TYPES}"])
def test_a_listing_ends_no_plan_and_is_never_trimmed(listing):
    result = Result("1", [f"ok\n\n<system-reminder>\n{listing}\n</system-reminder>\n\n{TOKENS}"])
    assert CLAUDE.is_reminder(Message("system", [listing]))
    assert not CLAUDE.is_interrupted(result)
    assert not CLAUDE.can_trim(result)
    assert CLAUDE.can_trim(Result("1", [f"ok\n\n{TOKENS}"]))


@pytest.mark.parametrize("listing", [AGENT_TYPES, SKILLS, DEFERRED_TOOLS])
def test_a_listing_does_not_absorb_a_user_message(listing):
    for parts in ([listing, "Stop"], [f"{listing}\n\nStop"], [f"{listing}\nStop now.\n\n{listing}"], ["Stop", listing]):
        assert not CLAUDE.is_reminder(Message("user", parts))


@pytest.mark.parametrize(
    ("status", "code", "outcome", "exit_code"),
    [
        (None, 0, Outcome.OK, 0),
        ("completed", 0, Outcome.OK, 0),
        ("completed", 3, Outcome.FAILED, 3),
        ("failed", 0, Outcome.FAILED, None),
        ("failed", 3, Outcome.FAILED, 3),
        ("running", 0, Outcome.RUNNING, None),
        ("in_progress", 3, Outcome.RUNNING, None),
        ("incomplete", 0, Outcome.UNKNOWN, None),
        ("", 3, Outcome.UNKNOWN, None),
    ],
)
def test_the_status_field_overrides_the_text_but_not_a_stubs_receipt(status, code, outcome, exit_code):
    profile, call = PROFILES["json"], Call("1", "bash", {"command": "make"})
    result = Result("1", [format_result(code)], status=status)
    receipt = profile.read(call, result, Tool("bash", {}))
    assert (receipt.outcome, receipt.exit_code) == (outcome, exit_code)
    assert receipt.blocks_siblings is (outcome is not Outcome.OK)
    assert profile.read_reported(call, result).exit_code == code


@pytest.mark.parametrize("tool", ["Bash", "Read", "Unlisted"])
@pytest.mark.parametrize(
    ("fields", "is_blocking"),
    [
        ({"parts": ["ok", {"type": "image"}]}, False),
        ({"parts": ["ok", {"type": "tool_error"}]}, True),
        ({"parts": [{"type": ["image"]}]}, True),
        ({"parts": [{"error": "no type"}]}, True),
        ({"parts": [3]}, True),
        ({"parts": ["ok"], "status": "cancelled"}, True),
        ({"parts": ["ok"], "status": "failed"}, True),
    ],
)
def test_an_unknown_part_or_status_is_no_success_for_any_tool(tool, fields, is_blocking):
    call = Call("1", tool, {"command": "make"} if tool == "Bash" else {})
    assert CLAUDE.read(call, Result("1", **fields), Tool(tool, {})).blocks_siblings is is_blocking


@pytest.mark.parametrize(
    ("harness", "tool", "arguments", "text", "is_blocking"),
    [
        ("claude-code", "Bash", {"command": "make && grep x f"}, "ok", True),
        ("claude-code", "PowerShell", {"command": "make"}, "ok", True),
        ("opencode", "bash", {"command": "make"}, "ok", True),
        ("dsh", "job_output", {"job_id": "1"}, "[status: completed, exit code: 0]", True),
        ("codex", "write_stdin", {"session_id": 1}, "An unknown form", True),
        ("claude-code", "WebFetch", {"url": "u"}, "ok", False),
        ("pi", "read", {"path": "f"}, "text", False),
        ("qwen-code", "read_file", {"file_path": "f"}, "text", False),
    ],
)
def test_an_unknown_status_blocks_siblings_only_for_a_command(harness, tool, arguments, text, is_blocking):
    receipt = read_receipt(harness, text, tool, **arguments)
    assert (receipt.outcome, receipt.blocks_siblings) == (Outcome.UNKNOWN, is_blocking)
