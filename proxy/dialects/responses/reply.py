"""OpenAI Responses replies: each event is dispatched to the message or the call that it belongs to.

An item is added, sent in deltas, repeated when it is done, and repeated again in the final response. A provider may
omit any of these, so text and calls are read from the first event that has them.
"""

from typing import Literal

import msgspec

from guards import exact_json
from guards.exact_json import Json
from guards.plans.extractor import PlanExtractor
from proxy.dialects import sse
from proxy.dialects.blocks import BlockReply, TextBlock
from proxy.dialects.content import is_text
from proxy.dialects.request import get_index, get_object, get_objects, get_string
from proxy.dialects.responses import output
from proxy.dialects.responses.calls import CallTracker, is_call
from proxy.dialects.responses.request import is_server_tool_result
from proxy.dialects.usage import read_responses_usage

_ARGUMENT_EVENTS = (
    "response.function_call_arguments.delta",
    "response.function_call_arguments.done",
    "response.custom_tool_call_input.delta",
    "response.custom_tool_call_input.done",
)
_TEXT_DONE_EVENTS = ("response.output_text.done", "response.content_part.done")
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.done")


class _TextEvent(msgspec.Struct):
    type: Literal[
        "response.output_text.delta", "response.reasoning_text.delta", "response.reasoning_summary_text.delta"
    ]
    delta: str


_decode_text_event = exact_json.create_decoder(_TextEvent)


