"""A plan never reaches the harness, never stalls its stream, and is stored only if it can be restored."""

import json

import pytest

from guards import exact_json
from guards.plans.parsing import read_steps
from proxy.dialects.reply import Ending
from tests.support.raw import build_chunk, encode_sse, parse_events
from tests.support.replies import (
    TOOLS,
    build_body,
    create_reply,
    encode_stream,
    feed_reply,
    join_arguments,
    rewrite_body,
)

STEPS = [{"tool": "bash", "args": {"command": "SECRET " * 30}}]
OWN = {"command": "echo " * 30, "workdir": "build"}
PLANNED = OWN | {"then": STEPS}
FUNCTION = {"name": "bash", "arguments": json.dumps(PLANNED)}
CHAT_CALLS = {"tool_calls": [{"id": "k", "function": FUNCTION}]}
BLOCK = {"type": "tool_use", "id": "k", "name": "bash", "input": PLANNED}
ITEM = {"type": "function_call", "call_id": "k"} | FUNCTION


def split_events(stream):
    return [event + b"\n\n" for event in stream.split(b"\n\n")[:-1]]


@pytest.mark.parametrize("arguments", [PLANNED, {"then": STEPS} | OWN, {"command": "", "then": STEPS} | OWN, OWN])
def test_arguments_arrive_with_their_deltas_and_sum_to_the_final_arguments(dialect, arguments):
    text, reply = json.dumps(arguments), create_reply(dialect)
    received, output = b"", b""
    for event in split_events(encode_stream(dialect, "", text)):
        received, output = received + event, output + reply.feed(event)
        assert ("build" in join_arguments(received)) == ("build" in join_arguments(output))
    output += reply.close()

    assert json.loads(join_arguments(output)) == OWN
    assert join_arguments(output) == reply.extractor.turn.calls[0].written
    if dialect == "responses":
        *_, arguments_done, item_done, completed = parse_events(output)
        holders = arguments_done, item_done["item"], completed["response"]["output"][-1]
        assert {holder["arguments"] for holder in holders} == {join_arguments(output)}


@pytest.mark.parametrize("text", ["Go.", f"Go. <CHISEL_PLAN>{json.dumps(STEPS)}</CHISEL_PLAN>"])
def test_a_keep_alive_is_an_event_that_changes_nothing_at_any_point(dialect, text):
    events = split_events(encode_stream(dialect, text, json.dumps(OWN if "SECRET" in text else PLANNED)))
    reply, output = create_reply(dialect), b""
    for event in events[:-1]:
        output += reply.feed(event)
        keep_alive = reply.encode_keep_alive()
        assert len(parse_events(keep_alive)) == 1
        output += keep_alive
    output += reply.feed(events[-1]) + reply.close()
    assert b"SECRET" not in output
    assert (json.loads(join_arguments(output)), list(reply.extractor.drafts)) == (OWN, ["call_1"])


def test_a_chat_call_is_complete_before_the_next_call_or_text_begins():
    parts = {"name": "bash", "arguments": '{"command": '}, {"arguments": '"a"}'}
    chunks = [build_chunk({"tool_calls": [{"id": call_id, "function": part}]}) for call_id in "kl" for part in parts]
    output = create_reply("chat", asks_for_tag=False).feed(encode_sse(*chunks, build_chunk({"content": "\n"})))
    assert [join_arguments(event) for event in split_events(output)] == ['{"command": ', '"a"', "}"] * 2 + [""]


def test_a_chat_call_in_a_later_choice_is_extracted():
    choices = [{"index": 0, "message": {"content": "Hi"}}, {"index": 1, "message": CHAT_CALLS}]
    deltas = [{"index": choice["index"], "delta": choice["message"]} for choice in choices]
    for output, reply in (
        rewrite_body("chat", {"choices": choices}),
        feed_reply("chat", encode_sse({"choices": deltas}, "[DONE]")),
    ):
        assert b"SECRET" not in output
        assert b"build" in output
        assert (reply.ending, reply.extractor.turn.text, reply.extractor.drafts["k"].steps) == (
            Ending.COMPLETE,
            "Hi",
            STEPS,
        )


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("chat", {"choices": [{"message": {"function_call": FUNCTION}}]}),
        ("chat", {"choices": [{"message": CHAT_CALLS}] * 2}),
        ("chat", {"choices": [{"message": CHAT_CALLS, "finish_reason": "error"}]}),
        ("chat", {"choices": [{"message": CHAT_CALLS}], "error": {"message": "x"}}),
        ("chat", {"choices": [None, {"message": CHAT_CALLS}]}),
        ("chat", {"choices": [{"delta": CHAT_CALLS}]}),
        ("messages", {"content": [7, BLOCK]}),
        ("messages", {"content": BLOCK}),
        ("messages", {"content": [BLOCK | {"type": "future_tool_use"}]}),
        ("responses", {"output": ITEM}),
        ("responses", {"output": [ITEM | {"type": "future_call"}]}),
    ],
)
def test_an_unexpected_body_loses_its_plan_and_is_not_a_success(dialect, body):
    output, reply = rewrite_body(dialect, body)
    assert (b"SECRET" in output, b"build" in output) == (False, True)
    assert reply.ending is not Ending.COMPLETE


