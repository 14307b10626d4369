import pytest

from guards.history.tools import Tool
from proxy.dialects import find_route
from proxy.dialects.dialect import StepReply
from tests.support.raw import PATHS, build_first_request, encode_sse
from tests.support.replies import create_reply, feed_reply, rewrite_body


def build_iteration(iteration_type, input_tokens, output_tokens, **fields):
    return {"type": iteration_type, "input_tokens": input_tokens, "output_tokens": output_tokens} | fields


def test_messages_iterations_are_summed_and_the_last_message_is_the_context():
    cache = {"cache_read_input_tokens": 50, "cache_creation_input_tokens": 30}
    cache["cache_creation"] = {"ephemeral_1h_input_tokens": 20, "ephemeral_5m_input_tokens": 10}
    iterations = [
        build_iteration("compaction", 180_000, 3000),
        build_iteration("message", 1000, 100, **cache),
        build_iteration("advisor_message", 500, 5),
    ]
    start = {"input_tokens": 1000, "output_tokens": 1} | cache
    end = {"output_tokens": 100, "iterations": iterations, "output_tokens_details": {"thinking_tokens": 60}}
    events = {"type": "message_start", "message": {"usage": start}}, {"type": "message_delta", "usage": end}

    expected = {"input": 181_580, "cached": 50, "cacheWrite": 30, "output": 3105}
    expected |= {"cacheWriteLong": 20, "reasoning": 60, "context": 1180}
    assert feed_reply("messages", encode_sse(*events))[1].usage == expected
    assert rewrite_body("messages", {"content": [], "usage": start | end})[1].usage == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"total_tokens": 110}, {}),
        ({"total_tokens": 500}, {"output": 400, "reasoning": 390}),
        ({"total_tokens": 110, "completion_tokens_details": {"reasoning_tokens": 4}}, {"reasoning": 4}),
        ({"total_tokens": 150, "prompt_tokens_details": {"cached_tokens": 40}}, {"cached": 40}),
        ({"total_tokens": "x", "completion_tokens_details": []}, {}),
    ],
)
def test_chat_reasoning_tokens_are_counted_once(fields, expected):
    usage = {"prompt_tokens": 100, "completion_tokens": 10} | fields
    _, reply = rewrite_body("chat", {"choices": [{"message": {}}], "usage": usage})
    assert reply.usage == {"input": 100, "cached": 0, "cacheWrite": 0, "output": 10} | expected


def test_responses_reports_long_cache_writes_and_reasoning():
    details = {"cache_write_tokens": 30, "cache_write_tokens_details": {"ttl_12h_tokens": 20, "ttl_30m_tokens": 10}}
    usage = {"input_tokens": 100, "input_tokens_details": details, "output_tokens": 9}
    _, reply = rewrite_body("responses", {"usage": usage | {"output_tokens_details": {"reasoning_tokens": 4}}})
    assert reply.usage == {
        "input": 100,
        "cached": 0,
        "cacheWrite": 30,
        "output": 9,
        "cacheWriteLong": 20,
        "reasoning": 4,
    }


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_step_without_cached_tokens_reports_no_usage(dialect, is_streamed):
    codec = find_route("POST", PATHS[dialect]).dialect
    request = codec.read_request(build_first_request(dialect, is_streamed, stream_options={"include_usage": True}))
    reply = create_reply(dialect)
    output = reply.rewrite(codec.write_step(request, StepReply("k", Tool("bash", {}), {"command": "a"}, None, 0)))
    assert (reply.is_finished, reply.usage) == (True, None)
    # Anthropic's SDKs read `usage` unconditionally.
    assert (b'"output_tokens"' in output or b"total_tokens" in output) == (dialect == "messages")
