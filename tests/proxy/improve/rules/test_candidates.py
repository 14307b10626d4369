import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.plans.revision import Revision
from proxy.improve.rules.candidates import InvalidProposal, apply_edit, parse_candidates


def make_proposal(content="x", component="memory", operation="add", kind="domain"):
    return json.dumps(
        {"candidateType": kind, "edit": {"component": component, "operation": operation, "content": content}}
    )


def apply_edits(*edits):
    revision = Revision()
    for edit in edits:
        revision = apply_edit(revision, parse_candidates(make_proposal(*edit))[0].edit)
    return revision


@pytest.mark.parametrize("form", ["{}", "[{}]", '{{"candidates": [{}]}}', "Here:\n```json\n{}\n```\n"])
def test_the_id_is_the_same_in_every_wrapping(form):
    assert parse_candidates(form.format(make_proposal("```"))) == parse_candidates(make_proposal("```"))


def test_code_computes_the_id_and_the_hash():
    [candidate] = parse_candidates(json.dumps(json.loads(make_proposal("abc")) | {"candidateId": "mine"}))
    assert candidate.id.startswith("cand-")
    assert candidate.edit.content_hash == "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Sure!", "not-json"),
        ("[" * 50_000, "not-json"),
        (" " * 70_000 + make_proposal(), "too-long"),
        (make_proposal("x" * 1201), "too-long"),
        (make_proposal(component="gate"), "component-invalid"),
        (make_proposal({"margin": 0.5}, "plugins"), "protected-setting"),
        (make_proposal('{"trim": true, "observe_only": false}', "plugins"), "protected-setting"),
        (make_proposal({"sections": {"memory": "x"}}, "plugins"), "protected-setting"),
        (make_proposal("margin", "plugins", "remove"), "protected-setting"),
        (make_proposal({"max_steps": 17}, "plugins"), "schema-invalid"),
        (make_proposal({"max_steps": True}, "plugins"), "schema-invalid"),
        (make_proposal(operation="inject"), "schema-invalid"),
        (make_proposal("a\u202eb"), "schema-invalid"),
        (make_proposal("\ud800"), "schema-invalid"),
        (f"[{make_proposal('a')}, {make_proposal('b')}]", "schema-invalid"),
        ("[]", "schema-invalid"),
        ("null", "schema-invalid"),
    ],
    ids=lambda value: ascii(value[-50:]),
)
def test_a_bad_proposal_is_refused_with_its_reason(text, reason):
    with pytest.raises(InvalidProposal) as raised:
        parse_candidates(text)
    assert raised.value.reason == reason


def test_operations_on_text():
    assert apply_edits(("a",), ("b",)).sections == {"memory": "a\nb"}
    assert apply_edits(("a",), ("b", "memory", "replace")).sections == {"memory": "b"}
    assert apply_edits(("a",), ("b",), ("a", "memory", "remove")).sections == {"memory": "b"}
    assert apply_edits(("a",), ("", "memory", "remove")) == Revision()
    assert apply_edits(("a", "skills"), ("b",)).id == apply_edits(("b",), ("a", "skills")).id
    with pytest.raises(InvalidProposal, match="use replace"):
        apply_edits(("a" * 700,), ("b" * 700,))


def test_operations_on_settings():
    both = ({"max_steps": 4, "trim": True}, "plugins")
    assert apply_edits(both) == Revision(max_steps=4, trim=True)
    assert apply_edits(both, ("trim", "plugins", "remove")) == Revision(max_steps=4)


@given(st.text(), st.sampled_from(["memory", "plugins", "scripts"]), st.sampled_from(["add", "replace", "remove"]))
def test_any_content_makes_a_revision_or_is_refused(content, component, operation):
    try:
        assert apply_edits((content, component, operation)).id.startswith("rev-")
    except InvalidProposal as error:
        assert error.reason in ("not-json", "schema-invalid", "protected-setting", "too-long")
