"""Hypothesis strategies that several tests share."""

from hypothesis import strategies as st

# Only a high surrogate: followed by a low one, the pair would decode as a single character.
TEXTS = st.text(st.sampled_from('a"\\\n\x00é🦊\ud83d'), max_size=5)
NUMBERS = st.integers(-(2**80), 2**80) | st.floats(allow_nan=False, allow_infinity=False)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
