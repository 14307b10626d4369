import os
import random
import re
import shlex
import subprocess

import pytest

from guards.receipts.shell import ALL_OPTIONS, may_end_with, preserves_exit_status


def is_trusted(script):
    return preserves_exit_status(script, ALL_OPTIONS)


TRUSTED = [
    "pytest -q",
    "pytest -q;",
    "cd src && X=1 make test 2>&1 > log && echo done  # a | b",
    "a &&\n  b \\\n  --flag",
    "echo 'a | b; c' \"d || e\" f\\;g",
    'python3 -c "\nimport sys\nprint(1); sys.exit(1)\n"',
    "cat > f <<'E'\na | b; $(c) `d`\nE",
    "cat <<E > f && make\na | $HOME\nE\n",
    "cat <<-E\n\ta\n\tE",
    "set -o pipefail; a | tail",
    "set -o pipefail && a 2>&1 | sort | tail",
    "set -e; a; b && c",
    "set -euo pipefail\na | tail\ncat > f <<E\nx\nE\nc",
    "set -x; a",
    "source .venv/bin/activate && export A=1 && pytest",
    "[ -f a ] && test -d b",
    "bash -c 'a && b'",
    "bash -ec 'a; b'",
    r"bash -c 'echo '\''a; b'\'",
    "bash check.sh",
    "a>f 2>&-",
    "> f a b",
    "python $ROOT/tests/$T.py",
    "ls $A/$B/c",
    "a && exit 3",
    "echo héllo \ud83d",
    "timeout 60 env A=1 nice -n 5 bash -eo pipefail -c 'a | tail; b'",
    "timeout 60 python3 -c 'import a; a.main()'",
    "uv run python - <<'E'\nimport a; a.main()\nE",
    "python -m pytest -k 'a or (b|c)' $TESTS",
    'git commit -m "Don\'t split a; b"',
    "sed -i 's/a;/b|c/' f && awk '{ a; b }' f && find . ! -name '*.o'",
    "make -j4 -C $ROOT CFLAGS='-O2 -g'",
    "flock lock -c 'a && b'",
    "ssh host 'cd src && make'",
    "docker exec box sh -c 'a && b'",
    "npx -c 'a && b'",
    "which bash",
    "set -e; source .venv/bin/activate; a; b",
]
MASKED = [
    "",
    "# nothing",
    "X=$A/$B/c eval a",
    "pytest | tail",
    "a; b",
    "a\nb",
    "a || true",
    "a &",
    "a & b",
    "a &> log",
    "! a",
    "time ! a",
    "(a; b)",
    "{ a; b; }",
    "if a; then b; fi",
    "for x in 1 2; do a; done",
    "f() { a; }",
    "echo $(a)",
    'echo "`a`"',
    "echo ${x:-`a`}",
    "echo ${x:-$(a)}",
    "cat <(a)",
    "cat <<E\n$(a)\nE",
    "cat <<E\n`a`\nE",
    "cat <<E | tail\nx\nE",
    "cat <<E || true\nx\nE",
    "cat <<E\nx\nE\nb",
    "set -e; a && b; c",
    "set -e; a | b",
    "set -o pipefail; a; b",
    "set -e; set +e; a; b",
    "set -o pipefail; set +o pipefail; a | b",
    "set -e; builtin set +e; a; b",
    "set -n; a",
    "a; set -e",
    "set -o pipefail\na | b | c\nd > f",
    "set -e; trap 'exit 0' EXIT; a",
    "exit 0 && a",
    "eval 'a; b'",
    "$RUN a",
    "bash -c 'a | b'",
    "timeout 5 /bin/sh -lc 'a; b'",
    'bash -c "$SCRIPT"',
    "bash -c 'a '\"$MORE\"",
    "bash -c 'a '$MORE",
    "bash -c '-e' 'a; b'",
    "bash <<E\na\nb\nE",
    "bash - <<'E'\na\nb\nE",
    "a\r\nb",
    "a 'unclosed",
    "a &&",
    "a\n> f",
    "a; > f",
    "a | <<< x",
    "a \n2>&1",
    "a =={b\nc\nd ]]e",
    r"bash -c 'a'\;b",
    r"bash -c 'a '\$X' | b'",
    "timeout 5 > f bash -c 'a; b'",
    "timeout 5 >&- bash -c 'a; b'",
    "set -e; set > f +e; a; b",
    "set -e > missing/f; a; b",
    "set -e; source env.sh; a; b",
    "set -e; [[ -f a ]]; b",
    "set -e; command -p set +e; a; b",
    "function f { a; b; }; f",
]
# Shell code in an argument or on standard input, and programs that discard a status.
MASKED += [
    *(f"{prefix} bash <<E\na\nb\nE" for prefix in ("timeout 60", "env", "nice", "sudo", "docker exec -i box")),
    *(f"{program} <<E\na\nb\nE" for program in ("su", "sudo -s", "ssh host", "source /dev/stdin", "make -f -", "run")),
    *(f"{program} <<< 'a; b'" for program in ("sh", "env bash -s x", ". /dev/fd/0", "at now", "python run.py")),
    *(f"set -o pipefail; echo 'a; b' | {program}" for program in ("sh", "ssh host", "xargs -0 sh -c", "run")),
    *(f"{program} 'a | tail'" for program in ("flock lock -c", "su -c", "ssh host", "npx -c", "fish -c", "run")),
    *(f"{program} 'a; b'" for program in ("git submodule foreach", "uv run -p python3 sh -c", "python run.py")),
    *(f"{program} 'set -e; a; b'" for program in ("su -c", "ssh host", "ssh host bash -c", "run")),
    *(f'{program} "$SCRIPT"' for program in ("flock lock -c", "ssh host", "run -c", "run --command", "timeout 5")),
    *(f"{program} a" for program in ("script -c", "watch -g", "parallel :::", "tmux new -d", "sudo -b", "ssh -f host")),
    *(f"{program} a" for program in ("make -i", "make -sk", "MAKEFLAGS=i make", "docker exec -d box", "nice setsid")),
    *(f"{prefix} . -exec a {{}} \\;" for prefix in ("find", "sudo find", "docker exec box find")),
    "<<< 'a; b' run",
    "cat > x.sh <<E && bash x.sh\na\nb\nE",
    "echo 'a; true' > x.sh && sh x.sh",
    "set -e; time if a; then :; fi",
    "sed -n 'p;e a'",
    "perl -e 'system qw(a)'",
    "a && run 2>&1 <<E\na\nb\nE",
    "bash /dev/stdin < f",
    "bash +e -c 'a; b'",
    "run --command='! a'",
    "run $'a\\nb'",
    "su -c 'make -i'",
    "ssh host a \\; b",
    r"ssh host 'find .' -exec a {} '\;'",
    "xargs -a f -I{} sh -c {}",
    "awk 'BEGIN { system(\"a\") }'",
    "python -c 'import os; os.system(\"a\")'",
    "python - <<E\nimport subprocess\nsubprocess.run('a')\nE",
    "perl -e '`a`'",
    "sed '1e a' f",
    "flock lock perl -e 'system \"a\"'",
]


