"""The totals that back-off reads, on both backends."""

import pytest

from ledger.changes import Event
from ledger.queries.usage import list_conversation_usage
from tests.support.ledgers import build_call_completed

SUBJECT = {"conversation": "conv-1", "harness": "pi", "model": "scripted"}


def build_call(input_tokens, cached, written, tool_calls=1):
    usage = {"input": input_tokens, "cached": cached, "cacheWrite": written, "output": 10}
    return build_call_completed(usage=usage, toolCalls=tool_calls)


def build_renewal(trigger, tokens):
    usage = {"input": tokens, "cached": tokens, "cacheWrite": 0, "output": 0}
    return Event("cache/renewed", SUBJECT | {"trigger": trigger, "usage": usage})


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
@pytest.mark.parametrize("batch_size", [1, 3, 100])
async def test_the_totals_do_not_depend_on_how_records_are_batched(proxy, request, backend, batch_size):
    step = Event("step/substituted", SUBJECT | {"plan": "digest", "step": 1, "stepId": "call_1"})
    events = [
        build_call_completed(status=529, usage=None),
        build_call(5000, 4000, 1000, tool_calls=3),
        Event("plan/stored", SUBJECT | {"plan": "digest", "planBytes": 300, "steps": [{}, {}, {}]}),
        step,
        build_call(6000, 4000, 2000),  # 1,000 cached tokens were lost after the step.
        build_renewal("tools", 6000),
        build_call(7000, 0, 7000),  # No step precedes this miss.
        step,
        build_renewal("step", 7000),
        build_call(8000, 7000, 1000, tool_calls=0),
    ]
    store = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
    await proxy.start([], store=store)
    for start in range(0, len(events), batch_size):
        await proxy.service.ledger.commit(*events[start : start + batch_size])

    [usage] = await proxy.service.ledger.read(lambda session: list_conversation_usage(session, "pi", "scripted", 10))

    assert (usage.calls, usage.input_tokens, usage.renewal_tokens, usage.step_renewal_tokens) == (5, 39000, 13000, 7000)
    assert (usage.tool_calls, usage.tool_replies, usage.planned_steps, usage.substitutions) == (5, 3, 3, 2)
    assert (usage.shared_prefix_tokens, usage.lost_cache_tokens) == (4000, 1000)
