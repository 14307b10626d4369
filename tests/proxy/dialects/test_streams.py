"""Irregular replies, as real providers send them, fed directly to the state machines."""

import json
from itertools import groupby
from operator import itemgetter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from proxy.dialects.reply import Ending
from tests.support.agent import DIALECTS
from tests.support.proxy_fixture import step, tag
from tests.support.raw import build_chunk, encode_sse, parse_events
from tests.support.replies import encode_stream, feed_reply, join_arguments

PLANNED = json.dumps({"command": "echo é🦊", "then": [step("SECRET")]}, ensure_ascii=False)
VISIBLE = '{"command": "echo é🦊"}'


STREAMS = {
    (dialect, channel): encode_stream(dialect, *turn_fields)
    for dialect in DIALECTS
    for channel, turn_fields in {
        "argument": ("Text é🦊 <CHISEL", PLANNED),
        "text": ("Text é🦊\n" + tag(step("SECRET")), VISIBLE),
        "tag alone": (tag(step("SECRET")), VISIBLE),
    }.items()
}


@pytest.mark.parametrize(("dialect", "channel"), STREAMS)
@given(data=st.data(), newline=st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_no_split_of_the_bytes_and_no_line_ending_changes_the_result(dialect, channel, data, newline):
    expected, unsplit = feed_reply(dialect, STREAMS[dialect, channel])
    stream = STREAMS[dialect, channel].replace(b"\n", newline)
    offsets = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=40)))
    output, reply = feed_reply(
        dialect, *(stream[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True))
    )

    assert output == expected
    assert (reply.extractor.drafts, reply.usage) == (unsplit.extractor.drafts, unsplit.usage)


@pytest.mark.parametrize(("dialect", "channel"), STREAMS)
def test_a_byte_at_a_time_hides_the_plan_and_reads_the_usage(dialect, channel):
    stream = STREAMS[dialect, channel].replace(b"\n", b"\r\n").replace(b"data: ", b"data:")
    output, reply = feed_reply(dialect, b"\xef\xbb\xbf", *(stream[index : index + 1] for index in range(len(stream))))
    assert b"SECRET" not in output
    assert "SECRET" in reply.extractor.drafts["call_1"].written
    assert reply.usage == {"input": 100, "cached": 40, "cacheWrite": 0, "output": 7}


@pytest.mark.parametrize(("dialect", "channel"), STREAMS)
def test_a_stream_truncated_anywhere_before_its_finish_is_unfinished_and_shows_no_plan(dialect, channel):
    stream = STREAMS[dialect, channel]
    finish = {"chat": b'"tool_calls"}', "messages": b"message_delta", "responses": b"response.completed"}[dialect]
    for end in range(0, stream.index(finish), 37):
        output, reply = feed_reply(dialect, stream[:end])
        assert not reply.is_finished
        assert b"SECRET" not in output


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(text=st.lists(st.sampled_from(['"tool_calls":[', '"type":"text_delta"', "\n", "é", "word " * 60])).map("".join))
@pytest.mark.parametrize("asks_for_tag", [False, True])
def test_an_event_at_a_time_gives_the_same_turn_as_all_at_once(dialect, asks_for_tag, text):
    stream = encode_stream(dialect, text, PLANNED)
    expected, unsplit = feed_reply(dialect, stream, asks_for_tag=asks_for_tag)
    output, reply = feed_reply(
        dialect, *(event + b"\n\n" for event in stream.split(b"\n\n")[:-1]), asks_for_tag=asks_for_tag
    )
    assert output == expected
    assert (reply.extractor.turn.text, reply.extractor.drafts, reply.usage) == (
        text,
        unsplit.extractor.drafts,
        unsplit.usage,
    )