@pytest.mark.parametrize("script", TRUSTED)
def test_trusted(script):
    assert is_trusted(script)


@pytest.mark.parametrize("script", MASKED)
def test_masked(script):
    assert not is_trusted(script)


@pytest.mark.parametrize("options", [(), ("errexit",), ("pipefail",), ("errexit", "pipefail")])
@pytest.mark.parametrize(
    ("script", "required"),
    [
        ("set -e; a; b", {"errexit"}),
        ("set -o pipefail && a | tail", {"pipefail"}),
        ("set -eo pipefail; ./check | tail -5; echo checked", {"errexit", "pipefail"}),
        ("set -eo pipefail; a && b", set()),
        ("bash -c 'set -eo pipefail; a | tail; b'", set()),
    ],
)
def test_an_option_counts_only_if_the_shell_obeys_it(script, required, options):
    assert preserves_exit_status(script, frozenset(options)) is (required <= set(options))


@pytest.mark.parametrize("line", ["print('héllo; wörld')\n", "x" * 4000 + "\n", "$HOME and more\n"])
@pytest.mark.parametrize("delimiter", ["E", "'E'"])
def test_a_long_here_document_is_trusted(line, delimiter):
    assert is_trusted(f"cat > f <<{delimiter}\n{line * (20_000 // len(line))}E")


