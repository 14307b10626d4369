"""Parse candidates from a proposer's or an operator's text, and apply their edits to a revision."""

import hashlib
import json
import re
import unicodedata
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from guards import exact_json
from guards.plans.revision import Revision

TEXT_COMPONENTS = ("system-prompt", "guardrails", "memory", "tool-guidance", "skills")
"""Each is a section of the injected text, in this order."""
NOT_APPLICABLE = ("subagents", "scripts")
COMPONENTS = (*TEXT_COMPONENTS, "plugins", *NOT_APPLICABLE)
EDITABLE_SETTINGS = ("max_steps", "channel", "trim")
"""The only settings that a `plugins` edit can change."""

MAX_TEXT = 1200
MAX_PROPOSAL = 64 * 1024

_CODE_FENCE = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs")
_ALLOWED_INVISIBLE = "\n\t\u200c\u200d"
"""Persian text and emoji require the two zero-width joiners."""


class InvalidProposal(ValueError):
    def __init__(self, reason: str, detail: str) -> None:
        """`reason` is recorded. `detail` may quote the proposal, so it is stored as encrypted content."""
        super().__init__(detail)
        self.reason = reason


class RevisionEdit(BaseModel):
    model_config = ConfigDict(frozen=True)

    component: str
    operation: Literal["add", "replace", "remove"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _normalize_content(cls, content: Any) -> Any:
        if isinstance(content, dict):
            # The result is hashed, so the serialization must remain that of `json.dumps`.
            return json.dumps(content, sort_keys=True)
        return content.replace("\r\n", "\n").strip() if isinstance(content, str) else content

    @property
    def content_hash(self) -> str:
        return "sha256:" + hashlib.sha256(self.content.encode()).hexdigest()


class Candidate(BaseModel):
    """Unknown members, such as a model-generated id or hash, are ignored."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)

    type: Literal["invariant", "domain"] = Field(alias="candidateType")
    edit: RevisionEdit

    @property
    def id(self) -> str:
        return "cand-" + hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


def parse_model_json(text: str) -> Any:
    """Parse a model's JSON reply, which may be inside a code fence."""
    if len(text) > MAX_PROPOSAL:
        raise InvalidProposal("too-long", f"the text exceeds {MAX_PROPOSAL:,} characters")
    fenced = None if text.lstrip().startswith(("{", "[")) else _CODE_FENCE.search(text)
    try:
        return exact_json.loads(fenced[1] if fenced else text, allow_nan=True)
    except exact_json.InvalidJson as error:
        raise InvalidProposal("not-json", f"the text is not JSON: {error}") from None


def parse_candidates(text: str) -> list[Candidate]:
    """Parse one candidate, a list, or `{"candidates": [...]}`, with at most one of each type."""
    value = parse_model_json(text)
    items = value.get("candidates", [value]) if isinstance(value, dict) else value
    if not isinstance(items, list) or not 1 <= len(items) <= 2:
        raise InvalidProposal("schema-invalid", "the proposal must contain one or two candidates")
    candidates = list(map(_validate_candidate, items))
    if len({candidate.type for candidate in candidates}) < len(candidates):
        raise InvalidProposal("schema-invalid", "one candidate must be invariant and the other domain")
    return candidates


def _validate_candidate(value: Any) -> Candidate:
    try:
        candidate = Candidate.model_validate(value)
    except ValidationError as error:
        raise InvalidProposal("schema-invalid", _describe_first_error(error)) from None
    edit = candidate.edit
    if edit.component not in COMPONENTS:
        raise InvalidProposal("component-invalid", f"the component must be one of {', '.join(COMPONENTS)}")
    if len(edit.content) > MAX_TEXT:
        raise InvalidProposal(
            "too-long", f"the content has {len(edit.content):,} characters; the limit is {MAX_TEXT:,}"
        )
    # All text that is added to future prompts must be visible to a reviewer.
    if any(
        unicodedata.category(char) in _INVISIBLE_CATEGORIES and char not in _ALLOWED_INVISIBLE for char in edit.content
    ):
        raise InvalidProposal("schema-invalid", "the content contains a control or invisible character")
    apply_edit(Revision(), edit)
    return candidate


def apply_edit(revision: Revision, edit: RevisionEdit) -> Revision:
    """Raises InvalidProposal. An edit to a component in NOT_APPLICABLE returns `revision` unchanged."""
    if edit.component in NOT_APPLICABLE:
        return revision
    changes = (
        _parse_settings(edit) if edit.component == "plugins" else {"sections": _edit_sections(revision.sections, edit)}
    )
    try:
        return Revision.model_validate(revision.model_dump() | changes, strict=True)
    except ValidationError as error:
        raise InvalidProposal("schema-invalid", _describe_first_error(error)) from None


def _edit_sections(sections: dict[str, str], edit: RevisionEdit) -> dict[str, str]:
    old_text = sections.get(edit.component, "")
    match edit.operation:
        case "add":
            text = f"{old_text}\n{edit.content}"
        case "replace":
            text = edit.content
        case "remove":
            text = old_text.replace(edit.content, "", 1) if edit.content else ""
    if len(text := text.strip()) > MAX_TEXT:
        raise InvalidProposal("too-long", f"{edit.component} would exceed {MAX_TEXT:,} characters; use replace")
    merged = sections | {edit.component: text}
    return {name: merged[name] for name in TEXT_COMPONENTS if merged.get(name)}


def _parse_settings(edit: RevisionEdit) -> dict[str, Any]:
    values = {edit.content: None} if edit.content.isidentifier() else parse_model_json(edit.content)
    if not isinstance(values, dict):
        raise InvalidProposal("schema-invalid", 'the content of plugins must be an object, such as {"max_steps": 8}')
    if protected := sorted(values.keys() - EDITABLE_SETTINGS):
        detail = f"{protected[0]!r} is protected; plugins can set only {', '.join(EDITABLE_SETTINGS)}"
        raise InvalidProposal("protected-setting", detail)
    return dict.fromkeys(values) if edit.operation == "remove" else values


def _describe_first_error(error: ValidationError) -> str:
    first_error = error.errors()[0]
    return f"{'.'.join(map(str, first_error['loc'])) or 'candidate'}: {first_error['msg']}"
