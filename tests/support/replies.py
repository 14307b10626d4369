"""Feeding provider replies directly to a dialect's state machine."""

import json

from guards.history.tools import Tool
from guards.plans.extractor import PlanExtractor
from guards.plans.prompt import PlanPrompt
from proxy.demo.scripted import Message, ToolCall, Usage, chat, messages, responses
from proxy.dialects import find_route
from tests.support.raw import PATHS, parse_events

WRITERS = {"chat": chat, "messages": messages, "responses": responses}
TOOLS = {"bash": Tool("bash", {"properties": {"command": {}, "workdir": {}}})}


def create_extractor(asks_for_tag=True):
    return PlanExtractor(PlanPrompt("rev", "Plan ahead.", {"type": "array"}, None, asks_for_tag, 16, False), TOOLS)


def create_reply(dialect, asks_for_tag=True):
    return find_route("POST", PATHS[dialect]).dialect.read_reply(create_extractor(asks_for_tag))


def feed_reply(dialect, *chunks, asks_for_tag=True):
    """Return the bytes that the harness receives, and the reply."""
    reply = create_reply(dialect, asks_for_tag)
    return b"".join(map(reply.feed, chunks)) + reply.close(), reply


def rewrite_body(dialect, body):
    reply = create_reply(dialect)
    return reply.rewrite(json.dumps(body).encode()), reply


def build_turn(text, arguments):
    return Message("assistant", text, [ToolCall("bash", arguments, "call_1")], "Hm é.", "sig")


def encode_stream(dialect, text, arguments):
    request = {"model": "m", "stream_options": {"include_usage": True}}
    return "".join(WRITERS[dialect].stream(request, build_turn(text, arguments), Usage(100, 40, 7))).encode()


def build_body(dialect, text, arguments):
    return WRITERS[dialect].reply({"model": "m"}, build_turn(text, arguments), Usage(100, 40, 7))


def join_arguments(stream):
    """Concatenate the argument deltas of a stream in any dialect."""
    fragments = []
    for event in parse_events(stream):
        if event.get("type") == "response.function_call_arguments.delta":
            fragments.append(event["delta"])
        elif event.get("type") == "content_block_delta":
            fragments.append(event["delta"].get("partial_json", ""))
        for choice in event.get("choices", []):
            fragments += [call["function"].get("arguments", "") for call in choice["delta"].get("tool_calls", [])]
    return "".join(fragments)
