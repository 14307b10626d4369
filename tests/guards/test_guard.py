import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.plans.guard import Guard
from guards.receipts.receipt import Outcome, Receipt


def build_receipt(stdout="", stderr="", **fields):
    return Receipt(Outcome.OK, 0, stdout, stderr, **fields)


def build_json_guard(path, value):
    return {"json_equals": {"path": path, "value": value}}


@pytest.mark.parametrize(
    ("guard", "receipt", "verdict"),
    [
        ({}, build_receipt(), "pass"),
        ({}, Receipt(Outcome.FAILED, 1), "fail"),
        ({"return_code": 0}, Receipt(Outcome.OK), "pass"),
        ({"return_code": 1}, Receipt(Outcome.FAILED, 1), "pass"),
        ({"return_code": 1}, Receipt(Outcome.FAILED, 2), "fail"),
        ({"return_code": 1}, build_receipt(), "fail"),
        ({"return_code": 1}, Receipt(Outcome.FAILED), "unknown"),
        ({"stdout_contains": "passed"}, build_receipt("3 passed"), "pass"),
        ({"stdout_contains": "passed"}, Receipt(Outcome.FAILED, 1, "3 passed"), "fail"),
        ({"stdout_contains": ["3", "failed"]}, build_receipt("3 passed"), "fail"),
        ({"stdout_contains": ".*"}, build_receipt("3 passed"), "fail"),
        ({"stdout_contains": "passed"}, build_receipt("3 passed", complete=False), "pass"),
        ({"stdout_contains": "passed"}, build_receipt("...", complete=False), "unknown"),
        ({"stdout_lacks": "skip"}, build_receipt("3 passed"), "pass"),
        ({"stdout_lacks": "skip"}, build_receipt("1 skipped", complete=False), "fail"),
        ({"stdout_lacks": "skip"}, build_receipt("3 passed", complete=False), "unknown"),
        ({"stdout_equals": "main"}, build_receipt("main\n"), "pass"),
        ({"stdout_equals": "main"}, build_receipt(" main"), "fail"),
        ({"stdout_equals": ""}, build_receipt("x"), "fail"),
        ({"stdout_equals": "main"}, build_receipt("main", complete=False), "unknown"),
        ({"stderr_empty": True}, build_receipt(), "pass"),
        ({"stderr_empty": True}, build_receipt(stderr="warning"), "fail"),
        ({"stderr_empty": False}, build_receipt(stderr="warning"), "pass"),
        ({"stderr_empty": True}, build_receipt(stderr=None), "unknown"),
        ({"stderr_empty": True}, build_receipt(complete=False), "unknown"),
        (build_json_guard(["a", 1], None), build_receipt('{"a": [0, null]}'), "pass"),
        (build_json_guard(["b"], None), build_receipt('{"a": 1}'), "fail"),
        (build_json_guard([-1], 1), build_receipt("[1]"), "fail"),
        (build_json_guard([], True), build_receipt("1"), "fail"),
        (build_json_guard([], 2**70), build_receipt(str(2**70 + 1)), "fail"),
        (build_json_guard([], 1), build_receipt("one"), "unknown"),
        (build_json_guard([], 1), build_receipt("1", complete=False), "unknown"),
        ({"stdout_contains": "x", "stderr_empty": True}, build_receipt(stderr=None), "fail"),
    ],
)
def test_verdicts(guard, receipt, verdict):
    assert Guard.model_validate(guard).check(receipt) == verdict


GUARDS = st.builds(Guard, return_code=st.none() | st.integers(0, 2), stdout_lacks=st.none() | st.text("ab", max_size=2))


@given(GUARDS, st.sampled_from([Outcome.RUNNING, Outcome.DENIED, Outcome.UNKNOWN]), st.none() | st.integers(0, 2))
def test_running_denied_and_unknown_never_pass(guard, outcome, code):
    assert guard.check(Receipt(outcome, code)) != "pass"


@given(
    st.sampled_from(["stdout_contains", "stdout_lacks", "stdout_equals"]),
    st.text("ab"),
    st.text("ab"),
    st.integers(0, 9),
)
def test_truncating_the_output_never_inverts_a_verdict(key, text, output, length):
    guard = Guard.model_validate({key: text})
    assert guard.check(build_receipt(output[:length], complete=False)) in (
        "unknown",
        guard.check(build_receipt(output)),
    )
