from hypothesis import given
from hypothesis import strategies as st

from proxy.pipeline.prefix_cache.patch import apply_patch, build_patch, measure_patch

SHORT_BYTES = st.text("ab", max_size=12).map(str.encode)
SEGMENTS = st.tuples(SHORT_BYTES, st.lists(SHORT_BYTES.map(lambda text: text[:3]), max_size=6))


@given(SHORT_BYTES, st.integers(0, 3), st.lists(SEGMENTS, max_size=4))
def test_a_patch_reproduces_its_target_for_any_shared_texts(source, start, target):
    assert apply_patch(list(build_patch(source, start, target)), memoryview(source)) == b"".join(
        part for part, _ in target
    )


def test_a_text_that_shares_only_a_prefix_with_the_source_is_stored_as_a_literal():
    text = b"a" * 5000 + b"new"
    source = b"a" * 5000 + b"old"
    assert apply_patch(list(build_patch(source, 0, [(text, [text])])), memoryview(source)) == text


def test_shared_texts_are_not_stored_in_the_patch():
    texts = [b"%d" % number * 5000 for number in range(10)]
    assert measure_patch(list(build_patch(b",".join(texts), 0, [(b"[then]" + text, [text]) for text in texts]))) < 2500


def test_a_text_is_found_after_another_with_the_same_prefix():
    text = b"a" * 5000 + b"new"
    assert measure_patch(list(build_patch(b"a" * 300 + b"," + text, 0, [(text, [text])]))) < 500
