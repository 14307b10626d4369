"""Masked status: whether a script's exit code 0 means that every command in it succeeded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from guards.receipts import shell_programs
from guards.receipts.shell_programs import get_program_name, remove_quotes
from guards.receipts.shell_syntax import MAX_SCRIPT_BYTES, Command, ScriptParser, Token, UnsupportedSyntaxError

ShellOption = Literal["errexit", "pipefail"]
Pipeline = list[Command]
AndList = list[Pipeline]
"""Pipelines joined by `&&`."""

ALL_OPTIONS = frozenset[ShellOption](["errexit", "pipefail"])

_MAX_NESTING_DEPTH = 3
_CACHE_SIZE = 16
_OPTION_LETTERS = {"e": "errexit", "u": "nounset", "x": "xtrace", "v": "verbose", "E": "errtrace", "f": "noglob"}
_SET_OPTIONS = {*_OPTION_LETTERS.values(), "pipefail"}
_INVOCATION_LETTERS = _OPTION_LETTERS | {"c": "command", "l": "login", "n": "noexec"}
_STARTUP_FLAGS = {"--login", "--norc", "--noprofile"}
_LITERAL_PART = re.compile(r"""'([^']*)'|"((?:[^"$\\]|\\.)*+)"|\\(.)|([^'"$\\]+)""", re.DOTALL)
_DOUBLE_QUOTED_ESCAPE = re.compile(r"""\\(?:([$`"\\])|\n)""")
_SHELL_SYNTAX = re.compile(r"[\s;|&`]|\$\(|^!$")
_OPTION_PREFIX = re.compile(r"^(?:--[\w-]+=|-\w)")
_COMMAND_OPTION = re.compile(r"-[a-zA-Z]*c|--(?:command|cmd|call|exec|run)(?:=.*)?", re.DOTALL)


@lru_cache(maxsize=_CACHE_SIZE)
def preserves_exit_status(script: str, shell_options: frozenset[ShellOption] = frozenset()) -> bool:
    """`shell_options` are those that the shell running `script` obeys. Any other is treated as having no effect.

    Cached, because one request checks a step's script twice: for its certificate, and for the next step's guard.
    """
    try:
        return len(script) < MAX_SCRIPT_BYTES and _ScriptChecker(script, shell_options, ScriptParser()).check_script()
    except UnsupportedSyntaxError:
        return False


def may_end_with(script: str, programs: tuple[str, ...]) -> bool:
    """Whether the last command could be one of `programs`. `git diff` also matches `git -C dir diff`."""
    unquoted = remove_quotes(script) if programs else ""
    candidates = [words for words in map(str.split, programs) if words and all(word in unquoted for word in words)]
    if not candidates:
        return False
    if len(script) >= MAX_SCRIPT_BYTES or (last_command := _find_last_command(script)) is None:
        return True
    names = [get_program_name(word) for word in last_command.words]
    return any(names[:1] == words[:1] and set(words) <= set(names) for words in candidates)


@lru_cache(maxsize=_CACHE_SIZE)
def _find_last_command(script: str) -> Command | None:
    try:
        return next((token for token in reversed(ScriptParser().tokenize(script)) if isinstance(token, Command)), None)
    except UnsupportedSyntaxError:
        return None


