import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.plans.plan_tag import CLOSE, OPEN, TagFilter, is_quoted_from

TAG = f'{OPEN}[{{"tool": "bash"}}]{CLOSE}'


def filter_text(*chunks):
    """Return all emitted text, and the tag."""
    tag_filter = TagFilter()
    output = "".join(map(tag_filter.feed, chunks))
    tag = tag_filter.tag
    return (output, tag) if tag else (output + tag_filter.flush(), None)


@pytest.mark.parametrize("before", ["", "Go.", "```\ncode\n```", "Use `x`.", "<think>hm</think>", f"{TAG} was wrong."])
def test_an_unquoted_last_tag_is_buffered_with_its_space(before):
    assert filter_text(f"{before}\n\n{TAG}\n") == (before, f"\n\n{TAG}\n")


@pytest.mark.parametrize(
    "before",
    [
        "```\n",
        "```json\nx\n",
        "~~~\n```\n",
        "````\n```\n",
        "- ```\n",
        "```",
        "It says `",
        "> ",
        "Code:\n\n    ",
        "<think>\n",
    ],
)
def test_a_quoted_tag_is_text(before):
    assert filter_text(before + TAG) == (before + TAG, None)


@pytest.mark.parametrize(("quoted", "tag"), [(63, TAG), (64, None)])
def test_the_search_stops_after_64_tags(quoted, tag):
    text = f"`{OPEN}`." * quoted + TAG
    assert filter_text(text) == filter_text(*text) == (text.removesuffix(tag or ""), tag)


def test_only_what_may_be_a_tag_is_buffered():
    tag_filter = TagFilter()
    assert [tag_filter.feed(text) for text in ("if a <", " b", " <CHISEL", "S")] == ["if a", " < b", "", " <CHISELS"]


TOKENS = st.sampled_from([OPEN, CLOSE, "<", "<CHISEL", "[]", "a", " ", "\n", "`", "```", ">", "<think>", "</think>"])


@given(st.lists(TOKENS, max_size=12).map("".join), st.lists(st.integers(0, 120), max_size=12).map(sorted))
def test_no_text_is_lost_and_no_split_changes_the_result(start, offsets):
    for text in (start, start + TAG):
        output, tag = filter_text(*(text[a:b] for a, b in zip([0, *offsets], [*offsets, None], strict=True)))
        assert (output, tag) == filter_text(text)
        assert output + (tag or "") == text


@pytest.mark.parametrize(
    "copy",
    [
        TAG.replace('"', '\\"').replace("<", "\\u003c").replace(" ", "\\n"),
        TAG.replace("<", "&lt;").replace('"', "&#34;"),
        "  7\t" + TAG.replace(" ", "\n  8\t"),
    ],
)
def test_a_copied_tag_is_detected_despite_escapes_and_line_numbers(copy):
    assert is_quoted_from(TAG, [f"before {copy} after"])
    assert not is_quoted_from(TAG.replace("bash", "edit"), [copy])
