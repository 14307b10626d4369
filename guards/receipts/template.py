"""Patterns of literal text and placeholders. Matching never backtracks, so it takes linear time for any pattern."""

import re
from dataclasses import dataclass
from typing import Self

_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
_ANY_TEXT = re.compile(r".*", re.DOTALL)
_PLACEHOLDER_PATTERNS = {
    "output": _ANY_TEXT,
    "stderr": _ANY_TEXT,
    "text": _ANY_TEXT,
    "line": re.compile(r"[^\n]*"),
    "number": re.compile(r"-?[0-9][0-9.]*"),
    "code": re.compile(r"-?[0-9]{1,10}"),
    "command": _ANY_TEXT,
}

Captures = dict[str, str]


@dataclass(frozen=True, slots=True)
class Template:
    literals: tuple[str, ...]
    placeholders: tuple[str, ...]
    """Each placeholder is between two literals; only the first and last literal may be empty."""

    @classmethod
    def parse(cls, source: object) -> Self:
        if not isinstance(source, str):
            raise ValueError("a pattern must be a string")
        segments = _PLACEHOLDER.split(source)
        literals, placeholders = tuple(segments[::2]), tuple(segments[1::2])
        for placeholder in placeholders:
            if placeholder not in _PLACEHOLDER_PATTERNS:
                raise ValueError(
                    f"{{{placeholder}}} is not one of {', '.join(f'{{{known}}}' for known in _PLACEHOLDER_PATTERNS)}"
                )
            if placeholder in ("output", "stderr", "code") and placeholders.count(placeholder) > 1:
                raise ValueError(f"{{{placeholder}}} may appear only once")
        if not all(literals[1:-1]):
            raise ValueError("two placeholders need text between them")
        return cls(literals, placeholders)

    def match(self, text: str, command: str = "") -> Captures | None:
        """Match the whole text from both ends inwards, so that `{output}` cannot forge the text around it."""
        literals, placeholders = self._substitute_command(command)
        if not placeholders:
            return {} if text == literals[0] else None
        middle = placeholders.index("output") if "output" in placeholders else len(placeholders) - 1
        head = _scan_literals(literals[: middle + 1], text)
        if head is None or not text.endswith(literals[-1]):
            return None
        rest = text[head[1] :]
        tail = _scan_literals([literal[::-1] for literal in literals[:middle:-1]], rest[::-1])
        if tail is None:
            return None
        values = [*head[0], rest[: len(rest) - tail[1]], *(value[::-1] for value in reversed(tail[0]))]
        return dict(zip(placeholders, values, strict=True)) if _are_valid_captures(placeholders, values) else None

    def strip_prefix(self, text: str) -> str | None:
        """Returns the rest of `text` after the pattern, or None if `text` does not start with it."""
        found = _scan_literals(list(self.literals), text)
        return text[found[1] :] if found and _are_valid_captures(list(self.placeholders), found[0]) else None

    def _substitute_command(self, command: str) -> tuple[list[str], list[str]]:
        literals, placeholders = [self.literals[0]], []
        for placeholder, literal in zip(self.placeholders, self.literals[1:], strict=True):
            if placeholder == "command":
                literals[-1] += command + literal
            else:
                placeholders.append(placeholder)
                literals.append(literal)
        return literals, placeholders


def _scan_literals(literals: list[str], text: str) -> tuple[list[str], int] | None:
    """The texts between the first occurrences of the literals, and where the last literal ends."""
    if not text.startswith(literals[0]):
        return None
    values, position = [], len(literals[0])
    for literal in literals[1:]:
        end = text.find(literal, position)
        if end < 0:
            return None
        values.append(text[position:end])
        position = end + len(literal)
    return values, position


def _are_valid_captures(placeholders: list[str], values: list[str]) -> bool:
    return all(
        _PLACEHOLDER_PATTERNS[placeholder].fullmatch(value)
        for placeholder, value in zip(placeholders, values, strict=True)
    )
