"""OpenAI Responses requests."""

from collections.abc import Iterable, Iterator

from guards.exact_json import Json
from guards.history.call_ids import is_step_id
from guards.history.entries import Call, Entry, Message, RestoredTag, Result, Turn, join_text
from guards.history.tools import Tool
from guards.reasons import Mode
from guards.view.transform import View
from proxy.dialects.cache_markers import list_folded_objects, list_markers, write_marked_parts
from proxy.dialects.content import append_text, read_parts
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

ARGUMENTS_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}

_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
_TURN_ITEM_TYPES = (
    *ARGUMENTS_KEYS,
    "reasoning",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "mcp_call",
)


def read_call(item: Json, namespace_prefix: str = "") -> Call:
    key = ARGUMENTS_KEYS[item["type"]]
    tool = namespace_prefix + get_string(item, "name")
    return Call(get_string(item, "call_id"), tool, item.get(key) or "", key == "input", item)


def is_server_tool_result(item: Json) -> bool:
    """Whether the provider ran a tool in this output item, as in `mcp_call`."""
    return get_string(item, "type") not in ("", "message", "reasoning", *ARGUMENTS_KEYS)


def read_input_item(item: Json) -> Result | Message:
    """Read an item that the assistant did not write."""
    if item.get("type") in _RESULT_TYPES:
        return Result(get_string(item, "call_id"), read_parts(item.get("output")), None, item, get_status(item))
    if item.get("type") in (None, "message"):
        return Message(get_string(item, "role"), read_parts(item.get("content")), item)
    return Message(get_string(item, "type"), [item], item)


def iter_tools(parent: Json, namespace: str | None = None) -> Iterator[Tool]:
    for tool in get_objects(parent, "tools"):
        kind, name = tool.get("type"), get_string(tool, "name")
        if kind == "namespace":
            yield from iter_tools(tool, name)
        elif kind in ("function", "custom") and name:
            schema = None if kind == "custom" else get_object(tool, "parameters")
            yield Tool(name, schema, tool.get("strict") is True, namespace, tool)


class ResponsesRequest(Request):
    """A turn is a run of the assistant's items, so its `wire` is a list."""

    history_key = "input"

    @property
    def items(self) -> list[Json]:
        items = self.body.get("input") or []
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def _read_tools(self) -> Iterable[Tool]:
        parents = [self.body, *[item for item in self.items if item.get("type") == "additional_tools"]]
        tools: dict[str, Tool] = {}
        for tool in (tool for parent in parents for tool in iter_tools(parent)):
            tools.setdefault(tool.name, tool)
        return tools.values()

    def _read_entries(self) -> list[Entry]:
        instructions = self.body.get("instructions")
        entries: list[Entry] = [Message("system", read_parts(instructions))] if instructions else []
        turn_items: list[Json] = []
        for item in self.items:
            is_from_assistant = item.get("type") in _TURN_ITEM_TYPES or item.get("role") == "assistant"
            if is_from_assistant and not is_step_id(get_string(item, "call_id")):
                turn_items.append(item)
                continue
            if turn_items:
                entries.append(self._read_turn(turn_items))
                turn_items = []
            entries.append(self._read_turn([item]) if is_from_assistant else read_input_item(item))
        return [*entries, self._read_turn(turn_items)] if turn_items else entries

    def _read_turn(self, items: list[Json]) -> Turn:
        text, calls, server_tool_results = "", [], []
        for item in items:
            if get_string(item, "type") in ARGUMENTS_KEYS:
                calls.append(self._read_call(item))
            elif "role" in item:
                text += join_text(read_parts(item.get("content")))
            elif is_server_tool_result(item):
                server_tool_results.append(item)
        return Turn(text, calls, None, items, server_tool_results)

    def _read_call(self, item: Json) -> Call:
        namespace = item.get("namespace")
        tool = self.tools.get(get_string(item, "name")) if namespace else None
        # A tool of the same name in another namespace must not be read as the harness's own.
        return read_call(item, f"{namespace}." if tool and tool.namespace != namespace else "")

    @property
    def server_state_id(self) -> str | None:
        conversation = get_string(self.body, "conversation") or get_string(get_object(self.body, "conversation"), "id")
        return get_string(self.body, "previous_response_id") or conversation or None

    def find_passthrough_reason(self, expects_turn: bool) -> Mode | None:
        uses_state = any(map(self.body.get, ("previous_response_id", "conversation", "background")))
        stores_reply = expects_turn and self.body.get("store") is not False
        return Mode.SERVER_STATE if uses_state or stores_reply else None

    def allows_tool(self, tool: Tool) -> bool:
        choice = self.body.get("tool_choice")
        if not isinstance(choice, dict):
            return choice in (None, "auto", "required")
        return any(named.get("name") == tool.name for named in get_objects(choice, "tools") or [choice])

    def _list_wire_objects(self, entry: Entry) -> list[Json]:
        return entry.wire if isinstance(entry, Turn) else [entry.wire]

    def _encode_turn(self, turn: Turn, source: Turn) -> Replacements:
        """Encrypted reasoning is not bound to its prefix, so `omits_thinking` is never set here."""
        replacements = {
            id(call.wire): [_encode_call(call, old, is_plain_step=turn.quirks is not None)]
            for call, old in zip(turn.calls, source.calls, strict=True)
        }
        if turn.tag:
            _restore_tag(turn, turn.tag, replacements)
        return replacements

    def _encode_result(self, result: Result, source: Result) -> Json:
        item = dict(result.wire)
        if result.call_id != source.call_id:
            item["call_id"] = result.call_id
        if result.parts is not source.parts:
            markers = list_markers(list_folded_objects(result))
            item["output"] = write_marked_parts(result.parts, item.get("output"), markers, "input_text")
        return item

    def _apply_view(self, body: Json, view: View) -> None:
        has_items = isinstance(body.get("input"), list)
        if view.instruction:
            _add_instruction(body, body["input"] if has_items else [], view.instruction)
        if not view.added_arguments:
            return
        # By default the API makes a schema strict where it can, and `then` would become mandatory.
        tools = {
            id(tool.wire): tool.wire | {"parameters": extend_schema(tool, properties), "strict": False}
            for name, properties in view.added_arguments.items()
            for tool in [self.tools[name]]
        }
        body |= _replace_tools(body, tools)
        if has_items:
            body["input"] = [
                _replace_tools(item, tools) if item.get("type") == "additional_tools" else item
                for item in body["input"]
            ]


