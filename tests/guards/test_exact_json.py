import json

import pytest
from hypothesis import given

from guards import exact_json
from tests.support.values import JSON_VALUES


@given(JSON_VALUES)
def test_values_round_trip_and_match_the_standard_library(value):
    encoded = exact_json.dumps(value)
    assert exact_json.is_equal(json.loads(encoded.decode()), value)
    assert exact_json.is_equal(exact_json.loads(json.dumps(value)), value)
    assert exact_json.dumps(exact_json.loads(encoded)) == encoded


@pytest.mark.parametrize("number", [b"1e999", b"0.10000000000000000001", b"1.10", b"-0.0", b"1E3", b"9" * 400])
def test_a_number_keeps_its_digits(number):
    for text in (b"[%b]" % number, b'[%b,"\\ud83d"]' % number):
        assert exact_json.dumps(exact_json.loads(text)) == text


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b",1.10]"), (b'{"a":', b',"\\udc00":{}}')])
def test_a_lone_surrogate_round_trips_beyond_the_recursion_limit(opening, closing):
    text = opening * 2000 + b'"\\ud83d"' + closing * 2000
    assert exact_json.dumps(exact_json.loads(text)) == text