class ResponsesReply(BlockReply):
    index_key = "output_index"

    def __init__(self, extractor: PlanExtractor) -> None:
        super().__init__(extractor)
        self._calls = CallTracker(extractor)
        self._final_event: Json = {}
        self._final_raw = b""
        self._message_has_text = False

    def encode_keep_alive(self) -> bytes:
        """Prefer an empty delta, which every client knows."""
        block = self._text_block
        event = None if self._is_deferring else self._calls.build_empty_delta()
        if event is None and block and block.has_emitted_text and block.last_delta:
            event = self._replace_delta_text(block.last_delta, "")
        return sse.encode_named_event(event or {"type": "keepalive"})

    def _has_open_call(self) -> bool:
        return self._calls.has_open_call

    def _is_exempt(self, node: Json) -> bool:
        node_type = get_string(node, "type")
        return node_type in ("custom_tool_call", *output.SERVER_ITEM_TYPES) or node_type.startswith("response.mcp_call")

    def _decode_text_event(self, data: bytes) -> str:
        event = _decode_text_event(data)
        if event.type != "response.output_text.delta":
            return ""
        self._message_has_text = True
        return event.delta

    def _handle_event(self, data: Json, raw: bytes) -> None:
        event_type, block = data.get("type"), self._text_block
        if event_type == "response.output_text.delta":
            self._handle_text_delta(data, raw)
        elif event_type in _ARGUMENT_EVENTS:
            for event in self._calls.feed_arguments(data):
                self._emit(event)
        elif event_type == "response.output_item.added":
            self._handle_item_added(data, raw)
        elif event_type == "response.output_item.done":
            self._handle_item_done(data, raw)
        elif event_type in _TEXT_DONE_EVENTS and block and block.index == get_index(data, self.index_key):
            self._close_message(block, data)
        elif event_type == "response.output_text.done" and self.extractor.filters_text and not self._message_has_text:
            self._close_message(self._open_untracked_text(data), data)
        elif event_type == "response.content_part.added" and block and block.start_events and not block.stop_events:
            block.start_events.append(data)
        elif event_type in _FINAL_EVENTS:
            self._final_raw = raw
            self._handle_final_event(data)
        elif event_type == "response.failed":
            self._forward_failure(data)
        elif event_type == "error":
            self._forward_error(data, raw)
        else:
            had_prompt = output.remove_plan_prompt(get_object(data, "response"), self.extractor)
            self._emit(data, None if self._discard_plans(data, raw) or had_prompt else raw)

    # Items

    def _handle_item_added(self, data: Json, raw: bytes) -> None:
        item, index = data["item"], get_index(data, self.index_key)
        if is_call(item):
            self._emit(data | {"item": self._calls.start_call(index, item)})
            return
        self._message_has_text = False
        self._is_incomplete |= not output.is_item_complete(item | {"status": None})
        if item.get("type") == "message" and self.extractor.filters_text:
            self._open_text(index, data | {"item": item | {"content": []}})
        else:
            self._emit(data, self._sanitize_event(data, raw))

    def _handle_item_done(self, data: Json, raw: bytes) -> None:
        item, index = data["item"], get_index(data, self.index_key)
        self._is_incomplete |= not output.is_item_complete(item)
        if is_call(item):
            for event in (*self._calls.finish_call(index, item), data):
                self._emit(event)
            return
        if is_server_tool_result(item):
            self.extractor.add_server_tool_result(item)
        if item.get("type") == "message" and (block := self._get_block_to_close(index)):
            self._close_message(block, data)
        else:
            self._emit(data, self._sanitize_event(data, raw))
        self._message_has_text = False

    # Text

    def _handle_text_delta(self, data: Json, raw: bytes) -> None:
        self._message_has_text = True
        if not self.extractor.filters_text:
            self.extractor.feed_text(get_string(data, "delta"))
            self._emit(data, raw)
            return
        block = self._text_block if self._text_block and not self._is_deferring else self._open_untracked_text(data)
        self._add_text(block, get_string(data, "delta"), data)

    def _open_untracked_text(self, data: Json) -> TextBlock:
        block = self._open_text(get_index(data, self.index_key))
        block.has_emitted_text = True  # Its start events were not buffered, so the item cannot be removed.
        return block

    def _get_block_to_close(self, index: int) -> TextBlock | None:
        """Return None if all of the message's text was emitted. A message without deltas gets a new block."""
        if self._message_has_text or (self._text_block and not self._is_deferring):
            return self._text_block
        return self._open_text(index)

    def _close_message(self, block: TextBlock, stop_event: Json) -> None:
        if not self._message_has_text:
            for part in _get_repeated_text_parts(stop_event):
                self._message_has_text = True
                self._add_text(block, part["text"], None)
        self._close_text(block, stop_event)

    def _replace_delta_text(self, delta: Json, text: str) -> Json:
        return delta | {"delta": text}

    def _remove_tag(self, stop_event: Json, tag: str) -> None:
        for part in _get_repeated_text_parts(stop_event)[-1:]:
            part["text"] = part["text"].removesuffix(tag)

    def _get_tag_position(self, block: TextBlock) -> Json:
        items = [event["item"] for event in block.stop_events if "item" in event]
        return output.build_tag_position(block.index - self._calls.last_index, items[-1] if items else None)

    # The end of the turn

    def _handle_final_event(self, data: Json) -> None:
        self._read_status(data["response"])
        self._is_incomplete |= data["type"] == "response.incomplete"
        self._final_event, self.has_final_event = data, True
        if self._has_failed:
            self._forward_failure(data)

    def _forward_failure(self, data: Json) -> None:
        """The output is removed, because it could hold a plan."""
        response: Json = get_object(data, "response") | {"output": []}
        output.remove_plan_prompt(response, self.extractor)
        event = data | {"response": response}
        self._forward_error(event, sse.encode_named_event(event))

    def _flush_buffered(self) -> None:
        self._rewrite_response(self._final_event["response"])
        self._discard_plans(self._final_event, self._final_raw)
        self._final_events.insert(0, sse.encode_named_event(self._final_event))

    def _rewrite_body(self, reply: Json) -> None:
        self._read_status(reply)
        self._has_failed |= not isinstance(reply.get("output"), list)
        self._rewrite_response(reply)

    def _read_status(self, response: Json) -> None:
        self.state_id = get_string(response, "id")
        if usage := get_object(response, "usage"):
            self.usage = read_responses_usage(usage)
        self._has_failed |= response.get("status") in ("failed", "cancelled")
        self._end_turn(is_complete=output.is_response_complete(response) and not response.get("error"))

    def _rewrite_response(self, response: Json) -> None:
        items = get_objects(response, "output")
        for event in self._calls.finish_output(items):
            self._emit(event)
        self._is_incomplete |= self._calls.has_unfinished_call
        for item in filter(is_server_tool_result, items):
            self.extractor.add_server_tool_result(item)
        tag = self._end_last_text()
        if not (tag or self.extractor.turn.text):
            tag = output.extract_tag(response, self.extractor, self._calls.last_index)
        if tag:
            output.remove_tag(response, tag)
        output.remove_plan_prompt(response, self.extractor)


def _get_repeated_text_parts(event: Json) -> list[Json]:
    """Return the objects in `event` whose `text` repeats a message's text."""
    if "item" in event:
        return output.get_text_parts(get_object(event, "item"))
    if "part" in event:
        return list(filter(is_text, [event["part"]]))
    return [event] if isinstance(event.get("text"), str) else []