@dataclass(frozen=True, slots=True)
class _ScriptChecker:
    """Each `check` method returns True if no failure can be masked, and may raise UnsupportedSyntaxError."""

    script: str
    obeyed_options: frozenset[ShellOption]
    parser: ScriptParser
    depth: int = 0

    def check_script(self, initial_options: frozenset[str] = frozenset()) -> bool:
        and_lists, options = list(_split_and_lists(self.parser.tokenize(self.script))), set(initial_options)
        for and_list in and_lists:
            is_last = and_list is and_lists[-1]
            stops_on_failure = "errexit" in options & self.obeyed_options and _triggers_errexit(and_list)
            if not (is_last or stops_on_failure or all(map(_is_set_command, and_list))):
                return False
            for pipeline in and_list:
                if _is_set_command(pipeline):
                    _apply_set_command(pipeline[0].words[1:], options)
                    continue
                if len(pipeline) > 1 and "pipefail" not in options & self.obeyed_options:
                    return False
                if not all(self._check_command(command, is_last and pipeline is and_list[-1]) for command in pipeline):
                    return False
                if shell_programs.may_change_options(pipeline[0].words):
                    options.clear()
        return bool(and_lists)

    def _check_command(self, command: Command, is_last: bool) -> bool:
        words = shell_programs.strip_wrappers(command.words)
        if not words:
            return True
        program = get_program_name(words[0])
        if "$" in words[0].rpartition("/")[2] or program in shell_programs.STATE_CHANGING_BUILTINS:
            return False
        if program in shell_programs.EXITING_BUILTINS and not is_last:
            return False
        if shell_programs.is_data_program(words):
            # Inline input is a part of the script.
            return not shell_programs.discards_status(words, self.script if command.has_inline_input else "")
        return not command.has_inline_input and self._check_arguments(command.words)

    def _check_arguments(self, words: Sequence[str]) -> bool:
        """An unlisted program may run any suffix of its words as a command, and any one word as a script."""
        names = [get_program_name(word) for word in words]
        if "make" in names and "MAKEFLAGS" in self.script:
            return False
        if any(shell_programs.discards_status(words[names.index(name) :]) for name in set(names)):
            return False
        has_shell_client = not shell_programs.SHELL_CLIENTS.isdisjoint(names)
        index = 0
        while index < len(words):
            if names[index] in shell_programs.POSIX_SHELLS:
                options, index = _parse_shell_options(words, index + 1)
                if not self._check_shell_operand(words[index], options):
                    return False
            else:
                is_command_value = any(map(_COMMAND_OPTION.fullmatch, words[max(index - 1, 0) : index + 1]))
                if not self._check_argument(words[index], has_shell_client or is_command_value):
                    return False
            if names[index] in shell_programs.ARGUMENT_JOINERS and not self._check_joined(words[index + 1 :]):
                return False
            index += 1
        return True

    def _check_shell_operand(self, word: str, options: frozenset[str]) -> bool:
        """`bash -c 'a | b'` masks as much as `a | b`. A script in a file is a program like any other."""
        if "command" in options:
            script = _parse_literal(word)
            return script is not None and script[:1] not in "-+" and self._check_nested(script, ALL_OPTIONS, options)
        path = remove_quotes(word)
        # If the script names the file elsewhere, it may write the code that the shell then runs.
        is_existing_file = not path.startswith(("/dev/", "/proc/", "-")) and self.script.count(path) <= 1
        return is_existing_file and self._check_argument(word, False)

    def _check_argument(self, word: str, is_script: bool) -> bool:
        """`is_script` says that the program is known to run `word`, so a variable in it cannot be trusted."""
        text = _parse_literal(word)
        if text is None:
            return not (is_script or "$'" in word or _SHELL_SYNTAX.search(remove_quotes(word)))
        if not _SHELL_SYNTAX.search(text):
            return True
        # The shell that would run it is unknown, so no option is trusted.
        return self._check_nested(_OPTION_PREFIX.sub("", text), frozenset(), frozenset())

    def _check_joined(self, words: Sequence[str]) -> bool:
        texts = [text for word in words if (text := _parse_literal(word)) is not None]
        return len(texts) == len(words) and self._check_nested(" ".join(texts), frozenset(), frozenset())

    def _check_nested(self, script: str, obeyed_options: frozenset[ShellOption], options: frozenset[str]) -> bool:
        nested = replace(self, script=script, obeyed_options=obeyed_options, depth=self.depth + 1)
        return self.depth < _MAX_NESTING_DEPTH and nested.check_script(options)


def _split_and_lists(tokens: list[Token]) -> Iterator[AndList]:
    and_list: AndList = [[]]
    for previous, token in zip([";", *tokens], tokens, strict=False):
        if isinstance(token, Command):
            if isinstance(previous, Command):
                raise UnsupportedSyntaxError
            and_list[-1].append(token)
        elif not and_list[-1] and (token, previous) != (";", ";"):
            raise UnsupportedSyntaxError
        elif token == "&&":
            and_list.append([])
        elif token == ";" and and_list[-1]:
            yield and_list
            and_list = [[]]


def _triggers_errexit(and_list: AndList) -> bool:
    """`set -e` ignores a failure on the left of `&&`, and in bash 3, the default of macOS, a failed `[[`."""
    return len(and_list) == 1 and and_list[0][-1].words[:1] != ("[[",)


def _is_set_command(pipeline: Pipeline) -> bool:
    """If a redirection fails, `set` does not run and the script continues."""
    return len(pipeline) == 1 and pipeline[0].words[:1] == ("set",) and not pipeline[0].has_redirect


def _apply_set_command(arguments: Sequence[str], options: set[str]) -> None:
    words = iter(arguments)
    for word in words:
        names = {next(words, "") if letter == "o" else _OPTION_LETTERS.get(letter, "") for letter in word[1:]}
        if word[0] not in "-+" or not names or not names <= _SET_OPTIONS:
            raise UnsupportedSyntaxError
        if word[0] == "-":
            options |= names
        else:
            options -= names


def _parse_shell_options(words: Sequence[str], start: int) -> tuple[frozenset[str], int]:
    """Returns the options of a shell invocation and the index of its operand.

    A shell with no operand, or with `-s`, reads its script from standard input, which is unsupported.
    """
    options: set[str] = set()
    remaining = enumerate(words[start:], start)
    for index, word in remaining:
        if not word.startswith(("-", "+")):
            return frozenset(options), index
        if word not in _STARTUP_FLAGS:
            names = {next(remaining, (0, ""))[1] if key == "o" else _INVOCATION_LETTERS.get(key) for key in word[1:]}
            if word[0] == "+" or not names or not names <= {*_INVOCATION_LETTERS.values(), "pipefail"}:
                break
            options.update(filter(None, names))
    raise UnsupportedSyntaxError


def _parse_literal(word: str) -> str | None:
    """Returns the value of `word` after quote removal, or None if it contains an expansion."""
    if _LITERAL_PART.sub("", word):
        return None
    return "".join(
        single_quoted + _DOUBLE_QUOTED_ESCAPE.sub(r"\1", double_quoted) + escaped.strip("\n") + unquoted
        for single_quoted, double_quoted, escaped, unquoted in _LITERAL_PART.findall(word)
    )
