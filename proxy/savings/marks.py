"""The heuristic that marks turns as plannable if the log has no `plannable` field.

A turn is marked if it makes calls directly after tool results, and either

- each of its calls repeats an earlier call exactly, or
- the previous turn only edited files and succeeded, and this turn uses no identifier that first occurs in its results.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

from guards.receipts.profile import Profile
from proxy.savings.recording import Action, RecordedTurn, Recording

_NEW_TEXT_ARGUMENTS = (
    "content",
    "edits",
    "file_text",
    "new",
    "new_str",
    "new_string",
    "new_text",
    "newString",
    "newText",
)
_SHELL_EDIT = re.compile(r"(?:cd \S+ && )?(?:sed -i|git apply|patch |tee |(?:cat|echo|printf)\b[^|\n>]*>)")
_IDENTIFIER = re.compile(r"[A-Za-z_]\w{3,}")


def mark_plannable_turns(recording: Recording, profile: Profile) -> None:
    previous_calls: set[tuple[str, str]] = set()
    known_identifiers: set[str] = set()
    for index, (previous, turn) in enumerate(pairwise(recording.turns)):
        previous_calls.update(map(_get_call_key, previous.actions))
        texts = [previous.text, *(message.text for message in previous.preceding_messages)]
        known_identifiers |= _extract_identifiers([*texts, *(str(each.call.arguments) for each in previous.actions)])
        new_identifiers = _extract_identifiers(action.output or "" for action in previous.actions) - known_identifiers
        follows_results = previous.actions and turn.parent_index == index
        if turn.actions and follows_results and all(map(profile.is_reminder, turn.preceding_messages)):
            is_repeat = previous_calls.issuperset(map(_get_call_key, turn.actions))
            turn.is_plannable = is_repeat or _is_independent_of_edits(previous, turn, new_identifiers)
        known_identifiers |= new_identifiers


def _is_independent_of_edits(previous: RecordedTurn, turn: RecordedTurn, new_identifiers: set[str]) -> bool:
    is_after_edits = all(_is_edit(action) and not action.exit_code for action in previous.actions)
    arguments = (str(action.call.arguments) for action in turn.actions)
    return is_after_edits and new_identifiers.isdisjoint(_extract_identifiers(arguments))


def _is_edit(action: Action) -> bool:
    if action.call.tool == "apply_patch":
        return True
    arguments = action.call.arguments
    if not isinstance(arguments, dict) or arguments.get("command") == "view":
        return False
    command = arguments.get("command") or arguments.get("cmd")
    return any(map(arguments.get, _NEW_TEXT_ARGUMENTS)) or bool(_SHELL_EDIT.match(str(command)))


def _get_call_key(action: Action) -> tuple[str, str]:
    return action.call.tool, str(action.call.written)


def _extract_identifiers(texts: Iterable[str]) -> set[str]:
    return set(_IDENTIFIER.findall(" ".join(texts)))
