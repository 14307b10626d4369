"""Chat Completions requests."""

import re
from collections.abc import Iterable

from guards.exact_json import Json
from guards.history.entries import Call, Entry, Message, ProviderQuirk, Result, Turn, join_text
from guards.history.tools import Tool
from guards.reasons import Mode
from guards.view.transform import View
from proxy.dialects.cache_markers import list_folded_objects, list_markers, list_own_markers, write_marked_parts
from proxy.dialects.content import append_text, read_parts
from proxy.dialects.request import (
    Replacements,
    Request,
    extend_schema,
    get_object,
    get_objects,
    get_status,
    get_string,
)

# Gateways put Anthropic's signed thinking in these.
_THINKING_KEYS = ("reasoning_details", "thinking_blocks")
_NAMED_ID = re.compile(r"functions\.[^:]+:\d")
_SIGNATURE_WAIVER = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def get_kind(call_or_tool: Json) -> str:
    return "custom" if call_or_tool.get("custom") else "function"


def get_arguments_key(kind: str) -> str:
    return "input" if kind == "custom" else "arguments"


def read_call(wire: Json) -> Call:
    kind = get_kind(wire)
    function = wire[kind]
    arguments = function.get(get_arguments_key(kind)) or ""
    return Call(get_string(wire, "id"), get_string(function, "name"), arguments, kind == "custom", wire)


def read_entry(message: Json) -> Entry:
    role, parts = get_string(message, "role"), read_parts(message.get("content"))
    if role == "tool":
        return Result(get_string(message, "tool_call_id"), parts, None, message, get_status(message))
    if role == "assistant":
        calls = [read_call(call) for call in message.get("tool_calls") or ()]
        return Turn(join_text(parts), calls, _find_signature(message), message)
    return Message(role, parts, message)


def _find_signature(message: Json) -> str | None:
    for key in _THINKING_KEYS:
        for block in reversed(message.get(key) or ()):
            if isinstance(block, dict) and (signature := get_string(block, "signature")):
                return signature
    return None


class ChatRequest(Request):
    def _read_tools(self) -> Iterable[Tool]:
        for tool in self.body.get("tools") or ():
            kind = get_kind(tool)
            if name := get_string(function := get_object(tool, kind), "name"):
                schema = None if kind == "custom" else get_object(function, "parameters")
                yield Tool(name, schema, closed=function.get("strict") is True, wire=tool)

    def _read_entries(self) -> list[Entry]:
        return [read_entry(message) for message in self.items]

    def find_passthrough_reason(self, expects_turn: bool) -> Mode | None:
        return None if self.body.get("n") in (None, 1) else Mode.NOT_UNDERSTOOD

    def allows_tool(self, tool: Tool) -> bool:
        choice = self.body.get("tool_choice")
        if not isinstance(choice, dict):
            return choice in (None, "auto", "required", "any")
        allowed = get_objects(get_object(choice, "allowed_tools"), "tools") or [choice]
        return any(get_object(named, get_kind(named)).get("name") == tool.name for named in allowed)

    def detect_quirks(self) -> set[ProviderQuirk]:
        model = self.model.lower()
        turns = [turn for exchange in self.history for turn in (exchange.turn, *exchange.steps) if turn.wire]
        calls = [call for turn in turns for call in turn.calls]
        evidence = {
            ProviderQuirk.REASONING: any(name in model for name in ("deepseek", "kimi"))
            or any(turn.wire.get("reasoning_content") for turn in turns),
            ProviderQuirk.THOUGHT_SIGNATURE: "gemini" in model or any("extra_content" in call.wire for call in calls),
            ProviderQuirk.NAMED_IDS: any(_NAMED_ID.match(call.id) for call in calls),
        }
        return {quirk for quirk, is_detected in evidence.items() if is_detected}

    def _encode_turn(self, turn: Turn, source: Turn) -> Replacements:
        message = append_text(turn.wire, turn.tag.text) if turn.tag else dict(turn.wire)
        if turn.calls:
            message["tool_calls"] = list(map(_encode_call, turn.calls, source.calls, strict=True))
        if turn.omits_thinking:
            for key in _THINKING_KEYS:
                message.pop(key, None)
        if turn.quirks:
            _apply_quirks(message, turn.calls[0], turn.quirks)
        return {id(turn.wire): [message]}

    def _encode_result(self, result: Result, source: Result) -> Json:
        message = dict(result.wire)
        if result.call_id != source.call_id:
            message["tool_call_id"] = result.call_id
        if result.parts is source.parts:
            return message
        folded = list_folded_objects(result)
        markers = list_markers(folded)[-1:]
        if markers and any(map(list_own_markers, folded)):
            message |= markers.pop()
        message["content"] = write_marked_parts(result.parts, message.get("content"), markers)
        return message

    def _apply_view(self, body: Json, view: View) -> None:
        if view.instruction:
            messages = body["messages"]
            # Strict chat templates reject a second system message.
            if messages and messages[0].get("role") in ("system", "developer"):
                body["messages"] = [append_text(messages[0], "\n\n" + view.instruction), *messages[1:]]
            else:
                body["messages"] = [{"role": "system", "content": view.instruction}, *messages]
        if view.added_arguments:
            replacements = {}
            for name, properties in view.added_arguments.items():
                tool = self.tools[name]
                function = tool.wire["function"] | {"parameters": extend_schema(tool, properties)}
                replacements[id(tool.wire)] = tool.wire | {"function": function}
            body["tools"] = [replacements.get(id(tool), tool) for tool in body["tools"]]


def _encode_call(call: Call, source: Call) -> Json:
    wire = dict(call.wire)
    if call.id != source.id:
        wire["id"] = call.id
    if call.written is not source.written:
        kind = get_kind(wire)
        wire[kind] = wire[kind] | {get_arguments_key(kind): call.written}
    return wire


def _apply_quirks(message: Json, call: Call, quirks: tuple[ProviderQuirk, ...]) -> None:
    if ProviderQuirk.REASONING in quirks and not get_string(message, "reasoning_content").strip():
        # Models imitate a filler that repeats, so each step gets its own.
        message["reasoning_content"] = f"Next, as planned: {call.tool} ({call.id})."
        message["content"] = message.get("content") or ""
    if ProviderQuirk.THOUGHT_SIGNATURE in quirks:
        message["tool_calls"][0]["extra_content"] = _SIGNATURE_WAIVER
