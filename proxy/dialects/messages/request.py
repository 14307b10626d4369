"""Anthropic Messages requests."""

from collections.abc import Iterable

from guards.cost.renewal import DEFAULT_TTL_SECONDS
from guards.exact_json import Json
from guards.history.entries import Call, Entry, Message, RestoredTag, Result, Turn
from guards.history.tools import Tool
from guards.reasons import Mode
from guards.view.transform import View
from proxy.dialects.cache_markers import DEFAULT_MARKER, is_markable, list_folded_objects, list_markers, strip_markers
from proxy.dialects.content import append_text, is_text, read_parts, write_parts
from proxy.dialects.request import (
    Replacements,
    Request,
    compute_tag_index,
    extend_schema,
    get_object,
    get_objects,
    get_status,
    get_string,
)

_THINKING_TYPES = ("thinking", "redacted_thinking")


def read_block(role: str, block: Json) -> Result | Message:
    if block.get("type") == "tool_result":
        parts = read_parts(block.get("content"))
        return Result(get_string(block, "tool_use_id"), parts, block.get("is_error"), block, get_status(block))
    return Message(role, read_parts(block), block)


def is_server_tool_result(block: Json) -> bool:
    """Whether the block is the result of a tool that the provider runs, such as `web_fetch_tool_result`."""
    return get_string(block, "type").endswith("_tool_result")


def get_signature(block: Json) -> str:
    """Return "" unless the block is signed or redacted thinking."""
    is_thinking = block.get("type") in _THINKING_TYPES
    return get_string(block, "signature") or get_string(block, "data") if is_thinking else ""


def _read_turn(message: Json) -> Turn:
    texts, calls, server_tool_results, signature = [], [], [], None
    for block in _list_blocks(message):
        kind = block.get("type")
        if kind == "tool_use":
            arguments = get_object(block, "input")
            calls.append(Call(get_string(block, "id"), get_string(block, "name"), arguments, False, block))
        elif kind == "text":
            texts.append(get_string(block, "text"))
        elif kind in _THINKING_TYPES:
            signature = get_signature(block) or signature
        elif is_server_tool_result(block):
            server_tool_results.append(block)
    return Turn("".join(texts), calls, signature, message, server_tool_results)


def _list_blocks(parent: Json, key: str = "content") -> list[Json]:
    content = parent.get(key) or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


