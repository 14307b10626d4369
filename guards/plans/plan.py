"""A plan: literal future tool calls, each with a guard."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments
from guards.plans.guard import Guard

MAX_STEPS = 16
MAX_PLAN_BYTES = 256 * 1024


@dataclass(frozen=True, slots=True)
class Step:
    number: int
    after: int
    """The step that this one follows; 0 is the call that holds the plan."""
    tool: str
    arguments: Arguments
    guard: Guard

    def as_json(self) -> Json:
        guard = self.guard.model_dump(exclude_defaults=True)
        return {"step": self.number, "after": self.after, "tool": self.tool, "args": self.arguments, "if": guard}

    @classmethod
    def from_json(cls, step: Json) -> Self:
        return cls(step["step"], step["after"], step["tool"], step["args"], Guard.model_validate(step["if"]))


@dataclass(frozen=True, slots=True)
class Rejection:
    reason: str
    """A fixed name that a record may hold."""
    detail: str
    """The text for the model. It may quote the plan, so it is content."""


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan with all that is needed to serve its steps and to restore the provider's turn.

    A rejected or empty plan has no steps, and is stored too, because its call must be restored.
    """

    tool: str
    arguments: Arguments
    """The call's arguments as the harness received them."""
    channel: Literal["argument", "text"]
    written: str
    """What the model wrote: the call's whole argument text, or the tag with its surrounding whitespace."""
    steps: tuple[Step, ...]
    rejection: Rejection | None
    step_ids: tuple[str, ...]
    mark: str
    """Distinguishes this plan's separators from anything that a command can print."""
    credential: str
    """A keyed digest of the caller's credential."""
    model: str
    made_at: float
    context_tokens: int
    turn_calls: tuple[str, ...] = ()
    """The ids of all calls of its turn, including the plan's own call."""
    tag_place: Json | None = None
    """The dialect's description of the tag's position, if it was a block of its own."""

    def get_successors(self, number: int) -> list[Step]:
        return [step for step in self.steps if step.after == number]

    def get_step_id(self, step: Step) -> str:
        return self.step_ids[step.number - 1]

    def to_bytes(self) -> bytes:
        fields: dict[str, Any] = {name: getattr(self, name) for name in self.__slots__}
        fields["steps"] = [step.as_json() for step in self.steps]
        if self.rejection:
            fields["rejection"] = {"reason": self.rejection.reason, "detail": self.rejection.detail}
        return exact_json.dumps(fields)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        fields = exact_json.loads(stored)
        fields["steps"] = tuple(map(Step.from_json, fields["steps"]))
        fields["step_ids"] = tuple(fields["step_ids"])
        fields["turn_calls"] = tuple(fields["turn_calls"])
        fields["rejection"] = fields["rejection"] and Rejection(**fields["rejection"])
        return cls(**fields)
