from hypothesis import given
from hypothesis import strategies as st

from guards.receipts.receipt import Outcome, Receipt
from guards.view.trim import MAX_UNTRIMMED_LENGTH, build_stub

HIGH, LOW = "\ud83d", "\ude00"


CHUNKS = st.lists(st.sampled_from(["a", "\n", "😀", HIGH + LOW]), min_size=1, max_size=9)


@given(CHUNKS.map(lambda chunks: "".join(chunks) * (MAX_UNTRIMMED_LENGTH + 1)))
def test_a_stub_is_short_counts_omitted_characters_and_splits_no_surrogate_pair(text):
    stub = build_stub(text, None)

    head, _, rest = stub.partition("\n[")
    count, _, tail = rest.partition(" characters left out; rerun, if safe, to see them]\n")
    assert text.startswith(head) and text.endswith(tail)
    assert len(head) + int(count) + len(tail) == len(text)
    assert len(stub) < MAX_UNTRIMMED_LENGTH / 2
    assert stub.count(HIGH + LOW) == stub.count(HIGH) == stub.count(LOW)


def test_a_stub_reports_only_a_known_outcome():
    receipts = [Receipt(Outcome.FAILED, 2), Receipt(Outcome.DENIED), Receipt(Outcome.UNKNOWN)]
    lines = [build_stub("x" * 500, receipt).split("\n")[1] for receipt in receipts]
    assert [line.partition("400")[0] for line in lines] == ["[exit 2; ", "[denied; ", "["]
