"""In every dialect the plan is removed and the rest is preserved, streamed or not; a mutated reply raises nothing."""

import json

from guards.plans.plan_tag import CLOSE, OPEN
from proxy.demo.scripted import Message, ToolCall, Usage
from tests.support.raw import encode_sse, parse_events
from tests.support.replies import WRITERS, create_reply

STEPS = [{"tool": "bash", "args": {"command": "SECRET"}}]
TOKENS = ("a", " ", "\n", "`", "```", "<", OPEN, CLOSE, "é🦊", '"', "\\", '"then":', "{", "}", "]", ",")


def feed_chunks(dialect, chunks):
    reply = create_reply(dialect)
    return b"".join(map(reply.feed, chunks)) + reply.close(), reply.extractor


def build_events(dialect, text, arguments):
    turn = Message(
        "assistant",
        text,
        [ToolCall("bash", call_arguments, f"k{index}") for index, call_arguments in enumerate(arguments)],
        "Hm.",
        "s",
    )
    return turn, parse_events("".join(WRITERS[dialect].stream({"model": "m"}, turn, Usage(9, 0, 1))).encode())


def check_valid_reply(choices, dialect):
    text = choices.draw_text(TOKENS, 6) + choices.draw_element(["", f"{OPEN}[]{CLOSE}"])
    calls = [{"command": choices.draw_text(TOKENS, 4)} for _ in range(choices.draw_integer(3))]
    turn, events = build_events(dialect, text, [call | choices.draw_element([{}, {"then": STEPS}]) for call in calls])
    output, streamed_extractor = feed_chunks(dialect, choices.split_randomly(encode_sse(*events)))
    unstreamed = create_reply(dialect)
    output += unstreamed.rewrite(json.dumps(WRITERS[dialect].reply({"model": "m"}, turn, Usage(9, 0, 1))).encode())

    for extractor in (streamed_extractor, unstreamed.extractor):
        tag = "".join(draft.written for draft in extractor.drafts.values() if draft.channel == "text")
        assert extractor.turn.text + tag == text
        assert [call.arguments for call in extractor.turn.calls] == calls
    assert streamed_extractor.drafts.keys() == unstreamed.extractor.drafts.keys()
    assert b"SECRET" not in output
    assert tag == "" or OPEN in str(streamed_extractor.turn) or OPEN.encode() not in output


def check_invalid_plan(choices, dialect):
    plan = json.dumps(STEPS) + "}"
    index = choices.draw_integer(len(plan))
    plan = plan[:index] + choices.draw_text('[]{}",\\\n', 2) + plan[index + choices.draw_integer(len(plan)) :]
    _, events = build_events(dialect, "", [f'{{"command": {json.dumps(choices.draw_text(TOKENS, 4))}, "then": {plan}'])
    output, extractor = feed_chunks(dialect, [encode_sse(*events)])
    # A surplus bracket can turn a step's members into the call's own, in JSON that is valid.
    assert b"SECRET" not in output or isinstance(extractor.turn.calls[0].arguments, dict), plan


def check_mutated_reply(choices, dialect):
    text, arguments = choices.draw_element(
        [("Hi.", {"then": STEPS}), (f"{OPEN}[]{CLOSE}", {}), (f"Hi {OPEN}{CLOSE}", {})]
    )
    turn, events = build_events(dialect, text, [arguments])
    if choices.draw_integer(2):
        unstreamed = WRITERS[dialect].reply({"model": "m"}, turn, Usage(9, 0, 1))
        assert json.loads(create_reply(dialect).rewrite(json.dumps(choices.mutate(unstreamed)).encode())) is not None
    else:
        stream = encode_sse(*map(json.dumps, choices.mutate(events)))
        assert feed_chunks(dialect, choices.split_randomly(stream))[0] == feed_chunks(dialect, [stream])[0]


def check(choices):
    choices.draw_element([check_valid_reply, check_invalid_plan, check_mutated_reply])(
        choices, choices.draw_element(list(WRITERS))
    )
