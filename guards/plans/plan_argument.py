"""The argument channel: removing `then` from a call's JSON text, whether it is complete, streaming or invalid."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from guards import exact_json
from guards.history.tools import PLAN_ARGUMENT

_PLAN_NAME = "".join(rf"(?:{letter}|\\u(?i:{ord(letter):04x}))" for letter in PLAN_ARGUMENT)
# Inside a string the quotes would be escaped, so a match is a key, even where invalid JSON precedes it.
_PLAN_KEY = re.compile(rf'[,{{]\s*+"{_PLAN_NAME}"\s*+:')
_PARTIAL_PLAN_KEY_OR_END = re.compile(rf'(?:[,{{]\s*+(?:"[{PLAN_ARGUMENT}\\u0-9a-fA-F]{{0,24}}+(?:"\s*+)?)?|}}\s*+)\Z')
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_KEY = re.compile(rf"\s*+({_STRING})\s*+:")
_STRUCTURAL_CHARACTER = re.compile(r'["\\\[\]{},]')
# What a truncated member may lack: nothing, a value, a key, or the end of `true`, `false` or `null`.
_VALUE_ENDS = ("", "0", ":0", '"":0', "e", "ue", "rue", "se", "lse", "alse", "l", "ll", "ull")
# An undecided tail is scanned again with each fragment, so this limit keeps the total time linear.
_MAX_TAIL_LENGTH = 1024


class _DelimiterScanner:
    """Finds the commas and the closing brace of an object, in consecutive fragments of the text after its `{`."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._escaped_index = -1

    def find_delimiters(self, text: str) -> Iterator[int]:
        for match in _STRUCTURAL_CHARACTER.finditer(text):
            index, character = match.start(), match[0]
            if index == self._escaped_index:
                continue
            if character == "\\":
                self._escaped_index = index + 1
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                continue
            elif character in "[{":
                self._depth += 1
            elif self._depth == 0:
                yield index
            elif character != ",":
                self._depth -= 1
        self._escaped_index -= len(text)


def _iterate_members(text: str) -> Iterator[str]:
    """Yield the text of each member of the object in `text`, and then whatever follows the last delimiter."""
    body, start = text.partition("{")[2], 0
    for end in _DelimiterScanner().find_delimiters(body):
        yield body[start:end]
        start = end + 1
    yield body[start:]


def _read_key(member: str) -> str | None:
    match = _KEY.match(member)
    decoded = exact_json.loads_object(f"{{{match[1]}:0}}") if match else None
    return next(iter(decoded)) if decoded else None


def remove_plan(text: str) -> str:
    """Remove every top-level `then` from a valid JSON object, and change no other character."""
    *members, trailing_space = _iterate_members(text)
    own_members = [member for member in members if _read_key(member) != PLAN_ARGUMENT]
    return text.partition("{")[0] + "{" + ",".join(own_members) + "}" + trailing_space


def split_at_plan(text: str) -> tuple[str, str] | None:
    """Return the text before the first `then` key and all text after it, or None if there is no such key."""
    key = _PLAN_KEY.search(text)
    return (text[: key.start() + 1].removesuffix(","), text[key.end() :]) if key else None


def recover_arguments(prefix: str, plan: str, argument_names: Collection[str]) -> str:
    """Return the call's own arguments from invalid JSON. They are closed only if nothing but the plan is missing."""
    if any(f'"{name}"' in plan and f'"{name}"' not in prefix for name in argument_names):
        # Harnesses repair invalid JSON, and would run the call without an argument that may be its own.
        return "{"
    is_plan_closed = "".join(plan.split()).rstrip("}").endswith("]")
    return prefix + "}" if is_plan_closed else prefix


def _complete_last_member(emitted: str) -> str:
    """Return text that completes the last member of the truncated object `emitted`, with an arbitrary value."""
    string_end, brackets = "", []
    for token in re.findall(rf'{_STRING}|".*|[\[\]{{}}]', emitted.partition("{")[2], re.DOTALL):
        if token in ("[", "{"):
            brackets.append("]" if token == "[" else "}")
        elif token in ("]", "}"):
            del brackets[-1:]
        elif not re.fullmatch(_STRING, token, re.DOTALL):
            string_end = 'bbbb"'  # The letter completes any partial escape: `\b`, or the digits of `\u`.
    suffixes = [string_end + value_end + "".join(reversed(brackets)) for value_end in _VALUE_ENDS]
    return next((suffix for suffix in suffixes if exact_json.loads_object(emitted + suffix + "}")), suffixes[0])


