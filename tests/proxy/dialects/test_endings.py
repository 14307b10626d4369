"""Only a known stop reason, status and block type counts as a complete turn."""

import pytest

from proxy.dialects.reply import Ending
from tests.support.raw import build_chunk, encode_sse
from tests.support.replies import feed_reply, rewrite_body

CALL = {"type": "function_call", "call_id": "k", "name": "bash", "arguments": "{}"}


def get_endings(dialect, body, *events):
    return {rewrite_body(dialect, body)[1].ending, feed_reply(dialect, encode_sse(*events))[1].ending}


def get_expected(is_complete):
    return {Ending.COMPLETE if is_complete else Ending.CUT_SHORT}


@pytest.mark.parametrize("reason", ["stop", "tool_calls", "STOP", "length", "abort", "MALFORMED_FUNCTION_CALL", 7])
def test_chat_finish_reasons(reason):
    body = {"choices": [{"message": {}, "finish_reason": reason}]}
    endings = get_endings("chat", body, build_chunk(finish=reason), build_chunk(finish="stop"), "[DONE]")
    assert endings == get_expected(reason in ("stop", "tool_calls", "STOP"))


@pytest.mark.parametrize(
    "reason", ["end_turn", "tool_use", "max_tokens", "server_timeout", "schema_enforcement_failed", "pause_turn", "new"]
)
def test_messages_stop_reasons(reason):
    events = {"type": "message_delta", "delta": {"stop_reason": reason}}, {"type": "message_stop"}
    endings = get_endings("messages", {"content": [], "stop_reason": reason}, *events)
    assert endings == get_expected(reason in ("end_turn", "tool_use"))


@pytest.mark.parametrize("block_type", ["thinking", "server_tool_use", "web_fetch_tool_result", "future_tool_use"])
def test_messages_block_types(block_type):
    block = {"type": block_type}
    events = {"type": "content_block_start", "content_block": block}, {"type": "message_stop"}
    assert get_endings("messages", {"content": [block]}, *events) == get_expected(block_type != "future_tool_use")


@pytest.mark.parametrize("status", ["completed", "incomplete", "in_progress", "queued", "new"])
def test_response_statuses(status):
    body = {"status": status, "output": []}
    endings = get_endings("responses", body, {"type": "response.completed", "response": body})
    assert endings == get_expected(status == "completed")


@pytest.mark.parametrize(
    ("item", "is_complete"),
    [
        (CALL | {"status": "completed"}, True),
        (CALL | {"status": "incomplete"}, False),
        (CALL | {"status": "in_progress"}, False),
        ({"type": "web_search_call"}, True),
        ({"type": "local_shell_call"}, False),
        ({"type": "tool_search_call", "execution": "client"}, False),
    ],
)
def test_responses_items(item, is_complete):
    events = {"type": "response.output_item.done", "item": item}, {"type": "response.completed", "response": {}}
    assert get_endings("responses", {"output": [item]}, *events) == get_expected(is_complete)


@pytest.mark.parametrize(
    "events",
    [
        [{"type": "response.incomplete", "response": {}}],
        [{"type": "response.output_item.added", "item": CALL}, {"type": "response.completed", "response": {}}],
    ],
    ids=["no status", "a call that never ends"],
)
def test_an_unfinished_responses_stream_is_cut_short(events):
    assert feed_reply("responses", encode_sse(*events))[1].ending is Ending.CUT_SHORT