@pytest.mark.parametrize("token", ["(", "$(", "a && ", "{ ", '"${a:-', "a ", "a | ", "cat <<E ", "$(( <a `"])
@pytest.mark.parametrize("count", [20_000, 1_000_000])
def test_oversized_or_deeply_nested_scripts_are_untrusted(token, count):
    assert not is_trusted(token * count + "a")


@pytest.mark.parametrize("opening", ["echo {", "echo {1..", "echo $", "echo ${", "echo "])
def test_no_character_crashes_the_parser(opening):
    assert not any(is_trusted(f"{opening}{chr(code)}}}; a") for code in range(0x10FFFF, 0x80, -4099))


def test_inner_scripts_share_the_limit_of_the_outer_one():
    inner = f"bash -c '{'a ' * 1000}'"
    assert is_trusted(inner)
    assert not is_trusted(" && ".join([inner] * 10))


@pytest.mark.parametrize("filler", ["a ", "'a' ", "\\\n"])
def test_a_script_over_the_parser_limit_is_not_trusted_by_its_prefix(filler):
    assert not any(is_trusted(f"a {filler * count}; b") for count in range(0, 12_000, 397))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a && grep x > f", True),
        ("git -C . diff", True),
        ("[ -f a ]", True),
        ("a || grep x", True),
        ("grep x && a", False),
        ("git status", False),
        ("npm test", False),
        ("pytest tests", False),
    ],
)
def test_last_command(script, expected):
    assert may_end_with(script, ("grep", "test", "[", "git diff")) is expected


# The differential test. `bad` appends to $TRACE and exits 1. `ssh` is a local stub that parses its arguments as the
# real one does, and `run` and `read_stdin` are stubs for unlisted programs.
PROGRAMS = {
    "ok": "exit 0",
    "bad": 'echo failed >> "$TRACE"; exit 1',
    "ssh": 'shift; [ $# = 0 ] && exec sh; exec sh -c "$*"',
    "run": 'exec sh -c "$1"',
    "read_stdin": "exec sh",
}
SHELLS = {
    "bash": (["bash", "-c"], ALL_OPTIONS),
    "dash": (["dash", "-c"], ALL_OPTIONS),
    "bash that ignores errexit": (["bash", "-c", 'eval "$0" && :'], frozenset(["pipefail"])),
    "bash that ignores set": (["bash", "-c", 'set() { :; }; eval "$0"'], frozenset()),
}
COMMANDS = [
    *["ok", "bad", "bad"] * 12,
    *["cat", "tail -1", "ok > /dev/null", "bad 2>&1", "X=1 bad", "echo 'a; b'", "ok # bad", "ok \\\n x", "ok a#b"],
    *["set -e", "set +e", "set -o pipefail", "set +o pipefail", "set -e > missing/f", "exit 0", "! bad", "(bad)"],
    *["ok $(bad)", "ok `bad`", "X=$(bad) ok", "export X=$(bad)", "cat <<< $(bad)", "ok $((1 + $(bad) 1))", 'echo "\n"'],
    *["bad <<E\nx\nE", "bad <<E | cat\nx\nE", "cat <<E && bad\nx\nE", "cat <<E\n E\nE\nbad\ncat <<E\nE"],
    *["{ bad; ok; }", "f() { bad; ok; }; f", "bad | cat", "bad | tail -1", r"find . -name ok -exec bad {} \;"],
    *["make -i", "make -k", "make", "MAKEFLAGS=i make", ". ./disable_errexit", "setsid -fw bad", "bad &> /dev/null"],
    *["awk 'BEGIN { system(\"bad\") }'", "perl -e 'system \"bad\"'", "sed '1e bad' Makefile"],
]
PREFIXES = [*[""] * 12, "env ", "env A=1 ", "nice ", "timeout 9 ", "nohup ", "command ", "flock -s . ", "ssh host "]
SEPARATORS = [*[" && ", "; ", "\n"] * 4, " | ", " | ", " || ", " & ", " &&\n", "\n\\\n", " |& ", " "]
OPENINGS = ["", "", "set -e\n", "set -o pipefail; ", "set -o pipefail && ", "set -eo pipefail\n"]
# QUOTED is a script as one word, and RAW is the script itself.
NESTED_FORMS = [
    *["bash -c QUOTED", "dash -c QUOTED", "sh -ec QUOTED", "bash -eo pipefail -c QUOTED", "bash -c -e QUOTED"] * 2,
    *["bash <<'END'\nRAW\nEND", "sh -s <<'END'\nRAW\nEND", "read_stdin <<'END'\nRAW\nEND", "ssh host <<< QUOTED"],
    *["bash <<< QUOTED", "source /dev/stdin <<< QUOTED", "echo QUOTED | sh", "echo QUOTED | read_stdin", "eval QUOTED"],
    *[
        "flock -s ok -c QUOTED",
        "run QUOTED",
        "ssh host QUOTED",
        "script -qc QUOTED /dev/null",
        "sh -c 'eval $0' QUOTED",
    ],
    *["printf %s QUOTED | xargs -0 sh -c", r"find . -name ok -exec sh -c QUOTED \;", 'X=QUOTED && sh -c "$X"'],
]
WORD_SEGMENTS = ["'; '", '";"', r"\;", r"\ ", "' | '", r"\|", "ok", "' '", r"\$X", "''", '""', "]", "{x}", '"\\\n"']
REDIRECTS = ["", "", "", " > /dev/null", " 2>&1", " <&-", " <<< x"]


