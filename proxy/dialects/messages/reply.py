"""Anthropic Messages replies. A call's input streams through, and is completed when its block stops."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Call
from guards.plans.extractor import PlanExtractor
from guards.plans.plan_argument import ArgumentFilter
from proxy.dialects import sse
from proxy.dialects.blocks import BlockReply, TextBlock
from proxy.dialects.content import is_text
from proxy.dialects.messages.request import get_signature, is_server_tool_result
from proxy.dialects.request import get_index, get_object, get_objects, get_string
from proxy.dialects.usage import read_messages_usage, select_count

# None: some gateways send no reason. The end of their stream or body is then the only signal.
_COMPLETE_STOP_REASONS = ("end_turn", "tool_use", "stop_sequence", None)
_SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_KNOWN_BLOCK_TYPES = (
    *("text", "thinking", "redacted_thinking", "tool_use", "compaction", "container_upload", "mcp_tool_listing"),
    *_SERVER_CALL_TYPES,
)


@dataclass
class _OpenCall:
    id: str | None
    """None for a block of unknown type. Its plan is discarded, and it is not part of the turn."""
    tool_name: str
    initial_input: Json
    argument_filter: ArgumentFilter


class _TextDelta(msgspec.Struct):
    type: Literal["text_delta", "thinking_delta"]
    text: str = ""
    partial_json: None = None


class _TextEvent(msgspec.Struct):
    type: Literal["content_block_delta"]
    delta: _TextDelta


_decode_text_event = exact_json.create_decoder(_TextEvent)


def _build_input_delta(index: int, text: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", "partial_json": text}}


class MessagesReply(BlockReply):
    index_key = "index"

    def __init__(self, extractor: PlanExtractor) -> None:
        super().__init__(extractor)
        self._open_calls: dict[int, _OpenCall] = {}
        self._server_call_indexes: set[int] = set()
        self._last_call_index = 0
        self._reported_usage: Json = {}

    def encode_keep_alive(self) -> bytes:
        """Prefer an empty delta, because SDKs drop `ping` before the harness's timer sees it."""
        block = self._text_block
        if self._open_calls and not self._is_deferring:
            return sse.encode_named_event(_build_input_delta(next(reversed(self._open_calls)), ""))
        if block and block.has_emitted_text and block.last_delta:
            return sse.encode_named_event(self._replace_delta_text(block.last_delta, ""))
        return sse.encode_named_event({"type": "ping"})

    def _has_open_call(self) -> bool:
        return bool(self._open_calls)

    def _is_exempt(self, node: Json) -> bool:
        return node.get("type") in _SERVER_CALL_TYPES or is_server_tool_result(node)

    def _decode_text_event(self, data: bytes) -> str:
        return _decode_text_event(data).delta.text

    def _handle_event(self, data: Json, raw: bytes) -> None:
        match data.get("type"):
            case "content_block_delta":
                self._handle_block_delta(data, raw)
            case "content_block_start":
                self._handle_block_start(data, raw)
            case "content_block_stop":
                self._handle_block_stop(data, raw)
            case "message_start":
                self._handle_message_start(data, raw)
            case "message_delta":
                self._update_usage(data)
                if stop_reason := get_object(data, "delta").get("stop_reason"):
                    self._end_turn(is_complete=stop_reason in _COMPLETE_STOP_REASONS)
                self._final_events.append(self._sanitize_event(data, raw))
            case "message_stop":
                self._end_turn()
                self._final_events.append(self._sanitize_event(data, raw))
                self.has_final_event = True
            case "error":
                self._forward_error(data, raw)
            case _:
                self._output.append(self._sanitize_event(data, raw))

    def _handle_message_start(self, data: Json, raw: bytes) -> None:
        message = get_object(data, "message")
        self.state_id = get_string(message, "id")
        self._update_usage(message)
        self._is_incomplete |= message.get("stop_reason") not in _COMPLETE_STOP_REASONS
        blocks = get_objects(message, "content")
        for block in blocks:
            self._handle_complete_block(block)
        self._emit(data, None if self._discard_plans(data, raw) or blocks else raw)

    def _handle_complete_block(self, block: Json) -> None:
        self._check_block(block)
        if block.get("type") == "tool_use":
            block["id"] = self.extractor.map_call_id(get_string(block, "id"))
            block["input"] = self.extractor.extract_call(Call(block["id"], get_string(block, "name"), block["input"]))

    def _check_block(self, block: Json) -> None:
        self.extractor.signature = get_signature(block) or self.extractor.signature
        if is_server_tool_result(block):
            self.extractor.add_server_tool_result(block)
        elif block.get("type") not in _KNOWN_BLOCK_TYPES:
            self._is_incomplete = True

    def _handle_block_start(self, data: Json, raw: bytes) -> None:
        index, block = get_index(data, "index"), data["content_block"]
        self._check_block(block)
        self._server_call_indexes.discard(index)
        if index in self._open_calls:
            self._finish_call(index)
        if block.get("type") == "tool_use":
            call_id = self.extractor.map_call_id(get_string(block, "id"))
            self._open_call(index, call_id, get_string(block, "name"), get_object(block, "input"))
            self._last_call_index = index
            self._emit(data | {"content_block": block | {"id": call_id, "input": {}}})
        elif is_text(block) and self.extractor.filters_text:
            text_block = self._open_text(index, data | {"content_block": block | {"text": ""}})
            delta = {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta"}}
            self._add_text(text_block, block["text"], delta)
        else:
            if block.get("type") in _SERVER_CALL_TYPES:
                self._server_call_indexes.add(index)
            self.extractor.feed_text(get_string(block, "text"))
            self._emit(data, self._sanitize_event(data, raw))

    def _handle_block_delta(self, data: Json, raw: bytes) -> None:
        index, delta, block = get_index(data, "index"), data["delta"], self._text_block
        text, fragment = delta.get("text"), delta.get("partial_json")
        self.extractor.signature = get_string(delta, "signature") or self.extractor.signature
        if fragment and index not in self._open_calls and index not in self._server_call_indexes:
            self._is_incomplete = True
            self._open_call(index, None, "", {})
        if call := self._open_calls.get(index):
            if visible := call.argument_filter.feed(exact_json.to_text(fragment or "")):
                self._emit(_build_input_delta(index, visible))
        elif block is None or block.index != index:
            if isinstance(text, str) and not self.extractor.filters_text:
                self.extractor.feed_text(text)
            self._emit(data, raw if fragment else self._sanitize_event(data, raw))
        elif isinstance(text, str):
            self._add_text(block, text, data)
        elif block.start_events:
            block.start_events.append(data)
        else:
            self._emit(data, raw)

    def _handle_block_stop(self, data: Json, raw: bytes) -> None:
        index, raw = get_index(data, "index"), self._sanitize_event(data, raw)
        if index in self._open_calls:
            self._finish_call(index)
        elif self._text_block and self._text_block.index == index:
            self._close_text(self._text_block, data)
            return
        self._emit(data, raw)

    def _open_call(self, index: int, call_id: str | None, tool_name: str, initial_input: Json) -> None:
        argument_filter = self.extractor.create_argument_filter(tool_name)
        self._open_calls[index] = _OpenCall(call_id, tool_name, initial_input, argument_filter)

    def _finish_call(self, index: int) -> None:
        call = self._open_calls.pop(index)
        arguments = call.argument_filter.received or exact_json.dumps_text(call.initial_input)
        if call.id is None:
            visible = exact_json.to_text(self.extractor.discard_plan(call.tool_name, arguments))
            fragment, _ = call.argument_filter.finish(visible)
        else:
            fragment, _ = self.extractor.finish_call(Call(call.id, call.tool_name, arguments), call.argument_filter)
        if fragment:
            self._emit(_build_input_delta(index, fragment))

    def _flush_buffered(self) -> None:
        for index in list(self._open_calls):
            self._finish_call(index)
        self._end_last_text()

    def _replace_delta_text(self, delta: Json, text: str) -> Json:
        return delta | {"delta": delta["delta"] | {"text": text}}

    def _remove_tag(self, stop_event: Json, tag: str) -> None:
        """A block's stop event repeats no text."""

    def _get_tag_position(self, block: TextBlock) -> Json:
        return {"offset": block.index - self._last_call_index}

    def _update_usage(self, holder: Json) -> None:
        """Counts are cumulative, and a later event may omit some or set them to zero."""
        self._reported_usage |= {
            key: value
            for key, value in get_object(holder, "usage").items()
            if select_count(value) or (value and isinstance(value, dict | list))
        }
        if any((usage := read_messages_usage(self._reported_usage)).values()):
            self.usage = usage

    def _rewrite_body(self, reply: Json) -> None:
        self.state_id = get_string(reply, "id")
        self._update_usage(reply)
        blocks = reply["content"]
        text_index, visible = 0, ""
        for index, block in enumerate(blocks):
            self._handle_complete_block(block)
            if is_text(block):
                self.extractor.flush_text()
                text_index, visible = index, self.extractor.feed_text(block["text"])
            elif block.get("type") == "tool_use":
                self._last_call_index = index
        if self.extractor.extract_tag(None if visible else {"offset": text_index - self._last_call_index}) is None:
            self.extractor.flush_text()
        elif visible:
            blocks[text_index]["text"] = visible
        else:
            del blocks[text_index]
        self._has_failed = reply.get("type") == "error"
        self._end_turn(is_complete=reply.get("stop_reason") in _COMPLETE_STOP_REASONS)
