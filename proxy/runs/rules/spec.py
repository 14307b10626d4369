"""The schema of a run's spec, and its path patterns."""

from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, field_validator, model_validator

from proxy.attempts.models import AgentSpec, Argument, Argv

# The task is one command-line argument, which Linux limits to 128 KiB. The remainder is for the gate's reasons.
MAX_TASK_BYTES = 64 * 1024
MAX_REPAIR_ROUNDS = 5

_CACHE_NAMES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".DS_Store"}


def _normalize_pattern(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if not pattern or path.is_absolute() or ".." in path.parts:
        raise ValueError("it must be a path inside the project, such as src/")
    return str(path)


def _reject_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be empty")
    return text


PathPattern = Annotated[Argument, AfterValidator(_normalize_pattern)]
NonBlankText = Annotated[Argument, AfterValidator(_reject_blank)]
AttemptLimit = Annotated[int, Field(ge=1, le=1000, strict=True)]
TokenLimit = Annotated[int, Field(ge=1, lt=2**53, strict=True)]


class BudgetLimits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    attempts: AttemptLimit = 12
    tokens: TokenLimit | None = None


class RunSpec(AgentSpec):
    """`config/run.toml` documents each key."""

    upstream: str | None = None
    project: NonBlankText = "."
    task: NonBlankText
    requirements: list[NonBlankText] = Field(default=[], max_length=100)
    scope: list[PathPattern] = Field(default=["."])
    ignore: list[PathPattern] = Field(default=[])
    accept: list[Argv] = Field(min_length=1, max_length=100)
    review: Argv | None = None
    repair_rounds: int | Literal["budget"] = 0
    integrate: StrictBool = False
    on_conflict: Literal["stop", "child"] = "stop"
    harness: str | None = None
    budget: BudgetLimits = Field(default_factory=BudgetLimits)

    @field_validator("repair_rounds", mode="before")
    @classmethod
    def _validate_repair_rounds(cls, rounds: Any) -> Any:
        if rounds != "budget" and not (type(rounds) is int and 0 <= rounds <= MAX_REPAIR_ROUNDS):
            raise ValueError(f'it must be 0 to {MAX_REPAIR_ROUNDS}, or "budget"')
        return rounds

    @model_validator(mode="after")
    def _validate_related_keys(self) -> Self:
        if len("\n".join([self.task, *self.requirements]).encode()) > MAX_TASK_BYTES:
            raise ValueError(
                f"task and requirements exceed {MAX_TASK_BYTES // 1024} KiB; "
                "move the text to a file in the project and name that file in task"
            )
        if self.review and not self.requirements:
            raise ValueError("review needs requirements; add at least one, or remove review")
        if self.review and self.budget.attempts < 2:
            raise ValueError("a review counts as an attempt, so budget.attempts must be at least 2")
        return self

    def is_in_scope(self, path: str) -> bool:
        return _matches_any(path, self.scope)

    def is_ignored(self, path: str) -> bool:
        return not _CACHE_NAMES.isdisjoint(path.split("/")) or _matches_any(path, self.ignore)

    def allows_repair(self, completed_rounds: int) -> bool:
        return self.repair_rounds == "budget" or completed_rounds < self.repair_rounds


def decode_path(path: str) -> str:
    """Decode as UTF-8 the bytes of a file name that an ASCII locale has escaped, so that it matches a spec's text."""
    return path.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _matches_any(path: str, patterns: list[str]) -> bool:
    """A pattern matches a file, or a directory and all its descendants."""
    parts = decode_path(path).split("/")
    return any(pattern == "." or _matches_prefix(parts, pattern.split("/")) for pattern in patterns)


def _matches_prefix(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return not pattern
    if pattern[0] == "**":
        return _matches_prefix(parts, pattern[1:]) or _matches_prefix(parts[1:], pattern)
    # Only `*` and `?` are wildcards, because `[id]` is a common directory name.
    return fnmatchcase(parts[0], pattern[0].replace("[", "[[]")) and _matches_prefix(parts[1:], pattern[1:])
