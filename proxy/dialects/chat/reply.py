"""Chat Completions replies. Text and arguments stream through; a call's closing brace waits until it is complete."""

from collections import defaultdict
from typing import Any

import msgspec

from guards import exact_json
from guards.exact_json import Json
from guards.plans.extractor import PlanExtractor
from proxy.dialects import sse
from proxy.dialects.chat.fragments import CallStream
from proxy.dialects.chat.request import get_arguments_key, get_kind, read_call
from proxy.dialects.reply import Reply
from proxy.dialects.request import get_index, get_object, get_objects, get_string
from proxy.dialects.usage import read_chat_usage

# OpenAI's reasons for a complete turn, and those that gateways pass on from other providers.
_COMPLETE_FINISH_REASONS = ("stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "eos")


class _TextDelta(msgspec.Struct):
    content: str | None = None
    tool_calls: None = None
    function_call: None = None


class _TextChoice(msgspec.Struct):
    delta: _TextDelta
    message: None = None
    finish_reason: None = None
    usage: None = None


class _TextChunk(msgspec.Struct):
    """A field of type None must be null or missing."""

    choices: tuple[_TextChoice]
    usage: None = None
    error: None = None


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    arguments: str


class _Fragment(msgspec.Struct, forbid_unknown_fields=True):
    index: int
    function: _Function


class _ArgumentDelta(msgspec.Struct, forbid_unknown_fields=True):
    tool_calls: tuple[_Fragment]


class _ArgumentChoice(msgspec.Struct):
    delta: _ArgumentDelta
    index: int = 0
    message: None = None
    finish_reason: None = None
    usage: None = None


class _ArgumentChunk(msgspec.Struct):
    choices: tuple[_ArgumentChoice]
    usage: None = None
    error: None = None


_decode_argument_chunk = exact_json.create_decoder(_ArgumentChunk)
_decode_text_chunk = exact_json.create_decoder(_TextChunk)


def _is_complete(finish_reason: Any) -> bool:
    """Some providers send no reason. The end of their stream or body is then the only signal."""
    return not finish_reason or str(finish_reason).lower() in _COMPLETE_FINISH_REASONS


def _is_error(data: Json, finish_reasons: list[Any]) -> bool:
    return bool(data.get("error")) or "error" in finish_reasons


def _has_content(delta: Json) -> bool:
    return any(value for key, value in delta.items() if key != "role")


class ChatReply(Reply):
    def __init__(self, extractor: PlanExtractor) -> None:
        super().__init__(extractor)
        self._call_streams: dict[int, CallStream] = defaultdict(lambda: CallStream(extractor))
        """By choice index. Some gateways put a turn's text in one choice and its calls in another."""
        self._legacy_calls: dict[int, list[Json]] = defaultdict(list)
        self._last_chunk: Json = {}
        self._text_choice_index = 0
        self._has_emitted_role = False

    def encode_keep_alive(self) -> bytes:
        return self._encode_delta(0, {})

    def _has_open_call(self) -> bool:
        return bool(self._legacy_calls) or any(stream.has_open_call for stream in self._call_streams.values())

    def _is_exempt(self, node: Json) -> bool:
        return bool(node.get("custom"))

    def _can_forward_text(self) -> bool:
        return self._has_emitted_role and super()._can_forward_text()

    def _decode_text_event(self, data: bytes) -> str:
        return _decode_text_chunk(data).choices[0].delta.content or ""

    # Streams

    def _handle_argument_event(self, text: bytes, raw: bytes) -> bool:
        if not self._call_streams or b'"arguments"' not in text:
            return False
        try:
            (choice,) = _decode_argument_chunk(text).choices
        except ValueError, RecursionError:
            return False
        (fragment,), stream = choice.delta.tool_calls, self._call_streams.get(choice.index)
        visible = stream.continue_call(fragment.index, fragment.function.arguments) if stream else None
        if visible == fragment.function.arguments:
            self._output.append(raw)
        elif visible:
            self._emit_fragments(choice.index, [{"index": fragment.index, "function": {"arguments": visible}}])
        return visible is not None

    def _handle_non_object(self, text: bytes, raw: bytes) -> None:
        if text == b"[DONE]":
            self._end_turn()
            self._final_events.append(raw)
            self.has_final_event = True
        else:
            super()._handle_non_object(text, raw)

    def _handle_event(self, data: Json, raw: bytes) -> None:
        choices = get_objects(data, "choices")
        finish_reasons = [choice.get("finish_reason") for choice in choices]
        usages = [usage for parent in (data, *choices) if (usage := parent.get("usage")) and isinstance(usage, dict)]
        if usages:
            self.usage = read_chat_usage(usages[0])
        if _is_error(data, finish_reasons):
            self._handle_error(data, raw)
            return
        has_delta = any(get_object(choice, "delta") for choice in choices)
        if has_delta:
            self._last_chunk = data
        modified_choices = [choice for choice in choices if self._handle_choice(choice)]
        is_modified = self._discard_plans(data, raw) or bool(modified_choices)
        event = sse.encode_event(data) if is_modified else raw
        if any(finish_reasons) or (self._final_events and not has_delta):
            self._final_events.append(event)
        elif not is_modified or usages or any(any(get_object(choice, "delta").values()) for choice in choices):
            self._has_emitted_role |= has_delta
            self._output.append(event)

    def _handle_error(self, data: Json, raw: bytes) -> None:
        """A fragment beside the error could be part of a plan."""
        removed = [
            get_object(choice, holder).pop(key, None)
            for choice in get_objects(data, "choices")
            for holder in ("delta", "message")
            for key in ("tool_calls", "function_call")
        ]
        self._forward_error(data, sse.encode_event(data) if any(removed) else raw)

    def _handle_choice(self, choice: Json) -> bool:
        """Remove from `choice` whatever is buffered or emitted separately, and return whether there was any."""
        index, delta = get_index(choice, "index"), get_object(choice, "delta")
        is_modified = self._filter_content(index, delta)
        if legacy_call := get_object(delta, "function_call"):
            self._legacy_calls[index].append(delta.pop("function_call"))
        fragments = delta.pop("tool_calls") if delta.get("tool_calls") else None
        if not fragments and index in self._call_streams and _has_content(delta):
            self._emit_fragments(index, self._call_streams[index].finish_complete_call())
        if finish_reason := choice.get("finish_reason"):
            self._end_turn(is_complete=_is_complete(finish_reason))
        if fragments or (finish_reason and _has_content(delta)):
            # Text precedes the calls, and the finish reason is deferred until after both.
            if _has_content(delta):
                self._output.append(self._encode_delta(index, delta))
            choice["delta"], is_modified = {}, True
        if fragments:
            self._feed_fragments(index, fragments if isinstance(fragments, list) else [fragments])
        if index in self._call_streams:
            # Some providers repeat the whole message beside a delta.
            is_modified |= bool(get_object(choice, "message").pop("tool_calls", None))
        return is_modified or bool(legacy_call)

    def _filter_content(self, index: int, delta: Json) -> bool:
        if not (text := get_string(delta, "content")):
            return False
        self._text_choice_index = index
        delta["content"] = visible = self.extractor.feed_text(text)
        return visible != text

    def _feed_fragments(self, index: int, fragments: list[Json]) -> None:
        if not self._call_streams and not self.extractor.has_buffered_tag:
            self._flush_text()
        for fragment in fragments:
            self._emit_fragments(index, self._call_streams[index].feed(fragment))

    def _flush_buffered(self) -> None:
        for index, stream in self._call_streams.items():
            self._emit_fragments(index, stream.finish())
            self._is_incomplete |= stream.has_lost_data or len(self._call_streams) > 1
        for index, fragments in self._legacy_calls.items():
            name, arguments = ("".join(get_string(part, key) for part in fragments) for key in ("name", "arguments"))
            call = {"name": name, "arguments": self.extractor.discard_plan(name, arguments)}
            self._output.append(self._encode_delta(index, {"function_call": call}))
            self._is_incomplete = True
        if self.extractor.extract_tag() is None:
            self._flush_text()

    def _flush_text(self) -> None:
        if text := self.extractor.flush_text():
            self._output.append(self._encode_delta(self._text_choice_index, {"content": text}))

    def _emit_fragments(self, index: int, fragments: list[Json]) -> None:
        self._output += [self._encode_delta(index, {"tool_calls": [fragment]}) for fragment in fragments]

    def _encode_delta(self, index: int, delta: Json) -> bytes:
        if not self._has_emitted_role:
            self._has_emitted_role, delta = True, {"role": "assistant"} | delta
        envelope = {key: value for key, value in self._last_chunk.items() if key != "usage"}
        return sse.encode_event(envelope | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]})

    # Unstreamed replies

    def _rewrite_body(self, reply: Json) -> None:
        if usage := get_object(reply, "usage"):
            self.usage = read_chat_usage(usage)
        if (
            _is_error(reply, [choice.get("finish_reason") for choice in get_objects(reply, "choices")])
            or not reply["choices"]
        ):
            self._has_failed = True
            return
        messages = [choice["message"] for choice in reply["choices"]]
        text_message = next((message for message in messages if get_string(message, "content")), messages[0])
        visible = self.extractor.feed_text(get_string(text_message, "content"))
        call_lists = [message["tool_calls"] for message in messages if message.get("tool_calls")]
        for call in (call for calls in call_lists for call in calls):
            self._rewrite_call(call)
        if self.extractor.extract_tag() is None:
            self.extractor.flush_text()
        else:
            text_message["content"] = visible or None
        # Calls in several choices may be alternatives, and a legacy call has no id to match its result by.
        is_one_turn = len(call_lists) <= 1 and not any(message.get("function_call") for message in messages)
        is_complete = all(_is_complete(choice.get("finish_reason")) for choice in reply["choices"])
        self._end_turn(is_complete=is_complete and is_one_turn)

    def _rewrite_call(self, call: Json) -> None:
        call["id"] = self.extractor.map_call_id(get_string(call, "id"))
        kind = get_kind(call)
        call[kind][get_arguments_key(kind)] = exact_json.to_text(self.extractor.extract_call(read_call(call)))
