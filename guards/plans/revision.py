"""A revision: versioned prompt sections and overrides of the planning settings."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from guards.plans.plan import MAX_STEPS

Channel = Literal["auto", "text"]


class Revision(BaseModel):
    """A setting that is None uses the operator's configuration."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    sections: dict[str, str] = {}
    """Text that follows the instruction, by component."""
    max_steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    channel: Channel | None = None
    trim: bool | None = None

    @property
    def id(self) -> str:
        return "rev-" + hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]
