"""A mock provider that replies with scripted turns, for the demo and the tests.

It shares no code with `proxy.dialects`, because it is the test oracle for that package.
"""

from proxy.demo.scripted.conversation import Message, ReceivedRequest, ScriptedTurn, ToolCall, Usage
from proxy.demo.scripted.model import Script, ScriptedModel

__all__ = ["Message", "ReceivedRequest", "Script", "ScriptedModel", "ScriptedTurn", "ToolCall", "Usage"]
