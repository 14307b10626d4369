"""Experiences: outcomes of passing edits and regressions, which are input to later proposals."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import msgspec

from proxy.improve.rules.candidates import InvalidProposal, parse_model_json
from proxy.improve.rules.trials import TokenSource, Trial, get_token_source, get_valid_pairs

Adoption = Literal["accepted", "rejected"]

MAX_EXPERIENCES = 200
MAX_OFFERED = 5
MAX_CONDITION = 300

_BASE_CONFIDENCE = {"accepted": 0.6, "rejected": 0.5}
_OFFER_THRESHOLD = {"accepted": 0.4, "rejected": 0.3}
_MAX_REPEATS = 4
_COMPARED_METRICS = {
    "completion": "completion",
    "toolFailures": "tool_failures",
    "stepCount": "step_count",
    "tokenCost": "token_cost",
}


def compute_confidence(adoption: Adoption, trials: int, repeats: int, source: TokenSource) -> float:
    sample = 0.5 + 0.5 * min(1, trials / 3)
    repetition = 1 + 0.1 * min(_MAX_REPEATS, repeats)
    return round(_BASE_CONFIDENCE[adoption] * sample * repetition * (1.0 if source == "measured" else 0.9), 3)


class ExperienceCondition(msgspec.Struct, frozen=True, rename="camel"):
    failure_pattern: str
    task_domain: str = ""


class Experience(msgspec.Struct, frozen=True, rename="camel"):
    condition: ExperienceCondition
    candidate_id: str
    component: str
    operation: str
    content_hash: str
    adoption: Adoption
    trials: int
    token_cost_source: TokenSource
    metric_delta: dict[str, float]
    """The candidate's mean minus the control's."""
    observed_in: tuple[str, ...]
    """The newest cycles in which this edit had this outcome."""
    content: str | None = None
    held_back: bool = False
    migrated_from: str | None = None

    @property
    def id(self) -> str:
        identity = ascii((self.component, self.operation, self.content_hash, self.adoption))
        return "exp-" + hashlib.sha256(identity.encode()).hexdigest()[:16]

    @property
    def confidence(self) -> float:
        return compute_confidence(self.adoption, self.trials, len(self.observed_in) - 1, self.token_cost_source)

    @property
    def is_offered(self) -> bool:
        return self.confidence >= _OFFER_THRESHOLD[self.adoption]

    def merge_with(self, earlier: Self | None) -> Self:
        """Merge with the earlier entry. A cycle that is held and then applied counts once and keeps its condition."""
        if earlier is None:
            return self
        cycles = tuple(dict.fromkeys((*earlier.observed_in, *self.observed_in)))
        condition = earlier.condition if cycles == earlier.observed_in else self.condition
        return msgspec.structs.replace(self, condition=condition, observed_in=cycles[-_MAX_REPEATS - 1 :])

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, **msgspec.to_builtins(self), "confidence": self.confidence, "offered": self.is_offered}


def derive_experience(
    cycle: str,
    condition: ExperienceCondition,
    trials: Sequence[Trial],
    candidate: str,
    adoption: Adoption,
    **extra_fields: Any,
) -> Experience | None:
    """Build an experience from the candidate's valid trials, or return None if it has none."""
    candidate_trials = [trial for trial in trials if trial.candidate_id == candidate]
    if not (pairs := get_valid_pairs(candidate_trials)):
        return None
    delta = {
        name: round(sum(getattr(new, field) - getattr(old, field) for old, new in pairs) / len(pairs), 3)
        for name, field in _COMPARED_METRICS.items()
    }
    source = get_token_source([attempt for pair in pairs for attempt in pair]) or "estimated"
    edit = candidate_trials[0].component, candidate_trials[0].operation, candidate_trials[0].edit_content_hash
    return Experience(condition, candidate, *edit, adoption, len(pairs), source, delta, (cycle,), **extra_fields)


def rank_experiences(newest_first: Iterable[Experience]) -> list[Experience]:
    """Sort by confidence, then recency, and keep the first MAX_EXPERIENCES."""
    return sorted(newest_first, key=lambda entry: -entry.confidence)[:MAX_EXPERIENCES]


def select_offered(newest_first: Iterable[Experience]) -> list[Experience]:
    return rank_experiences(entry for entry in newest_first if entry.is_offered)[:MAX_OFFERED]


def get_recorded_fields(experience: Experience) -> dict[str, dict[str, str]]:
    edit = {
        "candidateId": experience.candidate_id,
        "component": experience.component,
        "operation": experience.operation,
        "contentHash": experience.content_hash,
    }
    return {"edit": edit, "outcome": {"adoption": experience.adoption}}


def apply_reflection(experience: Experience, reflection: str) -> Experience:
    """Replace only the condition with the one in the model's `reflection`. Raises InvalidProposal."""
    reply = parse_model_json(reflection)
    try:
        condition = msgspec.convert(reply["condition"], ExperienceCondition)
        is_consistent = all(
            reply.get(part, {}).get(name, value) == value
            for part, fields in get_recorded_fields(experience).items()
            for name, value in fields.items()
        )
    except (LookupError, TypeError, AttributeError, ValueError, msgspec.ValidationError) as error:
        raise InvalidProposal("schema-invalid", repr(error)) from None
    if not is_consistent:
        raise InvalidProposal("reflection-edit-mismatch", "the reflection disagrees with the recorded edit or outcome")
    truncated = ExperienceCondition(condition.failure_pattern[:MAX_CONDITION], condition.task_domain[:MAX_CONDITION])
    return msgspec.structs.replace(experience, condition=truncated)
