"""The instruction and schema that Foregone adds. They are stored at the first request, so no upgrade changes them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

from guards import exact_json
from guards.exact_json import Json
from guards.history.tools import Tool
from guards.plans import plan_tag
from guards.plans.plan import MAX_STEPS
from guards.plans.revision import Revision
from guards.receipts.profile import Profile
from guards.receipts.shell import ShellOption

_STEPS = '[{"tool": name, "args": {...}, "if": {...}}]'
_TAG = f"{plan_tag.OPEN}{_STEPS}{plan_tag.CLOSE}"
_ARGUMENT_INSTRUCTION = (
    f"When you already know your next tool calls, list them in this call's `then` argument: {_STEPS}."
)
_TAG_INSTRUCTION = f"When you make one tool call and already know the next ones, end your text with {_TAG}."
_TAG_FALLBACK_INSTRUCTION = f"If the tool has no `then`, end your text with {plan_tag.OPEN}that list{plan_tag.CLOSE}."
_RULES = (
    "They run in order without asking you again, each only if the call before it succeeded and its optional `if` holds"
    " for that call's result (return_code, stdout_contains, stdout_lacks). They start only after every call of this"
    " turn has returned: a call that must follow them goes in the list, not beside it. You see every result, and take"
    " over at the first surprise or at the end. Typical: the remaining edits, then the check you would run. Arguments"
    " must be final; leave out anything that depends on output you have not seen."
)
_MASKED_STATUS = "Nothing runs after a masked exit status: join commands with &&"
_SHELL_ADVICE: dict[frozenset[ShellOption], str] = {
    frozenset(): ", never with | or ;.",
    frozenset(["errexit"]): ", or put `set -e;` before any ;. Avoid |.",
    frozenset(["pipefail"]): ", not ;, and put `set -o pipefail &&` before any |.",
    frozenset(["errexit", "pipefail"]): ", or put `set -eo pipefail;` before any | or ;.",
}
_BRANCHING = 'To branch, "after": N follows step N (0 is this call).'
_FREEFORM = "A freeform tool's args is its input string."
_READ_BEFORE_EDIT = "Plan edits only to files that you have read with the read tool."
_PLAN_SCHEMA = {"type": "array", "items": {"type": "object"}}


@dataclass(frozen=True)
class PlanPrompt:
    revision: str
    instruction: str
    plan_schema: Json | None
    """The schema of `then`, or None if only the tag is asked for."""
    tool_names: list[str] | None
    """The tools that get `then`, or None for every tool that can take it."""
    asks_for_tag: bool
    max_steps: int
    trim: bool

    def is_extended(self, tool: Tool) -> bool:
        is_listed = self.tool_names is None or tool.name in self.tool_names
        return is_listed and self.plan_schema is not None and tool.accepts_plan

    def count_added_bytes(self, tools: Iterable[Tool]) -> int:
        return len(self.instruction) + sum(self._schema_size for tool in tools if self.is_extended(tool))

    @cached_property
    def _schema_size(self) -> int:
        return len(b'"then":,' + exact_json.dumps(self.plan_schema))

    def to_bytes(self) -> bytes:
        return exact_json.dumps(asdict(self))

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(**exact_json.loads(stored))


def build_plan_prompt(revision: Revision, configured: Revision, tools: list[Tool], profile: Profile) -> PlanPrompt:
    """`tools` are the planning tools. `configured` supplies the settings that `revision` leaves unset."""
    text_only = (revision.channel or configured.channel) == "text"
    uses_argument = not text_only and any(tool.accepts_plan for tool in tools)
    uses_tag = text_only or not all(tool.accepts_plan for tool in tools)
    max_steps = revision.max_steps or configured.max_steps or MAX_STEPS
    sentences = [
        _ARGUMENT_INSTRUCTION if uses_argument else _TAG_INSTRUCTION,
        _TAG_FALLBACK_INSTRUCTION if uses_argument and uses_tag else None,
        _RULES,
        _MASKED_STATUS + _SHELL_ADVICE[profile.shell_options],
        _BRANCHING,
        f"At most {max_steps} steps.",
        _FREEFORM if any(tool.schema is None for tool in tools) else None,
        _READ_BEFORE_EDIT if profile.read_before_edit else None,
    ]
    return PlanPrompt(
        revision=revision.id,
        instruction="\n\n".join([" ".join(filter(None, sentences)), *revision.sections.values()]),
        plan_schema=_PLAN_SCHEMA if uses_argument else None,
        tool_names=None if profile.planning_tools is None else list(profile.planning_tools),
        asks_for_tag=uses_tag,
        max_steps=max_steps,
        trim=bool(configured.trim if revision.trim is None else revision.trim),
    )
