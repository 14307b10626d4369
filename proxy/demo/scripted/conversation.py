"""Dialect-independent requests and replies of the scripted model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    tool: str
    arguments: Json | str
    """An object, or the exact text to send."""
    id: str | None = None
    freeform: bool = False
    flagged: bool = False
    """Whether the verdict is `flagged`, if the request has `safeguards`."""

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Usage:
    input: int
    cached: int = 0
    """Included in `input`."""
    output: int = 0
    cache_write: int = 0
    """Included in `input`."""
    cache_write_extended: int = 0
    """The part of `cache_write` with the extended lifetime: 1 hour in Messages, 12 hours otherwise."""


@dataclass(frozen=True)
class ScriptedTurn:
    text: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    """Overrides `stop_reason` (Messages) or `finish_reason` (Chat), or sets `incomplete_details.reason` (Responses)."""


@dataclass(frozen=True)
class Message:
    """A system or user message, one tool result, or one whole turn of the assistant."""

    role: str
    text: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: str | None = None
    signature: str | None = None
    """Anthropic's signature, OpenAI's encrypted reasoning or Gemini's thought signature."""
    answers: str | None = None
    """The call id of a tool result."""
    wire: Sequence[Json] = field(default=(), repr=False)
    """The messages, items or blocks that it was parsed from."""
    status: str | None = None
    """The `status` of a Messages tool result."""
    stop_reason: str | None = None


@dataclass(frozen=True)
class ReceivedRequest:
    dialect: str
    """`chat`, `responses` or `messages`."""
    path: str
    """Includes the query string."""
    headers: Mapping[str, str] = field(repr=False)
    raw: bytes = field(repr=False)
    body: Json = field(repr=False)
    messages: Sequence[Message]

    @property
    def system(self) -> str:
        return "\n".join(message.text for message in self.messages if message.role == "system")

    @property
    def tools(self) -> dict[str, Json | None]:
        """Each tool's schema, by name. A freeform tool has none."""
        tools = [tool.get("function") or tool.get("custom") or tool for tool in self.body.get("tools") or []]
        # Codex's code mode declares its tools in namespaces of an input item.
        items = [message.wire[0] for message in self.messages if message.wire]
        namespaces = [tool for item in items if item.get("type") == "additional_tools" for tool in item["tools"]]
        tools += [tool for namespace in namespaces for tool in namespace.get("tools", [namespace])]
        return {tool["name"]: tool.get("parameters", tool.get("input_schema")) for tool in tools if "name" in tool}

    @property
    def results(self) -> list[str]:
        return [message.text for message in self.messages if message.role == "tool"]

    @property
    def calls(self) -> list[ToolCall]:
        return [call for message in self.messages for call in message.calls]

    @property
    def turns(self) -> int:
        """The number of assistant turns."""
        return sum(message.role == "assistant" for message in self.messages)
