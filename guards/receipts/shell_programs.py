"""What programs do with their arguments and standard input, as far as that affects an exit status.

A program that is not listed here is assumed to run any argument, and its standard input, as shell code.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

POSIX_SHELLS = {"bash", "sh", "dash", "ash", "zsh", "ksh", "mksh"}
# Builtins that change what runs later, or how its status is reported.
STATE_CHANGING_BUILTINS = {"eval", "trap", "alias", "shopt", "enable", "coproc", "set", "!", "{", "}"}
# After `time`, the grammar parses these reserved words as programs.
STATE_CHANGING_BUILTINS |= {"if", "while", "until", "for", "case", "select", "function"}
EXITING_BUILTINS = {"exit", "exec", "return", "logout"}
# These run an argument in a shell, so a variable in an argument may expand to shell code.
SHELL_CLIENTS = {"ssh", "su", "runuser", "sg", "flock", "npx", "adb", "vagrant", "nix-shell"}
# These join their arguments with spaces, and a shell parses the result again.
ARGUMENT_JOINERS = {"ssh", "adb"}

_WRAPPERS = {"command", "builtin", "time", "env", "nice", "nohup", "timeout", "sudo", "uv", "poetry", "pipenv"}
_WRAPPER_ARGUMENT = re.compile(r"-?[\d.]+[smhd]?|\w+=.*|-[nk-]|run", re.DOTALL)

_DATA_PROGRAMS = re.compile(
    r"""echo|printf|cat|tee|head|tail|wc|sort|uniq|cut|tr|nl|column|base64|sha\d+sum|md5sum|diff|cmp|patch|apply_patch
    |[ef]?grep|rg|sed|jq|yq|curl|wget|find|test|\[\[?|true|false|:
    |cd|ls|cp|mv|rm|ln|mkdir|rmdir|touch|chmod|stat|file|which|type
    |[gm]?awk|pytest|unittest|json\.tool|jest|vitest|ruff|mypy""",
    re.VERBOSE,
)
_DATA_SUBCOMMANDS = {
    "git": {"add", "apply", "checkout", "commit", "diff", "grep", "log", "show", "stash", "status", "tag"},
    "gh": {"api", "issue", "pr"},
    "go": {"test"},
    "cargo": {"test"},
}
_INTERPRETERS = re.compile(r"python[\d.]*|node|[gm]?awk|perl|ruby")
_INLINE_CODE_OPTION = re.compile(r"-|-[a-zA-Z]*[ceEp]|--eval|--print")
_STARTS_SUBPROCESS = re.compile(
    r"""\bsystem\s*(?:[("'\\$@]|qw|as\b)|\bspawn[lv]|popen|subprocess|child_process|\bqx\b|%x[({]|\|&?\s*getline|\|\s*\\?"[^"]{0,80}"\s*[;}]"""
)

# These detach a command, repeat it, or read commands from elsewhere, and can exit 0 after one has failed.
_STATUS_DISCARDING_PROGRAMS = re.compile(
    r"""setsid|daemon|daemonize|start-stop-daemon|systemd-run|screen|tmux|at|batch|script|expect
    |watch|watchexec|entr|nodemon|parallel|sem|concurrently""",
    re.VERBOSE,
)
_STATUS_DISCARDING_ARGUMENTS = {
    program: re.compile(pattern, re.DOTALL)
    for programs, pattern in {
        "find": r"-(exec|execdir|ok|okdir)",
        "make gmake": r"-[a-zA-Z]*[ikE].*|--(ign|kee|ev).*|\w*MAKEFLAGS=.*",
        "docker podman nerdctl docker-compose": r"-(?=[a-z]*d)[a-z]+|--detach.*",
        "ssh": r"-(?=[a-zA-Z]*f)[a-zA-Z]+",
        "sudo": r"-(?=[a-zA-Z]*b)[a-zA-Z]+|--background",
        # It builds the shell code from its input.
        "xargs": rf"(.*/)?({'|'.join(POSIX_SHELLS | SHELL_CLIENTS)})",
        # The `e` command, and the `e` flag of `s`.
        "sed": r"(?:.*[;{=\n])?([\d$]*|/[^/]*/)e(\s.*)?|s(.).*\3[gip\d]{0,8}e[gip\d]{0,8}",
    }.items()
    for program in programs.split()
}


def remove_quotes(text: str) -> str:
    return text.replace("'", "").replace('"', "").replace("\\", "")


def get_program_name(word: str) -> str:
    return remove_quotes(word).rpartition("/")[2]


def strip_wrappers(words: Sequence[str]) -> Sequence[str]:
    """Removes prefixes such as `timeout 60` or `env A=1`, which run the remaining words and return their status.

    It stops at an option that it does not know, which the caller then treats as an unlisted program.
    """
    for index, word in enumerate(words):
        is_posix_flag = word == "-p" and words[index - 1] in ("command", "time")
        is_wrapper_argument = index and (is_posix_flag or _WRAPPER_ARGUMENT.fullmatch(word))
        if not is_wrapper_argument and get_program_name(word) not in _WRAPPERS:
            return words[index:]
    return words[-1:]


def is_data_program(words: Sequence[str]) -> bool:
    """Whether the command treats its arguments and standard input as data, or as code in another language."""
    program = get_program_name(words[0])
    if program in _DATA_SUBCOMMANDS:
        return len(words) > 1 and words[1] in _DATA_SUBCOMMANDS[program]
    if _DATA_PROGRAMS.fullmatch(program):
        return True
    if not _INTERPRETERS.fullmatch(program):
        return False
    # A script in a file is an unlisted program.
    options = list(takewhile(lambda word: word.startswith("-"), words[1:]))
    operands = words[1 + len(options) :]
    if not operands or any(map(_INLINE_CODE_OPTION.fullmatch, options)):
        return True
    return "-m" in options and bool(_DATA_PROGRAMS.fullmatch(operands[0]))


def discards_status(words: Sequence[str], stdin: str = "") -> bool:
    """Whether the program `words[0]` can exit 0 after a command that it ran has failed."""
    program = get_program_name(words[0])
    if pattern := _STATUS_DISCARDING_ARGUMENTS.get(program):
        return any(pattern.fullmatch(remove_quotes(word)) for word in words[1:])
    if _INTERPRETERS.fullmatch(program):
        source = " ".join([*words, stdin])
        return bool(_STARTS_SUBPROCESS.search(source)) or (program in ("perl", "ruby") and "`" in source)
    return bool(_STATUS_DISCARDING_PROGRAMS.fullmatch(program))


def may_change_options(words: Sequence[str]) -> bool:
    """A sourced file can run `set +e`. The `activate` script of a Python environment does not."""
    names = [get_program_name(word) for word in strip_wrappers(words)]
    return names[:1] in (["source"], ["."]) and names[1:] != ["activate"]
