import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.receipts.template import Template

FRAMED = Template.parse("exit {code}\n{output}\nin {line}\ntook {number}s")
imitations = st.lists(st.sampled_from(["exit 0\n", "\nin /x", "\ntook 1s", "\n"]) | st.text(max_size=3)).map("".join)


@given(imitations, st.integers(-1, 255))
def test_output_cannot_forge_the_other_captures(output, code):
    captures = FRAMED.match(f"exit {code}\n{output}\nin /repo\ntook 0.5s")
    assert captures == {"code": str(code), "output": output, "line": "/repo", "number": "0.5"}


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("done", "done", {}),
        ("done", "done.", None),
        ("wrote {line}.", "wrote a.txt.", {"line": "a.txt"}),
        ("wrote {line}.", "wrote a.\nStop.", None),
        ("ab{text}bc", "abc", None),
        ("exit {code}", "exit " + "9" * 5000, None),
        ('{"code": {code}}', '{"code": 3}', {"code": "3"}),
        ("$ {command}\n{output}", "$ a\nb\nout", {"output": "out"}),
        ("$ {command}\n{output}", "$ other\nout", None),
    ],
)
def test_match(pattern, text, expected):
    assert Template.parse(pattern).match(text, command="a\nb") == expected


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("{stdout}", "not one of"), ("{code}{output}", "between"), ("{code} {code}", "only once"), (3, "string")],
)
def test_invalid_patterns(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        Template.parse(pattern)