def build_fragment(arguments, name=None, **fields):
    return build_chunk({"tool_calls": [fields | {"function": {"name": name, "arguments": arguments}}]})


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        pytest.param(
            [build_fragment('{"d":', "ls", id="k1"), build_fragment("1}")], [("k1", "ls", '{"d":1}')], id="no index"
        ),
        pytest.param(
            [build_fragment("{}", "ls", id="k1", index=0), build_fragment({"d": 1}, "ls", id="k2", index=0)],
            [("k1", "ls", "{}"), ("k2", "ls", '{"d":1}')],
            id="one index for two calls, and object arguments",
        ),
        pytest.param(
            [build_fragment(part, "ls", id="k1", index=0) for part in ('{"d"', ":", "1}")],
            [("k1", "ls", '{"d":1}')],
            id="id and name repeated",
        ),
        pytest.param(
            [
                build_fragment("", "l", id="k1", index=0),
                build_fragment("{", "s", id="", index=0),
                build_fragment("}", "", index=0),
            ],
            [("k1", "ls", "{}")],
            id="split name, empty id",
        ),
        pytest.param(
            [build_fragment('{"d":', "ls", id="k1", index=0), build_fragment("1}", id="k2", index=0)],
            [("k1", "ls", '{"d":1}')],
            id="a new id on each fragment",
        ),
        pytest.param(
            [build_fragment("{", "a", id="k1", index=1), build_fragment("{", "b", id="k2", index=2)]
            + [build_fragment("}", index=index) for index in (1, 2)],
            [("k1", "a", "{}"), ("k2", "b", "{}")],
            id="interleaved, counting from 1",
        ),
        pytest.param(
            [build_fragment("{}", "a"), build_fragment("\n", "a")], [("", "a", "{}\n")], id="name repeated, no id"
        ),
        pytest.param(
            [build_fragment("{}", "a"), build_fragment({}, "b")], [("", "a", "{}"), ("", "b", "{}")], id="no ids"
        ),
        pytest.param(
            [build_fragment("{}", "a", id="k"), build_fragment("{}", "b", id="k")],
            [("k", "a", "{}"), ("k", "b", "{}")],
            id="one id for two calls",
        ),
        pytest.param(
            [build_fragment(part, "ls", id="k1", index=0) for part in ('{"d":', "1}", '{"d":1}')],
            [("k1", "ls", '{"d":1}')],
            id="the whole call repeated",
        ),
    ],
)
def test_chat_fragments_join_into_the_intended_calls(fragments, expected):
    output, _ = feed_reply("chat", encode_sse(*fragments, build_chunk(finish="stop"), "[DONE]"))
    *events, last = parse_events(output)
    parts = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
    calls = {index: list(group) for index, group in groupby(parts, itemgetter("index"))}
    assert [
        (call[0]["id"], call[0]["function"]["name"], "".join(part["function"]["arguments"] for part in call))
        for call in calls.values()
    ] == expected
    assert list(calls) == list(range(len(expected)))
    assert last["choices"][0]["finish_reason"] == "stop"


def test_chat_text_a_call_and_the_finish_in_one_chunk_arrive_in_order():
    call = {"id": "k", "function": {"name": "bash", "arguments": PLANNED}, "extra_content": {"google": "sig"}}
    output, _ = feed_reply(
        "chat", encode_sse(build_chunk({"content": "Hi", "tool_calls": [call]}, "tool_calls") | {"usage": {"n": 1}})
    )
    text, calls, finish = parse_events(output)
    assert text["choices"][0]["delta"] == {"role": "assistant", "content": "Hi"}
    (sent,) = calls["choices"][0]["delta"]["tool_calls"]
    assert (join_arguments(output), sent["extra_content"]) == (VISIBLE, {"google": "sig"})
    assert (finish["choices"][0]["finish_reason"], finish["usage"]) == ("tool_calls", {"n": 1})


CALLS = {"tool_calls": [{"id": "k", "function": {"name": "bash", "arguments": PLANNED}}]}