def build_input_deltas(text):
    deltas = [{"type": "input_json_delta", "partial_json": character} for character in text]
    return [{"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas]


@pytest.mark.parametrize(
    ("dialect", "events"),
    [
        ("chat", [build_chunk({"function_call": FUNCTION}), "[DONE]"]),
        ("chat", [{"choices": [{"message": CHAT_CALLS}]}, "[DONE]"]),
        ("chat", [{"choices": {"delta": CHAT_CALLS}}, "[DONE]"]),
        ("chat", [{"choices": [{"delta": {}}, {"delta": CHAT_CALLS}], "error": "x"}]),
        ("chat", [build_chunk({"tool_calls": [None, *CHAT_CALLS["tool_calls"]]}), "[DONE]"]),
        ("chat", [json.dumps(build_chunk(CHAT_CALLS))[:-1], "[DONE]"]),
        ("chat", [json.dumps([build_chunk(CHAT_CALLS)]), "[DONE]"]),
        ("messages", [{"type": "content_block_start", "block": BLOCK}, {"type": "message_stop"}]),
        ("messages", [{"type": "content_block_start", "content_block": BLOCK | {"type": "future_tool_use"}}]),
        ("messages", [*build_input_deltas(json.dumps(PLANNED)), {"type": "message_stop"}]),
        ("messages", [{"type": "content_block_stop", "content_block": BLOCK}]),
        ("messages", [{"type": "message_stop", "message": {"content": [BLOCK]}}]),
        ("messages", [{"type": "error", "message": {"content": [BLOCK]}}]),
        ("responses", [{"type": "response.in_progress", "response": {"output": [ITEM]}}]),
        ("responses", [{"type": "response.output_item.done", "item": [ITEM]}]),
        ("responses", [{"type": "response.output_item.done", "item": ITEM | {"type": "future_call"}}]),
        ("responses", [{"type": "response.failed", "response": {"output": [ITEM]}}]),
        ("responses", [{"type": "response.completed", "response": {"output": ITEM}}]),
    ],
)
def test_an_unexpected_event_loses_its_plan_and_is_not_a_success(dialect, events):
    output, reply = feed_reply(dialect, encode_sse(*events))
    assert "SECRET" not in output.decode() + (join_arguments(output) if dialect == "messages" else "")
    assert reply.ending is not Ending.COMPLETE


def test_an_unparsable_event_inside_a_call_ends_the_stream_with_an_error(dialect):
    events = split_events(encode_stream(dialect, "", json.dumps(PLANNED)))
    index = next(index for index, event in enumerate(events) if "then" in join_arguments(b"".join(events[: index + 1])))
    events[index] = events[index].rstrip()[:-1] + b"\n\n"
    output, reply = feed_reply(dialect, *events)
    assert (reply.ending, b"SECRET" in output) == (Ending.ERROR, False)
    assert "Foregone" in parse_events(output)[-1]["error"]["message"]


def test_an_unparsable_body_with_a_plan_becomes_an_error(dialect):
    output = create_reply(dialect).rewrite(json.dumps(build_body(dialect, "", PLANNED)).encode()[:-1])
    assert "Foregone" in json.loads(output)["error"]["message"]


def test_a_server_tool_keeps_its_own_then_argument():
    body = {"content": [BLOCK | {"type": "mcp_tool_use"}], "stop_reason": "end_turn"}
    output, reply = rewrite_body("messages", body)
    assert (json.loads(output), reply.ending) == (body, Ending.COMPLETE)


def test_a_providers_verdicts_pass_unchanged():
    verdicts = {"stop_reason": "tool_use", "safeguard_results": [{"tool_uses": {"k": {"input": PLANNED}}}]}
    event = encode_sse({"type": "message_delta", "delta": verdicts})
    assert (
        event
        in feed_reply("messages", encode_sse({"type": "message_start", "message": {"content": [BLOCK]}}), event)[0]
    )
    assert json.loads(rewrite_body("messages", {"content": [BLOCK]} | verdicts)[0]).items() >= verdicts.items()


@pytest.mark.parametrize("value", ["Infinity", "-Infinity", "NaN", "[" * 600 + "]" * 600], ids=lambda text: text[:9])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_plan_that_cannot_be_stored_is_rejected_and_its_call_is_kept(dialect, value, is_streamed):
    arguments = OWN | {"then": [{"tool": "bash", "args": {"workdir": json.loads(value)}}]}
    if is_streamed:
        _, reply = feed_reply(dialect, encode_stream(dialect, "", json.dumps(arguments)))
    else:
        _, reply = rewrite_body(dialect, build_body(dialect, "", arguments))
    (call,), (draft,) = reply.extractor.turn.calls, reply.extractor.drafts.values()
    assert exact_json.loads(draft.written) == call.arguments == OWN
    assert read_steps(draft.steps, call, TOOLS, 16).reason == "malformed"


@pytest.mark.parametrize(("text", "plan"), [("", {"then": STEPS}), ("<CHISEL_PLAN>SECRET</CHISEL_PLAN>", {})])
def test_a_call_whose_own_arguments_cannot_be_stored_has_no_plan(dialect, text, plan):
    output, reply = rewrite_body(dialect, build_body(dialect, text, {"workdir": float("inf")} | plan))
    assert (b"SECRET" in output, b"Infinity" in output, reply.extractor.drafts) == (False, True, {})
