"""Values that attempts and their callers share. This module performs no I/O."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

DIRECTORY = "directory"
"""The fingerprint of any directory."""
OBSTRUCTED = "obstructed"
"""The fingerprint of a path with a parent component that is a file or a symbolic link."""

_MAX_OUTPUT_CHARACTERS = 2000
_PLACEHOLDER = re.compile(r"\{(task|url|key)\}")


def _reject_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not contain a NUL character")
    return text


Argument = Annotated[str, AfterValidator(_reject_nul)]
Argv = Annotated[list[Argument], Field(min_length=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class AgentSpec(BaseModel):
    """The keys common to every spec that launches attempts."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    agent: Argv
    env: dict[VariableName, Argument] = {}
    pass_env: list[VariableName] = []
    timeout: Seconds = 1800
    accept_timeout: Seconds = 600


@dataclass(frozen=True)
class ExitStatus:
    """How a process exited. Runs store it, so the field names are a format."""

    code: int
    timed_out: bool
    output: str = ""

    @property
    def failure(self) -> str | None:
        """The cause followed by the tail of the output, or None on success."""
        if self.timed_out:
            cause = "timed out"
        elif self.code == 0:
            return None
        else:
            cause = f"exited {self.code}" if self.code > 0 else f"received signal {-self.code}"
        return f"{cause}\n{self.output[-_MAX_OUTPUT_CHARACTERS:]}".rstrip()


def expand_placeholders(template: str, values: Mapping[str, str]) -> str:
    """Expand in a single pass, so that a literal `{key}` inside the task is not expanded."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)


def iter_parents(path: str) -> Iterator[str]:
    """Yield the parent directories of a relative path, innermost first."""
    while path := path.rpartition("/")[0]:
        yield path