def _encode_call(call: Call, source: Call, is_plain_step: bool) -> Json:
    item = dict(call.wire)
    if call.id != source.id:
        item["call_id"] = call.id
    if call.written is not source.written:
        item[ARGUMENTS_KEYS[item["type"]]] = call.written
    if is_plain_step:
        item.pop("id", None)
    return item


def _restore_tag(turn: Turn, tag: RestoredTag, replacements: Replacements) -> None:
    items, call = turn.wire, turn.calls[0].wire
    messages = [item for item in items if "role" in item]
    if tag.position is None and messages:
        replacements[id(messages[-1])] = [append_text(messages[-1], tag.text, "output_text")]
        return
    position = tag.position or {"offset": -1}
    default = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": tag.text}]}
    message = dict(position.get("item") or default)
    if join_text(read_parts(message.get("content"))) != tag.text:
        message["content"] = default["content"]
    if "id" not in call:
        message.pop("id", None)  # The API rejects an item's id without those of the items around it.
    index = compute_tag_index(items.index(call), position)
    neighbor = items[min(index, len(items) - 1)]
    encoded = replacements.get(id(neighbor), [neighbor])
    replacements[id(neighbor)] = [message, *encoded] if index < len(items) else [*encoded, message]


def _add_instruction(body: Json, items: list[Json], instruction: str) -> None:
    first = next((item for item in items if item.get("type") != "additional_tools"), {})
    if instructions := get_string(body, "instructions"):
        body["instructions"] = f"{instructions}\n\n{instruction}"
    elif first.get("role") in ("system", "developer"):
        extended = append_text(first, "\n\n" + instruction, "input_text")
        body["input"] = [extended if item is first else item for item in items]
    else:
        body["instructions"] = instruction


def _replace_tools(parent: Json, replacements: dict[int, Json]) -> Json:
    """Return a copy of a body, an `additional_tools` item or a namespace, with its tools replaced at any depth."""
    if not isinstance(parent.get("tools"), list):
        return parent
    tools = [
        replacements.get(id(tool)) or (_replace_tools(tool, replacements) if isinstance(tool, dict) else tool)
        for tool in parent["tools"]
    ]
    return parent | {"tools": tools}
