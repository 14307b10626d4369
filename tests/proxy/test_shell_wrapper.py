import html
import json
import os
import pty
import select
import signal
import subprocess

import pytest

from guards.history.entries import Call, Result
from guards.history.tools import Tool
from guards.receipts.receipt import Outcome
from guards.receipts.signed import MARK, SigningKey, strip_receipt_lines
from proxy.attempts.shell_wrapper import install
from proxy.profiles import load_profiles

KEY = b"the key of one exec"
PROFILES = load_profiles([])


@pytest.fixture
def shell(tmp_path):
    directory = tmp_path / "it's here"
    directory.mkdir()
    return install(directory, KEY, "/bin/bash")


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def read_receipt(command, output, key=None, call_id="1", profile="signed"):
    call = Call(call_id, "bash", {"command": command})
    return PROFILES[profile].read(call, Result(call_id, [output]), Tool("bash", {}), key or SigningKey(KEY))


@pytest.mark.parametrize("profile", ["signed", "opencode"])
@pytest.mark.parametrize("code", [0, 3])
def test_the_exit_code_is_signed(shell, profile, code):
    command = f"printf héllo && exit {code}"
    process = run_command(shell, "-c", command)
    receipt = read_receipt(command, process.stdout, profile=profile)
    assert (process.returncode, receipt.exit_code, receipt.stdout, receipt.source) == (code, code, "héllo", "signed")


@pytest.mark.parametrize(("code", "expected_code"), [(3, 3), (0, None)])
def test_a_result_that_is_flagged_as_an_error_has_failed_and_keeps_its_signed_code(shell, code, expected_code):
    call = Call("1", "bash", {"command": f"exit {code}"})
    result = Result("1", [run_command(shell, "-c", f"exit {code}").stdout], is_error=True)
    receipt = PROFILES["signed"].read(call, result, Tool("bash", {}), SigningKey(KEY))
    assert (receipt.outcome, receipt.exit_code) == (Outcome.FAILED, expected_code)


def test_a_line_counts_only_for_its_own_command_code_and_key(shell):
    output = run_command(shell, "-c", "false").stdout
    forgeries = [
        read_receipt("false", output.replace(">1 ", ">0 ")),
        read_receipt("true", output),
        read_receipt("false", output, SigningKey(b"another")),
        read_receipt("false", ""),
        read_receipt("false", output + output),
    ]
    assert {(receipt.outcome, receipt.blocks_siblings) for receipt in forgeries} == {(Outcome.UNKNOWN, True)}


def test_a_nonce_belongs_to_the_first_call_that_shows_it(shell):
    output, key = run_command(shell, "-c", "true").stdout, SigningKey(KEY)
    key.register_nonces(Result("1", [output]))
    assert read_receipt("true", output, key, "2").outcome is Outcome.UNKNOWN
    assert read_receipt("true", output, key, "1").outcome is Outcome.OK


def test_a_signed_status_can_be_masked(shell):
    assert read_receipt("false | cat", run_command(shell, "-c", "false | cat").stdout).doubt == "masked-status"


FRAMINGS = {
    "raw": lambda text: f"<output>\n{text}</output>",
    "trimmed": lambda text: f"Output: {text.strip()}\nExit Code: 0",
    "terminal": lambda text: "$ " + text.replace("\n", "\r\n"),
    "json": json.dumps,
    "json twice": lambda text: json.dumps(json.dumps(text)),
    "html-safe json": lambda text: json.dumps(text).replace("<", "\\u003c").replace(">", "\\u003e").replace("/", "\\/"),
    "xml": lambda text: f"<out>{html.escape(text)}</out>",
}


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("command", ["echo hi", "printf hi", "true", "printf %s 'C:\\'"])
def test_removing_the_line_leaves_what_the_real_shell_gives(shell, framing, command):
    frame = FRAMINGS[framing]
    assert strip_receipt_lines(frame(run_command(shell, "-c", command).stdout)) == frame(
        run_command("bash", "-c", command).stdout
    )


def test_text_that_only_mentions_a_line_is_kept():
    text = "<HARNESSMM_RECEIPT>see the docs</HARNESSMM_RECEIPT>\n"
    assert strip_receipt_lines(text) == text


def test_a_lone_line_does_not_leave_an_empty_text(shell):
    assert strip_receipt_lines(run_command(shell, "-c", "true").stdout) == "(no output)"


def test_only_the_outermost_shell_signs(shell):
    assert run_command(shell, "-c", "$SHELL -c true", env={"SHELL": str(shell)}).stdout.count(f"<{MARK.decode()}>") == 1


def test_the_environment_is_that_of_the_real_shell(shell):
    environment = {"PATH": os.defpath, "SHELL": "/bin/bash"}
    wrapped = run_command(shell, "-c", "env", env=environment | {"SHELL": str(shell)})
    assert sorted(wrapped.stdout.splitlines()) == sorted(
        run_command("/bin/bash", "-c", "env", env=environment).stdout.splitlines()
    )


def test_stdin_and_other_uses_pass_through(shell):
    assert strip_receipt_lines(run_command(shell, "-c", "cat", input="typed").stdout) == "typed"
    assert run_command(shell, input="echo script").stdout == "script\n"
    assert run_command(shell, "-c", 'echo "$1"', "name", "argument").stdout == "argument\n"
    assert run_command(shell, "-c", "yes | head -1").stderr == ""


def test_no_receipt_is_written_to_a_terminal(shell):
    controller, terminal = pty.openpty()
    subprocess.run([shell, "-c", "echo hi"], stdout=terminal)
    assert os.read(controller, 1000) == b"hi\r\n"
    os.close(controller)
    os.close(terminal)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_ends_the_command_and_nothing_is_signed(shell, signal_number):
    with subprocess.Popen([shell, "-c", "sleep 0.2; echo up; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert select.select([process.stdout], [], [], 20)[0]
        assert (process.stdout.read(), process.wait()) == (b"", -signal_number)


def test_a_command_that_exits_0_after_sigterm_is_not_signed(shell):
    command = "trap 'exit 0' TERM; echo up; while :; do sleep 0.05; done"
    with subprocess.Popen([shell, "-c", command], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert (process.stdout.read(), process.wait()) == (b"", 0)
