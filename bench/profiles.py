"""Shows that reading a result takes linear time: CPU time for hostile input at two sizes, eight times apart.

Run: python -m bench.profiles
"""

import time
from functools import partial

from guards.history.entries import Call, Message, Result
from guards.history.tools import Tool
from guards.receipts import shell
from guards.receipts.signed import SigningKey, strip_receipt_lines
from guards.receipts.template import Template
from proxy.profiles import load_profiles

SIZE_FACTOR = 8
WRAPPER_LINE = f"\n<HARNESSMM_RECEIPT>0 1 {'a' * 24} {'b' * 64}</HARNESSMM_RECEIPT> \n"
HOSTILE_SCRIPTS = [
    "(",
    "$(",
    "a && ",
    "a | ",
    "a ",
    '"${a:-',
    "cat <<E ",
    "cat <<E\nE\n",
    "a=(",
    "\\\n",
    "'",
    "[ ",
    "a{",
    "<a `",
    "a}",
    "ssh ",
    "a 'b c' ",
]


def measure_cpu_seconds(function):
    def measure_once():
        start = time.process_time()
        function()
        return time.process_time() - start

    return min(measure_once() for _ in range(3))


def report_worst_case(name, function, patterns, size):
    """Prints the timing of the repeated pattern that is slowest at the larger size."""
    timings = [
        [
            measure_cpu_seconds(partial(function, pattern * (length // len(pattern))))
            for length in (size * SIZE_FACTOR, size)
        ]
        for pattern in patterns
    ]
    large, small = max(timings)
    print(f"{name:16} {size * SIZE_FACTOR // 1000:5} KB {large * 1000:8.1f} ms {large / small:6.1f}x")


def collect_literals(profile):
    """Every literal that the profile looks for, whole and nearly whole."""
    forms = [form for rules in profile.tools for form in rules.results]
    patterns = [*profile.reminders.harmless, *(form.text for form in forms if form.text)]
    literals = {literal for pattern in patterns for literal in pattern.literals if len(literal) > 1}
    tags = {"<system-reminder>", "<system-reminder></system-reminder>", "\n", "[", WRAPPER_LINE}
    return literals | {literal[:-1] for literal in literals} | tags


def read_result(profile, text):
    rules, result = profile.tools[0], Result("1", [text])
    call = Call("1", (*rules.names, "bash")[0], {rules.command: "make"})
    profile.read(call, result, Tool(call.tool, {}), SigningKey(b"key"))
    profile.is_interrupted(result)
    profile.is_reminder(Message("user", [text]))


def read_script(script):
    shell.preserves_exit_status.cache_clear()
    shell.preserves_exit_status(script)


def main():
    print(f"Slowest input for each part, timed against an input {SIZE_FACTOR} times smaller (linear: {SIZE_FACTOR}x)")
    for profile in load_profiles([]).values():
        report_worst_case(profile.name, partial(read_result, profile), collect_literals(profile), 125_000)
    many_placeholders = Template.parse("a" + "{text}a" * 20 + "b{output}b" + "a{text}" * 20 + "a")
    report_worst_case("a user's pattern", many_placeholders.match, ["a", "ab"], 125_000)
    report_worst_case("wrapper lines", strip_receipt_lines, [WRAPPER_LINE, WRAPPER_LINE[:-9], "\\"], 125_000)
    report_worst_case("shell parser", read_script, HOSTILE_SCRIPTS, 32_000)


if __name__ == "__main__":
    main()