@pytest.mark.parametrize(
    ("chunks", "ending"),
    [
        ([build_chunk(CALLS) | {"usage": [1]}], Ending.COMPLETE),
        (
            [build_chunk(CALLS), {"choices": [{"delta": {}, "message": CALLS, "finish_reason": "stop"}]}],
            Ending.COMPLETE,
        ),
        ([build_chunk(CALLS, "error")], Ending.ERROR),
    ],
    ids=["invalid usage", "the message repeated", "beside an error"],
)
def test_no_chat_chunk_carries_a_plan_past_the_filter(chunks, ending):
    output, reply = feed_reply("chat", encode_sse(*chunks, "[DONE]"))
    assert b"SECRET" not in output
    assert (reply.ending, b"echo" in output) == (ending, ending is Ending.COMPLETE)


def test_comments_unknown_events_and_chunks_without_a_delta_pass_unchanged(dialect):
    unexpected = b": PROCESSING\n\n" + encode_sse(
        {"choices": []}, {"choices": [{"index": 0}]}, {"type": "new", "choices": 7}, "[1]"
    )
    assert feed_reply(dialect, unexpected)[0] == unexpected


def test_data_over_several_lines_is_one_event():
    event = json.dumps(build_fragment(PLANNED, "bash", id="k"), indent=1).replace("\n", "\ndata: ")
    output, reply = feed_reply("chat", encode_sse(event, "[DONE]"))
    assert b"SECRET" not in output
    assert reply.extractor.drafts["k"].written == PLANNED


def test_an_error_event_is_relayed_and_leaves_the_turn_unfinished(dialect):
    stream = STREAMS[dialect, "argument"]
    error = encode_sse({"type": "error", "error": {"message": "overloaded"}})
    output, reply = feed_reply(
        dialect, stream[: stream.rindex(b"\n\n", 0, len(stream) // 2) + 2], error, encode_sse("[DONE]")
    )
    assert error in output
    assert reply.ending is Ending.ERROR


ITEM = {"type": "function_call", "id": "fc_1", "call_id": "k", "name": "bash", "arguments": PLANNED}


@pytest.mark.parametrize(("done", "output"), [([ITEM], []), ([], [ITEM]), ([ITEM], [ITEM])])
def test_a_responses_call_is_found_in_any_event(done, output):
    finished = [{"type": "response.output_item.done", "output_index": 0, "item": item} for item in done]
    output, reply = feed_reply(
        "responses", encode_sse(*finished, {"type": "response.completed", "response": {"output": output}})
    )
    assert b"SECRET" not in output
    assert [call.written for call in reply.extractor.turn.calls] == [VISIBLE]


@pytest.mark.parametrize("channel", ["argument", "text", "tag alone"])
@pytest.mark.parametrize(
    "omitted",
    [("item.added",), (".done",), (".delta",), ("item.added", ".delta"), (".added", ".delta", ".done")],
    ids="+".join,
)
def test_a_responses_plan_is_hidden_whichever_events_are_omitted(channel, omitted):
    events = [event for event in parse_events(STREAMS["responses", channel]) if not event["type"].endswith(omitted)]
    output, reply = feed_reply("responses", encode_sse(*events))
    assert b"SECRET" not in output
    assert "SECRET" in reply.extractor.drafts["call_1"].written
    assert [call.written for call in reply.extractor.turn.calls] == [VISIBLE]


def test_responses_calls_that_share_an_index_keep_their_own_ids_and_arguments():
    items = [ITEM | {"id": f"fc_{name}", "call_id": name, "arguments": ""} for name in "ab"]
    events = [{"type": "response.output_item.added", "item": item} for item in items]
    events += [{"type": "response.function_call_arguments.delta", "item_id": f"fc_{x}", "delta": x} for x in "ab"]
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    _, reply = feed_reply("responses", encode_sse(*events, {"type": "response.completed", "response": {}}))
    assert [(call.id, call.written) for call in reply.extractor.turn.calls] == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize("channel", ["argument", "text", "tag alone"])
def test_a_messages_plan_is_hidden_in_blocks_without_an_index(channel):
    events = [
        {key: event[key] for key in event if key != "index"} for event in parse_events(STREAMS["messages", channel])
    ]
    output, reply = feed_reply("messages", encode_sse(*events))
    assert b"SECRET" not in output
    assert "SECRET" in reply.extractor.drafts["call_1"].written


def test_a_responses_tag_that_comes_without_deltas_is_hidden():
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi. " + tag()}]}
    items = [message, ITEM | {"arguments": VISIBLE}]
    done = [
        {"type": "response.output_item.done", "output_index": index, "item": item} for index, item in enumerate(items)
    ]
    output, reply = feed_reply(
        "responses", encode_sse(*done, {"type": "response.completed", "response": {"output": items}})
    )
    assert [event["item"] for event in parse_events(output)[:2]] == parse_events(output)[2]["response"]["output"]
    assert parse_events(output)[0]["item"]["content"][0]["text"] == "Hi."
    assert reply.extractor.drafts["k"].written == " " + tag()


@pytest.mark.parametrize("unexpected", [{"tools": 1}, {"tools": ["bash"]}, {"output": [None, ITEM]}])
def test_a_final_response_with_unexpected_members_still_ends_the_turn(unexpected):
    output, _ = feed_reply(
        "responses", encode_sse({"type": "response.completed", "response": {"output": [ITEM]} | unexpected})
    )
    assert parse_events(output)[-1]["response"]["output"][-1]["arguments"] == VISIBLE


def test_a_response_does_not_echo_the_plan_prompt():
    tools = [{"type": "function", "name": "bash", "parameters": {"properties": {"command": {}, "then": {}}}}]
    created = {"type": "response.created", "response": {"instructions": "Theirs.\n\nPlan ahead.", "tools": tools}}
    (event,) = parse_events(feed_reply("responses", encode_sse(created))[0])
    assert event["response"]["instructions"] == "Theirs."
    assert event["response"]["tools"][0]["parameters"] == {"properties": {"command": {}}}


def test_messages_blocks_keep_their_order_around_a_call_with_its_input_at_the_start():
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "s"},
        {"type": "tool_use", "id": "k", "name": "bash", "input": json.loads(PLANNED)},
        {"type": "redacted_thinking", "data": "r"},
    ]
    events = [
        event
        for index, block in enumerate(blocks)
        for event in (
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_stop", "index": index},
        )
    ]
    output = parse_events(feed_reply("messages", encode_sse(*events, {"type": "message_stop"}))[0])
    assert json.loads(output[3]["delta"]["partial_json"]) == json.loads(VISIBLE)
    assert output[:2] + output[4:-1] == events[:2] + events[3:]


