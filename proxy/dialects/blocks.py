"""The text channel in dialects whose replies are numbered blocks: Messages and Responses.

Whether a tag is a plan is known only at the end of the turn, and blocks must arrive in order. So a block that ends in
a tag stays open, and later blocks are deferred. A block with nothing but the tag never opens, because providers reject
an empty block when the harness sends it back.
"""

from abc import abstractmethod
from dataclasses import dataclass, field

from guards.exact_json import Json
from guards.plans.extractor import PlanExtractor
from proxy.dialects import sse
from proxy.dialects.reply import Reply


@dataclass
class TextBlock:
    index: int
    start_events: list[Json] = field(default_factory=list)
    stop_events: list[Json] = field(default_factory=list)
    last_delta: Json | None = None
    has_emitted_text: bool = False


class BlockReply(Reply):
    index_key: str

    def __init__(self, extractor: PlanExtractor) -> None:
        super().__init__(extractor)
        self._text_block: TextBlock | None = None
        self._deferred_events: list[Json] = []

    @abstractmethod
    def _replace_delta_text(self, delta: Json, text: str) -> Json:
        """Return a copy of the text delta event `delta` that carries `text`."""

    @abstractmethod
    def _remove_tag(self, stop_event: Json, tag: str) -> None:
        """Remove `tag` from an event that repeats the block's text."""

    @abstractmethod
    def _get_tag_position(self, block: TextBlock) -> Json:
        """Return what is needed to restore a block that held nothing but the tag."""

    @property
    def _is_deferring(self) -> bool:
        return bool(self._text_block and self._text_block.stop_events)

    def _emit(self, data: Json, raw: bytes | None = None) -> None:
        if self._is_deferring:
            self._deferred_events.append(data)
        else:
            self._output.append(raw or sse.encode_named_event(data))

    def _open_text(self, index: int, *start_events: Json) -> TextBlock:
        self._flush_text()
        self._text_block = TextBlock(index, list(start_events))
        return self._text_block

    def _add_text(self, block: TextBlock, text: str, delta: Json | None) -> None:
        """`delta` is None if the provider sent the text only in the block's stop events."""
        block.last_delta = delta
        self._emit_text(block, self.extractor.feed_text(text))

    def _close_text(self, block: TextBlock, stop_event: Json) -> None:
        block.stop_events.append(stop_event)
        if not self.extractor.has_buffered_tag:
            self._flush_text()

    def _emit_text(self, block: TextBlock, text: str) -> None:
        if text:
            block.has_emitted_text = True
            deltas = [self._replace_delta_text(block.last_delta, text)] if block.last_delta else []
            self._output += map(sse.encode_named_event, block.start_events + deltas)
            block.start_events = []

    def _flush_text(self) -> None:
        """End the current text block as ordinary text."""
        if block := self._text_block:
            self._emit_text(block, self.extractor.flush_text())
            self._end_text(block.start_events + block.stop_events)

    def _end_last_text(self) -> str | None:
        """End the last text block, now that all calls are known. Return its tag if that is a plan."""
        block = self._text_block
        if block is None:
            return None
        tag = self.extractor.extract_tag(None if block.has_emitted_text else self._get_tag_position(block))
        if tag is None:
            self._flush_text()
        elif block.has_emitted_text:
            for stop_event in block.stop_events:
                self._remove_tag(stop_event, tag)
            self._end_text(block.stop_events)
        else:
            for event in self._deferred_events:
                if isinstance(index := event.get(self.index_key), int) and index > block.index:
                    event[self.index_key] = index - 1
            self._end_text([])
        return tag

    def _end_text(self, events: list[Json]) -> None:
        self._output += map(sse.encode_named_event, events + self._deferred_events)
        self._text_block, self._deferred_events = None, []
