"""Parsing and rewriting one reply, as a state machine without I/O."""

import re
from abc import ABC, abstractmethod
from enum import Enum, auto
from functools import partial
from typing import Any

from guards import exact_json
from guards.cost.tokens import Usage
from guards.exact_json import Json
from guards.history.tools import PLAN_ARGUMENT
from guards.plans.extractor import PlanExtractor
from proxy.dialects import sse
from proxy.dialects.request import UNREADABLE, get_string

_parse_object = partial(exact_json.loads_object, allow_nan=True)
_PLAN_KEY = re.compile(rf'"{PLAN_ARGUMENT}\\*+"\s*+:'.encode())
_ARGUMENT_KEYS = ("arguments", "input", "args", "partial_json")
_PLAN_NAME = PLAN_ARGUMENT.encode()
_OPAQUE_KEYS = ("safeguard_results", "tools")
_PARSE_ERROR_MESSAGE = "Foregone could not parse a tool call in the provider's reply. Retry the request."
# The error shapes of all three dialects in one object.
_PARSE_ERROR = {
    "type": "error",
    "error": {"type": "api_error", "message": _PARSE_ERROR_MESSAGE},
    "message": _PARSE_ERROR_MESSAGE,
}


class Ending(Enum):
    MISSING = auto()
    COMPLETE = auto()
    CUT_SHORT = auto()
    """The turn ended early, as at the token limit, or has a stop reason, status or block that is not known."""
    ERROR = auto()


