"""The spec files of `improve` and `probe`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from guards.plans.plan import MAX_STEPS
from guards.plans.revision import Channel
from proxy.attempts.credentials import bind_upstream
from proxy.attempts.models import AgentSpec, Argument, Argv, VariableName
from proxy.improve.rules.trials import MAX_MARGIN, MIN_MARGIN
from proxy.state.settings import HttpUrl, Price, Settings, format_validation_error, read_toml
from proxy.system.errors import MissingExtra, UsageError


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    assert isinstance(info.context, Path)
    try:
        return (info.context.parent / path.expanduser()).resolve()
    except (OSError, RuntimeError) as error:
        raise ValueError(str(error)) from None


RelativePath = Annotated[Path, AfterValidator(_resolve_relative_path)]
PositiveCount = Annotated[int, Field(ge=1, strict=True)]


class StrictSpecModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class ExperimentBudget(StrictSpecModel):
    attempts: PositiveCount | None = None
    tokens: PositiveCount | None = None

    @model_validator(mode="after")
    def _require_limit(self) -> ExperimentBudget:
        if self.attempts is None and self.tokens is None:
            raise ValueError("set tokens, attempts or both")
        return self


class ExperimentSpec(AgentSpec):
    upstream: HttpUrl | None = None
    harness: str | None = None
    project_label: str | None = Field(default=None, max_length=200)
    tasks: RelativePath
    budget: ExperimentBudget
    margin: float = Field(default=0.1, ge=MIN_MARGIN, le=MAX_MARGIN)
    parallel: PositiveCount = Field(default=4, le=64)

    def resolve_settings(self, configured: Settings) -> Settings:
        """Return the settings for attempts: the production request path, without back-off or holdout."""
        settings = bind_upstream(configured, self.upstream or configured.upstream)
        if settings.upstream is None:
            raise UsageError("upstream is not set; set `upstream` in the spec to the provider's URL")
        overrides = self.model_dump(include={"harness", "project_label"}, exclude_none=True)
        return settings.model_copy(update=overrides | {"enabled": True, "backoff": False, "holdout": 0})


class ImproveSpec(ExperimentSpec):
    observe_only: bool = True
    proposer_model: str | None = None
    proposer_dialect: Literal["chat", "responses", "messages"] | None = None
    reflect: bool = False
    experience_files: tuple[RelativePath, ...] = ()
    cooldown_hours: float = Field(default=24, ge=0, allow_inf_nan=False)


class ArmSpec(StrictSpecModel):
    """One probe arm's overrides of the spec and the settings."""

    agent: Argv | None = None
    env: dict[VariableName, Argument] | None = None
    revision: str | None = None
    enabled: bool | None = None
    harness: str | None = None
    channel: Channel | None = None
    max_steps: PositiveCount | None = Field(default=None, le=MAX_STEPS)
    trim: bool | None = None
    price_cached: Price | None = None
    price_cache_write: Price | None = None
    price_output: Price | None = None


class ProbeSpec(ExperimentSpec):
    control: ArmSpec = Field(default_factory=lambda: ArmSpec(enabled=False))
    candidate: ArmSpec = Field(default_factory=ArmSpec)


def read_spec[S: ExperimentSpec](path: Path, spec_class: type[S]) -> S:
    if not find_spec("scipy"):
        raise MissingExtra("comparing attempts", "stats")
    try:
        return spec_class.model_validate(read_toml(path), context=path)
    except ValidationError as error:
        raise UsageError(f"{path}: {format_validation_error(error)}") from None
