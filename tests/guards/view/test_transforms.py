"""Properties that hold for every transform in `HISTORY_TRANSFORMS`, including one that is added later."""

import copy
import json
import random
from dataclasses import replace

import pytest

from guards.history.exchanges import find_newest_signature
from guards.view.pin import Pin
from guards.view.rewrite import HISTORY_TRANSFORMS, rewrite_view
from guards.view.transform import ViewContext
from proxy.pipeline.prefix_cache import encode_request
from tests.fuzz.requests import PROFILE, PROMPT, STEPS, Plan, build_call, read_request
from tests.support.raw import PATHS, build_first_request

SIGNED_LINE = f"\n<HARNESSMM_RECEIPT>0 1 {'0' * 24} {'0' * 64}</HARNESSMM_RECEIPT>"
TURN_COUNT = 30


def generate_requests(rng, dialect):
    """Yield each request of a growing conversation, with its context. Rare events change a transform's state."""
    items, plans, is_reviewed = [{"role": "user", "content": "Go."}], {}, False
    for turn in range(TURN_COUNT):
        call_id, step_ids = f"call{turn}_fg0123456789", tuple(f"foregone{turn:02}{n:022}" for n in (1, 2))
        if rng.random() < 0.97:
            details = STEPS, None, step_ids, "mark", "key", "m", 0, 0, (call_id,)
            plans[call_id] = Plan("bash", {"command": "a"}, "argument", '{"command":"a","then":[]}', *details)
        calls = [(call_id, {"command": "a"}), *zip(step_ids, (step.arguments for step in STEPS), strict=True)]
        for call in calls[: rng.randint(1, 3)]:
            items += build_call(dialect, *call, "output\n" * rng.choice([1, 900]) + rng.choice(["", SIGNED_LINE]))
        is_reviewed ^= rng.random() < 0.1
        body = build_first_request(dialect) | {"input" if dialect == "responses" else "messages": items}
        request = read_request(dialect, json.dumps(body))
        context = ViewContext(PROFILE, request.tools, PROMPT, dict(plans), allows_trimming=True, has_signed_lines=True)
        yield (
            request,
            replace(
                context,
                is_reviewed=is_reviewed,
                newest_signature=find_newest_signature(request.history),
                invalidation="thinking-refused" if rng.random() < 0.05 else None,
            ),
        )


def encode_items(request, view):
    body = encode_request(request, view, request.build_replacements(view.history), None)
    return json.loads(body)[request.history_key]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dialect", PATHS)
def test_a_view_extends_the_last_one_unless_a_record_reports_the_change(dialect, seed):
    pin, previous, extension_count = Pin("conv", "dsh", "planning"), [], 0
    for request, context in generate_requests(random.Random(seed), dialect):
        body = copy.deepcopy(request.body)
        rewrite = rewrite_view(request.history, pin, context)
        pin, items = Pin.from_text(rewrite.pin.to_text()), encode_items(request, rewrite.view)

        assert (request.body, pin) == (body, rewrite.pin)
        if not (rewrite.invalidation or rewrite.events):
            assert items[: len(previous)] == previous
            extension_count += 1
        previous = items
    assert extension_count > TURN_COUNT / 2


@pytest.mark.parametrize("transform", HISTORY_TRANSFORMS, ids=lambda transform: transform.key)
def test_a_transform_gives_the_same_exchanges_without_its_stable_prefix(transform):
    changed_count = 0
    for seed, dialect in enumerate(PATHS):
        state = transform.initial_state
        for request, context in generate_requests(random.Random(seed), dialect):
            history = request.history
            if change := transform.advance_state(history, state, context):
                state = change.state
            rewritten = transform.rewrite_history(history, state, context)
            end = max(1, min(transform.count_stable_exchanges(history, state, context), len(history) - 2))

            assert transform.rewrite_history([history[0], *history[end:]], state, context)[1:] == rewritten[end:]
            changed_count += list(rewritten) != list(history)
    assert changed_count