class Reply(ABC):
    """For a stream, call `feed` until `has_final_event` or the input ends, then `close`. Otherwise call `rewrite`."""

    def __init__(self, extractor: PlanExtractor) -> None:
        self.extractor = extractor
        self.usage: Usage | None = None
        self.state_id = ""
        """The id under which the provider may store the history up to this reply."""
        self.has_final_event = False
        """Whether the provider has sent its last event."""
        self._has_ended = False
        self._has_failed = False
        self._is_incomplete = False
        self._is_aborted = False
        self._framer = sse.Framer()
        self._is_fast_path_enabled = False
        self._output: list[bytes] = []
        self._final_events: list[bytes] = []
        """The events that end the turn. They are deferred until its plan is durable."""

    @property
    def ending(self) -> Ending:
        if self._has_failed:
            return Ending.ERROR
        if not self._has_ended:
            return Ending.MISSING
        return Ending.CUT_SHORT if self._is_incomplete else Ending.COMPLETE

    @property
    def is_finished(self) -> bool:
        return self._has_ended and not self._has_failed

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes that the harness may receive now."""
        if self._is_fast_path_enabled and self._handle_text_chunk(chunk):
            return chunk
        for event in self._framer.feed(chunk):
            self._dispatch_event(event)
        self._is_fast_path_enabled = self._can_forward_text() and self._framer.is_between_events
        output = b"".join(self._output)
        self._output.clear()
        return output

    def close(self) -> bytes:
        """Return the end of the turn. If the stream broke, everything that was buffered is discarded."""
        if not self.has_final_event:
            remainder = self._framer.flush()
            if self.ending is Ending.MISSING and _parse_object(remainder) is not None:
                return self.rewrite(remainder)  # An unstreamed reply without a content type.
            data = sse.extract_data(remainder)
            if data == b"[DONE]" or _parse_object(data) is not None:
                self._dispatch_event(remainder)
        try:
            if self.is_finished:
                self._flush_buffered()
        except UNREADABLE:
            self._has_ended, self._output, self._final_events = False, [], []
        output = b"".join(self._output + self._final_events)
        # One shared list: later events are no longer deferred.
        self._output = self._final_events = []
        return output

    def rewrite(self, body: bytes) -> bytes:
        reply = _parse_object(body.removeprefix(sse.BOM))
        if reply is None:
            return self._rewrite_non_json(body)
        original = exact_json.dumps(reply)
        try:
            self._rewrite_body(reply)
        except UNREADABLE:
            self._has_failed = True
        self._discard_plans(reply, body)
        rewritten = exact_json.dumps(reply)
        return body if rewritten == original else rewritten

    def _rewrite_non_json(self, body: bytes) -> bytes:
        """The body may be a stream under the wrong content type."""
        streamed = self.feed(body) + self.close()
        if self.ending is not Ending.MISSING:
            return streamed
        if not self._may_contain_plan(body):
            return body
        self._has_failed = True
        return exact_json.dumps(_PARSE_ERROR)

    def _can_forward_text(self) -> bool:
        is_ending = self._final_events or self.has_final_event or self._is_aborted
        return not (is_ending or self._has_open_call() or self.extractor.filters_text)

    def _handle_text_chunk(self, chunk: bytes) -> bool:
        """Most chunks are one text event. A decoder for that shape alone is several times faster."""
        if not chunk.endswith(sse.END):
            return False
        try:
            self.extractor.feed_text(self._decode_text_event(chunk.partition(b"data:")[2]))
        except ValueError, RecursionError:
            return False
        return True

    def _dispatch_event(self, event: bytes) -> None:
        if self._is_aborted:
            return
        raw, text = event + sse.END, sse.extract_data(event)
        if not self.has_final_event and self._handle_argument_event(text, raw):
            return
        data = _parse_object(text) if text.startswith(b"{") else None
        if self.has_final_event:
            if not self._may_contain_plan(raw):
                self._final_events.append(raw)
        elif data is not None:
            try:
                self._handle_event(data, raw)
            except UNREADABLE:
                self._handle_unreadable(raw)
        elif text.startswith(b"{") or (text != b"[DONE]" and _PLAN_KEY.search(raw)):
            self._handle_unreadable(raw)
        else:
            self._handle_non_object(text, raw)

    def _handle_argument_event(self, text: bytes, raw: bytes) -> bool:
        """Return True if a fast path has handled the event, as one that only continues a call's arguments."""
        return False

    def _handle_non_object(self, text: bytes, raw: bytes) -> None:
        """Handle a comment, or data that is not a JSON object."""
        (self._final_events if text and self._final_events else self._output).append(raw)

    def _handle_unreadable(self, raw: bytes) -> None:
        """Forwarding part of a call could expose its plan, and dropping it could change its command. So abort."""
        if self._may_contain_plan(raw):
            self._is_aborted = self._has_failed = True
            self._final_events = []
            self._output.append(sse.encode_named_event(_PARSE_ERROR))
        else:
            self._output.append(raw)

    def _may_contain_plan(self, raw: bytes) -> bool:
        is_mid_call = self._has_open_call() and not self.has_final_event
        return self.extractor.prompt is not None and (is_mid_call or _PLAN_KEY.search(raw) is not None)

    def _discard_plans(self, value: Any, raw: bytes) -> bool:
        """Remove, in place, the plan of every call that no handler has extracted. Return whether there was one.

        `raw` is the text that `value` was parsed from.
        """
        if self.extractor.prompt is None or not (_PLAN_NAME in raw or b"\\u00" in raw):
            return False
        has_changed, pending = False, [value]
        while pending:
            node = pending.pop()
            if isinstance(node, list):
                pending += node
            elif isinstance(node, dict) and not self._is_exempt(node):
                for key, member in node.items():
                    if key in _ARGUMENT_KEYS and isinstance(member, str | dict):
                        node[key] = self.extractor.discard_plan(get_string(node, "name"), member)
                        has_changed |= node[key] is not member
                    elif key not in _OPAQUE_KEYS:
                        pending.append(member)
        self._is_incomplete |= has_changed
        return has_changed

    def _sanitize_event(self, data: Json, raw: bytes) -> bytes:
        """Return `raw`, or the event without its plans if it has any."""
        return sse.encode_named_event(data) if self._discard_plans(data, raw) else raw

    def _forward_error(self, data: Json, raw: bytes) -> None:
        """Forward an error that came under status 200, and discard everything that was buffered."""
        self._has_failed, self._final_events = True, []
        self._output.append(self._sanitize_event(data, raw))

    def _end_turn(self, *, is_complete: bool = True) -> None:
        self._has_ended = True
        self._is_incomplete |= not is_complete

    @abstractmethod
    def encode_keep_alive(self) -> bytes:
        """Return an event that adds nothing to the reply. Idle timers count events, and a comment is not one."""

    @abstractmethod
    def _has_open_call(self) -> bool: ...

    @abstractmethod
    def _is_exempt(self, node: Json) -> bool:
        """Whether `node` is a call whose arguments never hold a plan: freeform, or run by the provider."""

    @abstractmethod
    def _decode_text_event(self, data: bytes) -> str:
        """Return the text of an event that has only text or reasoning. Raise ValueError for any other event."""

    @abstractmethod
    def _handle_event(self, data: Json, raw: bytes) -> None: ...

    @abstractmethod
    def _flush_buffered(self) -> None: ...

    @abstractmethod
    def _rewrite_body(self, reply: Json) -> None: ...
