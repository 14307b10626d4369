"""A folded request has no step, keeps all results and extends the previous one; a mutated one is parsed or relayed."""

import json
from itertools import pairwise

from guards import exact_json
from guards.history.entries import Turn
from guards.history.exchanges import list_results
from guards.plans.decision import DecisionContext, decide_next_step
from guards.plans.execution import find_plan_executions
from guards.plans.guard import Guard
from guards.plans.plan import Plan, Step
from guards.plans.prompt import PlanPrompt
from guards.view.pin import Pin
from guards.view.rewrite import rewrite_view
from guards.view.transform import ViewContext
from proxy.dialects import find_route
from proxy.dialects.request import UNREADABLE
from proxy.pipeline.prefix_cache import encode_request
from proxy.profiles import load_profiles
from tests.support.raw import PATHS, build_first_request

PROFILE = load_profiles([])["dsh"]
PROMPT = PlanPrompt("rev", "Plan ahead.", {"type": "array"}, None, True, 16, False)
REMINDER = "background job bash-1 finished [status: completed, exit code: 0]. Read its output with job_output."
FRAGMENTS = ("\n", "é🦊", "\ud83d", '"', "\\", "[then 1: bash #mark]", "[exit code: 1]", "<HARNESSMM_RECEIPT>")
STEPS = tuple(Step(n, n - 1, "bash", {"command": f"step {n}"}, Guard()) for n in (1, 2))


def build_call(dialect, call_id, arguments, output):
    """A call and its result."""
    function = {"name": "bash", "arguments": json.dumps(arguments)}
    use = {"type": "tool_use", "id": call_id, "name": "bash", "input": arguments}
    return {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call_id, "content": output},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "signature": call_id}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": output}]},
        ],
        "responses": [
            {"type": "function_call", "call_id": call_id} | function,
            {"type": "function_call_output", "call_id": call_id, "output": output},
        ],
    }[dialect]


def generate_conversation(choices, dialect):
    """The history at each of the provider's turns, the plans that are still stored, and what the tools printed."""
    histories, plans, outputs = [[{"role": "user", "content": "Go."}]], {}, []
    for turn in range(1 + choices.draw_integer(3)):
        call_id, step_ids = f"call{turn}_fg0123456789", tuple(f"foregone{turn}{n:023}" for n in (1, 2))
        channel, written = choices.draw_element([("argument", '{"command":"a","then":[]}'), ("text", "<CHISEL_PLAN>")])
        if choices.draw_integer(4) < 3:
            details = STEPS, None, step_ids, "mark", "key", "m", 0, 0, (call_id,)
            plans[call_id] = Plan("bash", {"command": "a"}, channel, written, *details)
        calls = [(call_id, {"command": "a"}), *zip(step_ids, (step.arguments for step in STEPS), strict=True)]
        history = histories[-1][:]
        for call in calls[: 3 - choices.draw_integer(3)]:
            outputs.append(output := f"output {len(outputs)}" + choices.draw_text(FRAGMENTS, 4))
            history += build_call(dialect, *call, choices.draw_element([output, [{"type": "text", "text": output}]]))
            history += [{"role": "user", "content": text} for text in choices.draw_element([[], [REMINDER], ["Stop."]])]
        histories.append(history)
    return histories[1:], plans, outputs


def read_request(dialect, body):
    return find_route("POST", PATHS[dialect]).dialect.read_request(exact_json.loads(body))


def build_upstream_request(dialect, request, plans, pin):
    """Return the upstream request and its pin."""
    original, newest = exact_json.dumps(request.body), request.history[-1]
    decision_context = DecisionContext(PROFILE, request.tools, request.allows_tool, "key", "m", 0)
    decide_next_step(newest, find_plan_executions(newest, plans), decision_context)
    context = ViewContext(PROFILE, request.tools, PROMPT, plans, detect_quirks=request.detect_quirks)
    rewrite = rewrite_view(request.history, pin, context)
    body = encode_request(request, rewrite.view, request.build_replacements(rewrite.view.history), None)
    assert exact_json.dumps(request.body) == original
    return read_request(dialect, body), rewrite.pin


def check(choices):
    dialect = choices.draw_element(list(PATHS))
    histories, plans, outputs = generate_conversation(choices, dialect)
    pin, views = Pin("conv", "dsh", "planning"), []
    for history in histories:
        body = build_first_request(dialect) | {"input" if dialect == "responses" else "messages": history}
        sent, pin = build_upstream_request(dialect, read_request(dialect, json.dumps(body)), plans, pin)
        views.append((sent.items, pin))
    call_ids = [call.id for exchange in sent.history for call in exchange.calls]
    call_ids += [result.call_id for result in list_results(sent.history)]
    assert not any("foregone" in call_id or "_fg" in call_id for call_id in call_ids)
    entries = [entry for exchange in sent.history for entry in exchange.following]
    text = "".join(entry.text for entry in entries if not isinstance(entry, Turn))
    offsets = [text.index(output) for output in outputs]
    assert offsets == sorted(offsets)
    assert text.count("Stop.") == json.dumps(body).count("Stop.")
    for (before, old_pin), (after, new_pin) in pairwise(views):
        assert after[: len(before)] == before or (old_pin.transforms and old_pin != new_pin)
    try:
        mutated = read_request(dialect, json.dumps(choices.mutate(body)))
    except UNREADABLE:
        return
    build_upstream_request(dialect, mutated, plans, pin)