def _build_invalid_suffix(emitted: str) -> str:
    """Return text that leaves `emitted` unclosed and, for a harness that repairs JSON, resets its members to null."""
    completion = _complete_last_member(emitted)
    keys = filter(None, map(_read_key, _iterate_members(emitted + completion)))
    return completion + "".join(f",{exact_json.dumps_text(key)}:null" for key in keys)


class ArgumentFilter:
    """Forwards a call's argument text as it streams, except for `then` and the closing brace.

    Withholding the brace keeps a harness from running a call before `finish` has confirmed it. Whenever the text is
    ambiguous, the filter buffers all that follows, and `finish` emits what belongs to the call.
    """

    def __init__(self, argument_names: Collection[str], is_plan: Callable[[Any], bool] | None) -> None:
        """`is_plan` tests the value of `then`. If it is None, the call cannot have a plan and nothing is buffered."""
        self._argument_names = argument_names
        self._is_plan = is_plan
        self._received: list[str] = []
        self._emitted: list[str] = []
        self._tail = ""
        self._plan: list[str] = []
        self._own_arguments: exact_json.Json | None = None
        """The members before the plan, once its key has been found."""
        self._scanner = _DelimiterScanner()
        self._state: Callable[[str], str] = self._scan_arguments if is_plan else self._emit

    @property
    def received(self) -> str:
        return "".join(self._received)

    def feed(self, fragment: str) -> str:
        """Return the text that the harness may receive now."""
        self._received.append(fragment)
        start = len(self._emitted)
        while fragment:
            fragment = self._state(fragment)
        return "".join(self._emitted[start:])

    def finish(self, arguments: str) -> tuple[str, str]:
        """Given the call's `arguments` without the plan, return the last fragment and the complete emitted text."""
        emitted = "".join(self._emitted)
        if not arguments.startswith(emitted):
            arguments = emitted + _build_invalid_suffix(emitted)
        return arguments[len(emitted) :], arguments

    # Each state consumes text, and returns the part that it leaves for the next state.

    def _emit(self, text: str) -> str:
        self._emitted.append(text)
        return ""

    def _buffer_until_finish(self, text: str) -> str:
        self._state = self._buffer_until_finish
        return ""

    def _scan_arguments(self, text: str) -> str:
        text = self._tail + text
        if key := _PLAN_KEY.search(text):
            self._emit(text[: key.start() + 1].removesuffix(","))
            return self._start_plan(text[key.end() :])
        tail = _PARTIAL_PLAN_KEY_OR_END.search(text)
        self._tail = tail[0] if tail else ""
        self._emit(text.removesuffix(self._tail))
        return self._buffer_until_finish(text) if len(self._tail) > _MAX_TAIL_LENGTH else ""

    def _start_plan(self, text: str) -> str:
        is_first_key = self._own_arguments is None
        self._own_arguments = exact_json.loads_object("".join(self._emitted) + "}")
        if not is_first_key or self._own_arguments is None:
            return self._buffer_until_finish(text)  # The key is repeated, nested, or follows invalid JSON.
        self._tail, self._state = "", self._scan_plan
        return text

    def _scan_plan(self, text: str) -> str:
        end = next(self._scanner.find_delimiters(text), None)
        self._plan.append(text[:end])
        if end is None:
            return ""
        wrapper_object = exact_json.loads_object('{"plan":' + "".join(self._plan) + "}") if text[end] == "," else None
        if wrapper_object is None or not (self._is_plan and self._is_plan(wrapper_object["plan"])):
            return self._buffer_until_finish(text)
        self._state = self._scan_next_key
        return text[end + 1 :]

    def _scan_next_key(self, text: str) -> str:
        """A surplus bracket can end the plan early, so resume only at a new argument that the tool declares."""
        text = self._tail + text
        key = _read_key(text)
        if key is None and len(text) <= _MAX_TAIL_LENGTH:
            self._tail = text
            return ""
        if key not in self._argument_names or key in (self._own_arguments or {}):
            return self._buffer_until_finish(text)
        self._emit("," if self._own_arguments else "")
        self._tail, self._state = "", self._scan_arguments
        return text
