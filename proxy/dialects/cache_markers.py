"""Reading and placing cache markers. Only the end of a history is marked, which the prefix cache never holds."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from guards.exact_json import Json
from guards.history.entries import Part, Result
from guards.history.exchanges import History, list_results
from guards.view.breakpoints import LOOKBACK_BLOCK_COUNT
from proxy.dialects.content import write_parts

CACHE_CONTROL = "cache_control"
DEFAULT_MARKER: Json = {CACHE_CONTROL: {"type": "ephemeral"}}

_MARKER_KEYS = (CACHE_CONTROL, "prompt_cache_breakpoint")
_CHILD_KEYS = ("content", "output", "tool_calls")
_MAX_DEPTH = 8
_MARKABLE_TYPES = ("image", "input_image", "image_url", "document", "tool_use", "tool_result")
# A quote inside a JSON string is escaped, so text cannot match.
_ENCODED_MARKER = re.compile(rb'"cache_control"\s*:\s*\{')

Position = tuple[int, int]
"""The index of an item, and of a block in it."""


def count_encoded_markers(body: bytes) -> int:
    """Return an upper bound: a tool's schema or arguments may have a property of the same name."""
    offset = body.find(b'"cache_control"')
    return 0 if offset < 0 else len(_ENCODED_MARKER.findall(body, offset))


def list_markers(value: Any, depth: int = _MAX_DEPTH) -> list[Json]:
    """Return the markers on messages or blocks and on their parts and calls, in order, each as `{key: value}`."""
    if not depth or not isinstance(value, list | dict):
        return []
    if isinstance(value, list):
        return [marker for member in value for marker in list_markers(member, depth - 1)]
    nested = [marker for key in _CHILD_KEYS if key in value for marker in list_markers(value[key], depth - 1)]
    return nested + list_own_markers(value)


def list_own_markers(parent: Json) -> list[Json]:
    return [{key: parent[key]} for key in _MARKER_KEYS if parent.get(key)]


def list_folded_objects(result: Result) -> list[Any]:
    """Return the wire objects of a result and of the entries that were folded into it."""
    return [entry.wire for entry in (result, *result.absorbed)]


def list_displaced_markers(history: History) -> list[Json]:
    """Return the markers that the newest edited results cannot hold: each keeps only its last one."""
    edited = (each for each in list_results(history[-2:]) if each.source and each.parts is not each.source.parts)
    return [marker for result in edited for marker in list_markers(list_folded_objects(result))[:-1]]


def strip_markers(parts: list[Part]) -> list[Part]:
    return [
        part if isinstance(part, str) else {key: part[key] for key in part if key not in _MARKER_KEYS} for part in parts
    ]


def write_marked_parts(
    parts: list[Part], original: Any, markers: list[Json], text_type: str = "text"
) -> str | list[Json]:
    """Like `write_parts`, with the last of `markers` on the last part and no other marker."""
    content = write_parts(strip_markers(parts), [] if markers else original, text_type)
    return [*content[:-1], content[-1] | markers[-1]] if markers and isinstance(content, list) and content else content


def _is_long_lived(marker: Json) -> bool:
    control = marker.get(CACHE_CONTROL)
    return isinstance(control, dict) and control.get("ttl") == "1h"


def is_markable(block: Any) -> bool:
    """Providers reject a marker on thinking and on empty text."""
    if not isinstance(block, dict):
        return False
    kind = block.get("type")
    return bool(block.get("text")) if kind in ("text", "input_text") else kind in _MARKABLE_TYPES


