"""The text channel: finding a plan's tag in text as it streams, without buffering anything else."""

import re
from collections.abc import Callable, Iterable

NAME = "CHISEL_PLAN"
OPEN = f"<{NAME}>"
CLOSE = f"</{NAME}>"

_MAX_BUFFERED_SPACE = 64
# Each tag costs a scan of its whole line, so the search stops after this many.
_MAX_TAG_COUNT = 64
_FENCE = re.compile(r"[ \t>]*(?:(?:[-*+]|\d{1,9}[.)]) +)?(`{3,}|~{3,})")
_NON_LETTERS = re.compile(r"\\+(?:u[0-9a-fA-F]{4}|[nrt])?|&#?\w{2,6};|[^A-Za-z]")


class _QuotationTracker:
    """Tracks the emitted text, to tell whether its end lies inside a quotation."""

    def __init__(self) -> None:
        self._line: list[str] = []
        self._fence: str | None = None
        self._is_in_reasoning = False

    def feed(self, text: str) -> None:
        self._line.append(text)
        if "\n" not in text:
            return
        *finished, unfinished = "".join(self._line).split("\n")
        self._line = [unfinished]
        for line in finished:
            self._is_in_reasoning = self._is_reasoning_after(line)
            self._fence = self._get_fence_after(line)

    def is_quoted(self, space: str) -> bool:
        """Whether text that follows the whitespace `space` would be code, a block quote or inline reasoning."""
        *finished, line = ("".join(self._line) + space).split("\n")
        last = finished[0] if finished else line
        return (
            self._get_fence_after(last) is not None
            or self._is_reasoning_after(last)
            or line.count("`") % 2 == 1
            or line.lstrip().startswith(">")
            or line.startswith(("    ", "\t"))
        )

    def _is_reasoning_after(self, line: str) -> bool:
        opened, closed = line.rfind("<think"), line.rfind("</think")
        return self._is_in_reasoning if opened == closed else opened > closed

    def _get_fence_after(self, line: str) -> str | None:
        found = _FENCE.match(line)
        if found is None:
            return self._fence
        if self._fence is None:
            return None if "`" in line[found.end() :] else found[1]
        closes = found[1].startswith(self._fence) and not line[found.end() :].strip()
        return None if closes else self._fence


class TagFilter:
    """Forwards text, but buffers an unquoted tag and its surrounding whitespace while they may end the text."""

    def __init__(self) -> None:
        self._quotations = _QuotationTracker()
        self._buffer: list[str] = []
        self._output: list[str] = []
        self._tail = ""
        self._tag_count = 0
        self._state: Callable[[str], str] = self._scan_text

    @property
    def tag(self) -> str | None:
        """The buffered text, if it is a complete tag."""
        return "".join(self._buffer) if self._state == self._scan_trailing_space else None

    def feed(self, text: str) -> str:
        while text:
            text = self._state(text)
        output, self._output = "".join(self._output), []
        return output

    def flush(self) -> str:
        """Return all buffered text, which is not a plan."""
        self._emit_buffer()
        return self.feed("")

    # Each state consumes text, and returns the part that it leaves for the next state.

    def _scan_text(self, text: str) -> str:
        if self._tag_count == _MAX_TAG_COUNT:
            self._output.append(text)
            return ""
        text, self._buffer = "".join(self._buffer) + text, []
        found = text.find(OPEN)
        start = found if found >= 0 else _find_partial_tag(text)
        visible_end = max(len(text[:start].rstrip()), start - _MAX_BUFFERED_SPACE)
        self._emit(text[:visible_end])
        if found < 0:
            self._buffer = [text[visible_end:]]
            return ""
        end = found + len(OPEN)
        self._tag_count += 1
        if self._quotations.is_quoted(text[visible_end:found]):
            self._emit(text[visible_end:end])
        else:
            self._buffer, self._tail, self._state = [text[visible_end:end]], "", self._scan_tag
        return text[end:]

    def _scan_tag(self, text: str) -> str:
        window = self._tail + text
        found = window.find(CLOSE)
        consumed = len(text) if found < 0 else found + len(CLOSE) - len(self._tail)
        self._buffer.append(text[:consumed])
        self._tail = window[-len(CLOSE) :]
        if found >= 0:
            self._state = self._scan_trailing_space
        return text[consumed:]

    def _scan_trailing_space(self, text: str) -> str:
        if text.isspace():
            self._buffer.append(text)
            return ""
        self._emit_buffer()
        return text

    def _emit_buffer(self) -> None:
        self._emit("".join(self._buffer))
        self._buffer, self._state = [], self._scan_text

    def _emit(self, text: str) -> None:
        self._quotations.feed(text)
        self._output.append(text)


def _find_partial_tag(text: str) -> int:
    start = text.rfind("<", -len(OPEN))
    return start if start >= 0 and OPEN.startswith(text[start:]) else len(text)


def get_content(tag: str) -> str:
    return tag.strip()[len(OPEN) : -len(CLOSE)]


def is_quoted_from(tag: str, texts: Iterable[str]) -> bool:
    """Compare only letters, so that escapes, line numbers and spacing in a tool's output cannot hide the copy."""
    letters = _NON_LETTERS.sub("", tag)
    return any(letters in _NON_LETTERS.sub("", text) for text in texts)