def generate_script(rng, depth):
    first, *rest = [generate_command(rng, depth) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
    return rng.choice(OPENINGS) + first + "".join(rng.choice(SEPARATORS) + command for command in rest)


def generate_command(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.55:
        return rng.choice(PREFIXES) + rng.choice(COMMANDS)
    if kind < 0.6:
        word = rng.choice(["bad", "'bad'", '"bad"']) + "".join(rng.choices(WORD_SEGMENTS, k=rng.randrange(5))) + "ok"
        return f"env{rng.choice(REDIRECTS)} bash{rng.choice(REDIRECTS)} -c {word}"
    script = generate_script(rng, depth - 1)
    quoted = rng.choice([shlex.quote(script), '"' + re.sub(r'([$`"\\])', r"\\\1", script) + '"'])
    return rng.choice(PREFIXES) + rng.choice(NESTED_FORMS).replace("RAW", script).replace("QUOTED", quoted)


@pytest.fixture
def run_script(tmp_path):
    """Returns a function that gives a script's exit code, and whether `bad` ran."""
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "Makefile").write_text("all:\n\tbad\n")
    (tmp_path / "disable_errexit").write_text("set +e\n")
    trace = tmp_path / "trace"
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "TRACE": str(trace)}

    def run(shell, script):
        trace.unlink(missing_ok=True)
        options = {"cwd": tmp_path, "env": environment, "input": b"", "capture_output": True, "timeout": 30}
        return subprocess.run([*shell, script], **options).returncode, trace.exists()

    return run


@pytest.mark.parametrize("name", SHELLS)
def test_no_trusted_script_exits_0_after_a_failure(name, run_script):
    shell, options = SHELLS[name]
    rng = random.Random(name)
    scripts = dict.fromkeys(generate_script(rng, depth=2) for _ in range(int(os.environ.get("SHELL_SCRIPTS", 4000))))
    trusted = [script for script in scripts if "bad" in script and preserves_exit_status(script, options)]
    results = {script: run_script(shell, script) for script in trusted}

    assert [script for script, result in results.items() if result == (0, True)] == []
    assert sum(has_failed for _, has_failed in results.values()) > 50


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("bash", "bad | cat"),
        ("bash", "ssh host bash -ec 'bad; ok'"),
        ("dash", "timeout 60 bash <<E\nbad\nok\nE"),
        ("dash", "flock ok -c 'bad | tail'"),
        ("bash that ignores errexit", "set -eo pipefail; bad | tail -5; echo checked"),
        ("bash that ignores set", "set -o pipefail; bad | tail"),
    ],
)
def test_the_differential_test_detects_a_masked_failure(name, script, run_script):
    shell, options = SHELLS[name]
    assert run_script(shell, script) == (0, True)
    assert not preserves_exit_status(script, options)