class HistoryTail:
    """The blocks that a request adds to the one before it, and the last markable block of that one."""

    def __init__(self, body: Json, history_key: str, turn_count: int) -> None:
        """`turn_count` is the number of assistant turns that the request adds: one, and each unfolded step."""
        self.items: list[Json] = body[history_key]
        self._text_type = "input_text" if history_key == "input" else "text"
        self._automatic_markers = list_own_markers(body)
        start = _find_turn_start(self.items, turn_count)
        self._added = list(self._iter_positions(range(start, len(self.items))))
        self._previous = list(self._iter_positions(range(max(0, start - 1), start)))[-1:]

    def list_markers(self) -> list[Json]:
        positions = self._previous + self._added
        return [marker for each in positions for marker in self._get_markers(each)] + self._automatic_markers

    def measure_lookback(self) -> int | None:
        """Return how many blocks lie between the previous request's end and the nearest marker after it, if any."""
        for distance, position in enumerate(self._previous + self._added, 1 - len(self._previous)):
            if self._get_markers(position):
                return distance
        return len(self._added) if self._automatic_markers else None

    def add_markers(self, displaced: list[Json], free_count: int, marks_turns: bool) -> None:
        """Place each of `displaced`, and up to `free_count` new markers where the cache needs them."""
        markable = [each for each in self._added if self._is_markable(each, marks_turns)]
        previous = [each for each in self._previous if self._is_markable(each, marks_turns)]
        # A marker on the turn's first block finds the previous entry wherever that ended.
        bridge = markable[:1] if marks_turns else previous
        pending = list(displaced)
        for position in [*markable[-1:], *bridge, *previous, *reversed(markable)]:
            is_end = position in markable[-1:]
            if self._get_markers(position) or (is_end and self._automatic_markers):
                continue
            if pending:
                self._set_marker(position, pending.pop(0))
            elif free_count and (is_end or (position in bridge and self._is_out_of_reach())):
                self._set_marker(position, DEFAULT_MARKER)
                free_count -= 1

    def _is_out_of_reach(self) -> bool:
        return (self.measure_lookback() or 0) >= LOOKBACK_BLOCK_COUNT

    def _set_marker(self, position: Position, marker: Json) -> None:
        """1 h markers must precede 5 min ones, so a marker that would break the order copies its neighbour."""
        positions = self._previous + self._added
        before = [each for other in positions if other < position for each in self._get_markers(other)]
        after = self.list_markers()[len(before) :]
        if after and _is_long_lived(after[0]):
            marker = after[0]
        elif before and (not _is_long_lived(before[-1]) or (marker is DEFAULT_MARKER and not after)):
            marker = before[-1]
        item_index, block_index = position
        item, blocks = self.items[item_index], list(self._list_blocks(item_index))
        blocks[block_index] = blocks[block_index] | marker
        self.items = [*self.items[:item_index], item | {_get_content_key(item): blocks}, *self.items[item_index + 1 :]]

    def _iter_positions(self, item_indexes: Iterable[int]) -> Iterator[Position]:
        for item_index in item_indexes:
            yield from ((item_index, block_index) for block_index in range(len(self._list_blocks(item_index))))

    def _list_blocks(self, item_index: int) -> list[Any]:
        item = self.items[item_index]
        content = item.get(_get_content_key(item))
        if isinstance(content, str):
            return [{"type": self._text_type, "text": content}]
        return content if isinstance(content, list) else []

    def _get_markers(self, position: Position) -> list[Json]:
        item_index, block_index = position
        blocks = self._list_blocks(item_index)
        on_item = list_own_markers(self.items[item_index]) if block_index == len(blocks) - 1 else []
        return list_markers(blocks[block_index]) + on_item

    def _is_markable(self, position: Position, marks_turns: bool) -> bool:
        item_index, block_index = position
        item = self.items[item_index]
        has_markable_role = marks_turns if _is_from_assistant(item) else item.get("role") in ("user", "tool", None)
        return has_markable_role and is_markable(self._list_blocks(item_index)[block_index])


def _get_content_key(item: Json) -> str:
    return "output" if "output" in item else "content"


def _is_from_assistant(item: Json) -> bool:
    """In Responses, calls and reasoning are items without a role."""
    return item["role"] == "assistant" if "role" in item else "type" in item and "output" not in item


def _find_turn_start(items: list[Json], turn_count: int) -> int:
    """Return the index of the first item of the last `turn_count` runs of the assistant's items."""
    index = len(items)
    for _ in range(turn_count):
        while index and not _is_from_assistant(items[index - 1]):
            index -= 1
        while index and _is_from_assistant(items[index - 1]):
            index -= 1
    return index
