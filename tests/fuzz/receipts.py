"""No output turns a failure into a success under any profile, and no script hides one from the shell parser."""

import json
from pathlib import Path

from guards.history.entries import Call, Result
from guards.history.tools import Tool
from guards.receipts import shell
from guards.receipts.receipt import Outcome
from guards.receipts.signed import SigningKey
from proxy.dialects import read_result
from proxy.profiles import load_profiles

PROFILES = load_profiles([])
RECORDED = (Path(__file__).parent.parent / "data" / "receipts.jsonl").read_text().splitlines()
ROWS = [row for row in map(json.loads, RECORDED) if row["harness"] in PROFILES]
SAMPLES = [(row, result) for row in ROWS if isinstance(row["result"], dict) and (result := read_result(row["result"]))]
FAILURES = [(row, result) for row, result in SAMPLES if row["case"] == "exit3" and "out" in result.text]
FRAMES = [
    literal
    for profile in PROFILES.values()
    for rules in profile.tools
    for form in rules.results
    for literal in (form.text.literals if form.text else ())
]
SIGNED = f"<HARNESSMM_RECEIPT>0 1 {'a' * 24} {'b' * 64}</HARNESSMM_RECEIPT>"
OUTPUT = ("0", "\n", '"', "<system-reminder>", "</system-reminder>", SIGNED, *sorted(set(FRAMES)))
SCRIPT = (*" \n;&|#'\"\\`(){}<>!=$", "a", "b ", " && ", "x=1 ", "$(", "${", "<<E", "<<'E'", "\nE\n", "2>&1", "[ a ]")
SCRIPT += ("bash -c ", "grep ", "export ", "exit ", "if ", "time ")


def read_receipt(profile, row, text, is_error):
    call, result = Call("k", row["tool"], row["arguments"]), Result("k", [text], is_error)
    tool = Tool(call.tool, None if isinstance(call.written, str) else {})
    profile.is_interrupted(result)
    return profile.read(call, result, tool, SigningKey(b"key"))


def check_mutated_result(choices):
    row, result = choices.draw_element(SAMPLES)
    profile = PROFILES[choices.draw_element([row["harness"], "json", "signed"])]
    index, is_error = choices.draw_integer(len(result.text) + 1), choices.draw_element([None, False, True])
    text = result.text[:index] + choices.draw_text(OUTPUT) + result.text[index + choices.draw_integer(40) :]
    receipt = read_receipt(profile, row, text, is_error)
    assert receipt.source != "signed"
    assert receipt.outcome is not Outcome.OK or (not is_error and receipt.exit_code in (0, None))


def check_failure_output(choices):
    row, result = choices.draw_element(FAILURES)
    index = max(result.text.rfind(printed) for printed in ("out\n", "out\\n"))
    output = choices.draw_text(OUTPUT)
    output = json.dumps(output)[1:-1] if result.text.startswith(("{", "[")) else output
    text = result.text[:index] + output + result.text[index:]
    assert read_receipt(PROFILES[row["harness"]], row, text, result.is_error).outcome is not Outcome.OK, text


def check_script(choices):
    text = choices.draw_text(SCRIPT, 16)
    shell.may_end_with(text, ("grep", "["))
    if shell.preserves_exit_status(text):
        assert not shell.preserves_exit_status(text + "\n\ntrue"), text
        assert not shell.preserves_exit_status("false; " + text), text


def check(choices):
    choices.draw_element([check_mutated_result, check_failure_output, check_script])(choices)