class MessagesRequest(Request):
    marks_turns = True

    def _read_tools(self) -> Iterable[Tool]:
        # Anthropic's built-in tools have no schema to validate a step against, so they are omitted.
        for tool in self.body.get("tools") or ():
            if (name := get_string(tool, "name")) and isinstance(schema := tool.get("input_schema"), dict):
                yield Tool(name, schema, closed=tool.get("strict") is True, wire=tool)

    def _read_entries(self) -> list[Entry]:
        system = self.body.get("system")
        entries: list[Entry] = [Message("system", read_parts(system))] if system else []
        for message in self.items:
            role, content = get_string(message, "role"), message.get("content")
            if role == "assistant":
                entries.append(_read_turn(message))
            elif isinstance(content, list) and content:
                entries += [read_block(role, block) for block in content]
            else:
                entries.append(Message(role, read_parts(content), message))
        return entries

    @property
    def server_state_id(self) -> str | None:
        return get_string(get_object(self.body, "thread"), "previous_message_id") or None

    def find_passthrough_reason(self, expects_turn: bool) -> Mode | None:
        return Mode.SERVER_STATE if self.body.get("thread") else None

    def allows_tool(self, tool: Tool) -> bool:
        choice = get_object(self.body, "tool_choice")
        is_chosen = choice.get("type") in (None, "auto", "any") or choice.get("name") == tool.name
        return is_chosen and not self._is_removed(tool)

    def _is_removed(self, tool: Tool) -> bool:
        """The newest block that names the tool decides. A removal in an unknown form may apply to any tool."""
        for message in reversed(self.items):
            for block in reversed(get_objects(message, "content")):
                if (kind := get_string(block, "type")) in ("tool_removal", "tool_addition"):
                    name = get_string(get_object(block, "tool"), "name") or get_string(block, "name")
                    if name == tool.name or (kind == "tool_removal" and not name):
                        return kind == "tool_removal"
        return False

    @property
    def default_ttl(self) -> float:
        return DEFAULT_TTL_SECONDS

    @property
    def accepts_breakpoints(self) -> bool:
        """A request without tools is a side request, whose prefix no later request shares."""
        return bool(self.body.get("tools")) and not self.body.get("thread") and isinstance(self.items, list)

    def get_renewal_max_tokens(self) -> int | None:
        body = self.body
        # Manual thinking needs `max_tokens` above its budget, and another budget would miss the cache.
        has_manual_thinking = get_object(body, "thinking").get("type") == "enabled"
        is_own_renewal = body.get("max_tokens") in (0, 1)
        if has_manual_thinking or is_own_renewal or not self.accepts_breakpoints or body.get("compaction"):
            return None
        has_format = body.get("output_format") or get_object(body, "output_config").get("format")
        return 1 if has_format or get_object(body, "tool_choice").get("type") in ("any", "tool") else 0

    def _encode_turn(self, turn: Turn, source: Turn) -> Replacements:
        calls = {id(call.wire): _encode_call(call, old) for call, old in zip(turn.calls, source.calls, strict=True)}
        blocks = [calls.get(id(block), block) for block in _list_blocks(turn.wire)]
        if turn.tag:
            blocks = _restore_tag(blocks, turn.tag, blocks.index(calls[id(turn.calls[0].wire)]))
        if turn.omits_thinking:
            blocks = [block for block in blocks if block.get("type") not in _THINKING_TYPES]
        return {id(turn.wire): [turn.wire | {"content": blocks}] if blocks else []}

    def _encode_result(self, result: Result, source: Result) -> Json:
        block = dict(result.wire)
        if result.call_id != source.call_id:
            block["tool_use_id"] = result.call_id
        if result.parts is source.parts:
            return block
        # The API accepts a marker on the result, but not on a block inside it.
        block["content"] = write_parts(strip_markers(result.parts), block.get("content"))
        # The API accepts only text in an error, and a step that follows a failure may return an image.
        if result.is_error and not all(isinstance(part, str) for part in result.parts):
            block["is_error"] = False
        if markers := list_markers(list_folded_objects(result)):
            block |= markers[-1]
        return block

    def apply_replacements(self, items: list[Json], replacements: Replacements) -> list[Json]:
        """Results are blocks inside user messages. User messages that a removal makes adjacent are merged."""
        messages: list[Json] = []
        follows_removal = False
        for item in items:
            message = self._replace_message(item, replacements)
            if message and follows_removal and messages and messages[-1].get("role") == message.get("role") == "user":
                messages[-1] = messages[-1] | {"content": _list_blocks(messages[-1]) + _list_blocks(message)}
            elif message is not None:
                messages.append(message)
            follows_removal = message is None
        return messages

    def _replace_message(self, message: Json, replacements: Replacements) -> Json | None:
        if id(message) in replacements:
            return next(iter(replacements[id(message)]), None)
        content = message.get("content")
        if message.get("role") == "assistant" or not (content and isinstance(content, list)):
            return message
        blocks = super().apply_replacements(content, replacements)
        return message | {"content": blocks} if blocks else None

    def _apply_view(self, body: Json, view: View) -> None:
        if get_object(body, "thinking").get("type") == "enabled" and _has_rebuilt_turns(view):
            _disable_thinking_if_loop_lacks_it(body)
        if view.instruction:
            # A block of its own: the API discards text that is merged into Claude Code's attribution block.
            body["system"] = [*_list_blocks(body, "system"), {"type": "text", "text": view.instruction}]
        if view.added_arguments:
            replacements = {
                id(tool.wire): tool.wire | {"input_schema": extend_schema(tool, properties)}
                for name, properties in view.added_arguments.items()
                for tool in [self.tools[name]]
            }
            body["tools"] = [replacements.get(id(tool), tool) for tool in body["tools"]]
        if view.breakpoints and view.breakpoints.reason == "missing":
            # This entry covers the tools too, and other conversations of the harness can read it.
            system = _list_blocks(body, "system")
            if system and is_markable(system[-1]):
                body["system"] = [*system[:-1], system[-1] | DEFAULT_MARKER]


def _encode_call(call: Call, source: Call) -> Json:
    block = dict(call.wire)
    if call.id != source.id:
        block["id"] = call.id
    if call.written is not source.written:
        block["input"] = arguments if isinstance(arguments := call.arguments, dict) else source.written
    return block


def _restore_tag(blocks: list[Json], tag: RestoredTag, call_index: int) -> list[Json]:
    if tag.position is None and any(map(is_text, blocks)):
        return _list_blocks(append_text({"content": blocks}, tag.text))
    index = compute_tag_index(call_index, tag.position or {"offset": -1})
    return [*blocks[:index], {"type": "text", "text": tag.text}, *blocks[index:]]


def _has_rebuilt_turns(view: View) -> bool:
    return any(
        exchange.turn.omits_thinking or any(step.quirks is not None for step in exchange.steps)
        for exchange in view.history
    )


def _disable_thinking_if_loop_lacks_it(body: Json) -> None:
    """With manual thinking, the current tool loop must open with a thinking block, and Foregone cannot make one."""
    opens_with_thinking = True
    for message in reversed(body["messages"]):
        kinds = [block.get("type") for block in _list_blocks(message)]
        if message.get("role") == "assistant":
            opens_with_thinking = bool(kinds) and kinds[0] in _THINKING_TYPES
        elif message.get("role") == "user" and "tool_result" not in kinds:
            break
    if opens_with_thinking:
        return
    body["thinking"] = {"type": "disabled"}
    management = get_object(body, "context_management")
    if edits := get_objects(management, "edits"):
        kept = [edit for edit in edits if not get_string(edit, "type").startswith("clear_thinking")]
        body["context_management"] = management | {"edits": kept}
