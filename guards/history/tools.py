"""The tools that a request offers, and what they accept."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments

PLAN_ARGUMENT = "then"
# With a recursive schema the validator recurses to the depth of the value, and a few thousand levels crash it.
MAX_DEPTH = 100


@dataclass(slots=True)
class Tool:
    name: str
    schema: Json | None
    """None for a freeform tool, whose input is one string."""
    closed: bool = False
    """The provider fixes its arguments (a strict or built-in tool), so none can be added."""
    namespace: str | None = None
    wire: Any = None

    @property
    def properties(self) -> Json:
        properties = (self.schema or {}).get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def owns_plan_argument(self) -> bool:
        return PLAN_ARGUMENT in self.properties

    @property
    def accepts_plan(self) -> bool:
        return self.schema is not None and not self.closed and not self.owns_plan_argument

    def validate_arguments(self, arguments: Arguments) -> str | None:
        """Return why `arguments` fail the tool's schema, or None if they are valid."""
        if self.schema is None:
            return None if isinstance(arguments, str) else "its input must be a string"
        if not isinstance(arguments, dict):
            return "its arguments must be an object"
        if exact_json.is_deeper_than(MAX_DEPTH, arguments):
            return f"its arguments are nested over {MAX_DEPTH} levels deep"
        try:
            # The validator supports only plain floats, so the arguments are read again without their exact literals.
            _compile_validator(exact_json.dumps(self.schema)).validate(json.loads(exact_json.dumps(arguments)))
        except jsonschema_rs.ValidationError as error:
            return error.message
        except ValueError, jsonschema_rs.ReferencingError:
            return "its arguments cannot be checked against its schema"
        return None


def intern_tools(tools: Mapping[str, Tool]) -> Mapping[str, Tool]:
    """Return a copy shared by all requests with equal `tools`, because each open stream keeps a reference."""
    fields = [[tool.name, tool.schema, tool.closed, tool.namespace] for tool in tools.values()]
    return _read_tools(exact_json.dumps(fields))


@lru_cache(maxsize=32)
def _read_tools(encoded: bytes) -> Mapping[str, Tool]:
    return {fields[0]: Tool(*fields) for fields in exact_json.loads(encoded)}


def _reject_remote_reference(uri: str) -> NoReturn:
    raise ValueError("a tool's schema may not refer to another document")


@lru_cache(maxsize=256)
def _compile_validator(schema: bytes) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(json.loads(schema), retriever=_reject_remote_reference)
