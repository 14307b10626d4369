import pytest

from proxy.improve.rules.triggers import TriggerDetector
from tests.support.ledgers import build_call_completed


def make_call(conversation="c", **overrides):
    return "call/completed", build_call_completed(conversation, **overrides).payload


SUBJECT = {"conversation": "c", "harness": "pi", "model": "scripted"}
REJECTED = "plan/rejected", SUBJECT
SUBSTITUTED = "step/substituted", SUBJECT | {"receipt": {"outcome": "ok"}}
FAILED = make_call(failedTool="bash")


@pytest.mark.parametrize(
    ("records", "kind"),
    [
        ([FAILED] * 3, "tool-failures"),
        ([FAILED, make_call("other"), FAILED, FAILED], "tool-failures"),
        ([FAILED, FAILED, make_call(), FAILED], None),
        ([FAILED, FAILED, SUBSTITUTED, FAILED], None),
        ([FAILED, make_call(failedTool="edit"), FAILED], None),
        ([make_call(failedTool="bash", status=429)] * 2 + [FAILED], None),
        ([REJECTED] * 3, "rejected-plans"),
        ([make_call(name, status=400) for name in "abc"], "refused-requests"),
        ([make_call(status=status) for status in (429, 500, 529, None)] * 9, None),
        ([make_call()] * 20, "no-substitution"),
        ([make_call()] * 19 + [SUBSTITUTED] + [make_call()] * 19, None),
        ([make_call(mode="holdout")] * 20, None),
        ([make_call(attempt="att-1", failedTool="bash"), REJECTED] * 20, None),
    ],
)
def test_each_traffic_pattern_fires_its_trigger(records, kind):
    detector = TriggerDetector()
    assert [detector.observe_record(*record) for record in records] == [None] * (len(records) - 1) + [kind]
