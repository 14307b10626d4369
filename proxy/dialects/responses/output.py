"""A complete response object, as found in a reply's body or in its last event."""

from guards import exact_json
from guards.exact_json import Json
from guards.history.tools import PLAN_ARGUMENT
from guards.plans.extractor import PlanExtractor
from proxy.dialects.content import is_text
from proxy.dialects.request import get_object, get_objects, get_string
from proxy.dialects.responses.request import ARGUMENTS_KEYS, iter_tools

SERVER_ITEM_TYPES = (
    *("reasoning", "reasoning_deadline", "current_time_reminder", "compaction", "tool_search_output"),
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)
"""Items that need no action from the harness."""


def is_item_complete(item: Json) -> bool:
    """Any other type may be a call that the harness runs, and whose result no guard would check."""
    item_type = item.get("type")
    if item_type in SERVER_ITEM_TYPES or (item_type == "tool_search_call" and item.get("execution") == "server"):
        return True
    return item_type in ("message", *ARGUMENTS_KEYS) and item.get("status") in ("completed", None)


def is_response_complete(response: Json) -> bool:
    """Some gateways send no status. The end of their stream or body is then the only signal."""
    is_truncated = any(get_object(response, "incomplete_details").values())
    items = get_objects(response, "output")
    return response.get("status") in ("completed", None) and not is_truncated and all(map(is_item_complete, items))


def get_text_parts(item: Json) -> list[Json]:
    return list(filter(is_text, get_objects(item, "content"))) if item.get("type") == "message" else []


def build_tag_position(offset: int, item: Json | None) -> Json:
    """`item` is the message that held only the tag, and `offset` is its index relative to the call's."""
    return {"offset": offset, "item": item if exact_json.is_storable(item) else None}


def extract_tag(response: Json, extractor: PlanExtractor, call_index: int) -> str | None:
    """Feed the text that came in no other event to `extractor`. Return the tag if it is a plan."""
    position = None
    for index, item in enumerate(get_objects(response, "output")):
        for part_index, part in enumerate(get_text_parts(item)):
            extractor.flush_text()
            is_only_tag = not extractor.feed_text(part["text"]) and part_index == 0
            position = build_tag_position(index - call_index, item) if is_only_tag else None
    if (tag := extractor.extract_tag(position)) is None:
        extractor.flush_text()
    return tag


def remove_tag(response: Json, tag: str) -> None:
    """Remove `tag` from the last message, and the message too if it holds nothing else."""
    for item in reversed(get_objects(response, "output")):
        if parts := get_text_parts(item):
            if len(parts) == 1 and parts[0]["text"] == tag:
                response["output"] = [other for other in response["output"] if other is not item]
            else:
                parts[-1]["text"] = parts[-1]["text"].removesuffix(tag)
            return


def remove_plan_prompt(response: Json, extractor: PlanExtractor) -> bool:
    """A response echoes its request's instructions and tools. Return whether `response` had either."""
    prompt = extractor.prompt
    if prompt is None or not (response.get("instructions") or response.get("tools")):
        return False
    if instructions := get_string(response, "instructions"):
        response["instructions"] = instructions.removesuffix(prompt.instruction).removesuffix("\n\n") or None
    for tool in iter_tools(response):
        if (original := extractor.tools.get(tool.name)) and prompt.is_extended(original):
            tool.properties.pop(PLAN_ARGUMENT, None)
    return True
