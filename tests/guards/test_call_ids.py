import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.history import call_ids

UNIQUE = [
    "call_Zx81kQw93nVb72LmPa40sDqr",
    "toolu_01A09q90qw90lq917835lq9",
    "call_00_kT9fXq2LmZ8vB4nW7yRd1c",
    "chatcmpl-tool-9f8e7d6c5b4a39281706f5e4d3c2b1a0",
    "3f2b8c1e-9d4a-4e6b-8a7c-5d1e0f9b2a3c",
]
REPEATING = ["", "0", "call_0", "call_abc123", "functions.run_shell_command:12", "call_000000000000000000000001"]


@pytest.mark.parametrize("call_id", UNIQUE + REPEATING)
def test_only_ids_without_a_random_suffix_can_repeat(call_id):
    assert call_ids.can_repeat(call_id) == (call_id in REPEATING)


@given(st.text())
def test_a_suffix_makes_any_id_unique_and_is_removable(call_id):
    suffixed = call_ids.with_suffix(call_id)
    assert not call_ids.can_repeat(suffixed)
    assert call_ids.without_suffix(suffixed) == call_id
