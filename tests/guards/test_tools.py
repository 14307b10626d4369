import pytest

from guards import exact_json
from guards.history.tools import MAX_DEPTH, Tool

SELF_REFERENCE = {"$ref": "#"}
RECURSIVE = Tool(
    "any", {"anyOf": [{"type": "string"}, {"items": SELF_REFERENCE, "additionalProperties": SELF_REFERENCE}]}
)


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1, 15_000])
def test_arguments_that_could_crash_the_validator_never_reach_it(opening, closing, depth):
    arguments = exact_json.loads('{"flat":[],"deep":' + opening * (depth - 1) + "1" + closing * (depth - 1) + "}")
    expected = None if depth == MAX_DEPTH else "its arguments are nested over 100 levels deep"
    assert RECURSIVE.validate_arguments(arguments) == expected