def test_an_event_with_an_infinite_number_loses_its_plan_too():
    output, reply = feed_reply(
        "chat", encode_sse(build_fragment(PLANNED, "bash", id="k") | {"logprob": float("-inf")}, "[DONE]")
    )
    assert b"SECRET" not in output
    assert reply.extractor.drafts["k"].written == PLANNED


def test_an_unstreamed_reply_instead_of_a_stream_is_rewritten():
    call = {"id": "k", "function": {"name": "bash", "arguments": PLANNED}}
    output, reply = feed_reply(
        "chat", json.dumps({"choices": [{"message": {"tool_calls": [call]}}]}, indent=1).encode()
    )
    assert json.loads(output)["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == VISIBLE
    assert reply.is_finished


@pytest.mark.parametrize(
    "body", [{"status": "failed", "output": [ITEM]}, {"instructions": "Plan ahead.", "output": []}]
)
def test_an_unstreamed_response_shows_no_plan_and_no_instruction_however_it_ended(body):
    output, _ = feed_reply("responses", json.dumps(body).encode())
    assert json.loads(output).keys() == body.keys()
    assert b"SECRET" not in output
    assert b"Plan ahead" not in output


def test_a_call_inside_message_start_loses_its_plan():
    call = {"type": "tool_use", "id": "k", "name": "bash", "input": json.loads(PLANNED)}
    output, _ = feed_reply("messages", encode_sse({"type": "message_start", "message": {"content": [call]}}))
    assert parse_events(output)[0]["message"]["content"] == [call | {"input": json.loads(VISIBLE)}]
