"""A request on a model route: as it arrived, and parsed."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from guards import exact_json
from guards.history.entries import Entry, Turn
from guards.history.exchanges import list_opening_messages
from guards.plans import plan_tag
from guards.plans.revision import Revision
from guards.reasons import Mode
from guards.receipts import signed
from ledger.events import CallCompleted
from ledger.keys import Keys
from proxy.dialects import Purpose, Route
from proxy.dialects.request import UNREADABLE, Request
from proxy.pipeline.turn_names import TurnNamer
from proxy.system.errors import ProxyError

HARNESS_HEADER = "x-foregone-harness"
PROJECT_HEADER = "x-foregone-project"

_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_SESSION_HEADERS = (
    "x-claude-code-session-id",
    "session-id",
    "x-opencode-session-id",
    "x-deepseek-harness-session-id",
    "x-litellm-session-id",
    "x-session-id",
)

Resend = Callable[[bytes], Awaitable[tuple[int, bytes]]]
"""Sends a body with an earlier request's path and headers. Returns the status and the body, or raises ProxyError."""


@dataclass(frozen=True, slots=True)
class Caller:
    """What is known of a caller that Foregone itself launched."""

    attempt: str | None = None
    revision: Revision | None = None
    """Used for its new conversations instead of the active revision."""
    on_call: Callable[[CallCompleted], None] | None = None
    """Called with each provider call's record before the caller gets the end of the reply."""
    has_tokens: Callable[[], bool] = lambda: True
    """Whether its budget allows another provider call."""


@dataclass(frozen=True, slots=True)
class IncomingRequest:
    route: Route
    path: str
    query_key: str | None
    headers: Mapping[str, str]
    body: bytes | None
    """Decoded; None if its Content-Encoding is unknown."""
    caller: Caller = Caller()
    resend: Resend | None = None
    """None if the transport has no provider, so that no cache entry can be renewed."""

    def list_credentials(self) -> list[str | None]:
        return [self.query_key, *map(self.headers.get, _CREDENTIAL_HEADERS)]

    def compute_scope(self, keys: Keys) -> str:
        """Return a keyed digest of the credential and the client program. Turns are stored and cached under it."""
        product = self.headers.get("user-agent", "").partition("/")[0]
        labels = [product, self.headers.get(HARNESS_HEADER), self.headers.get(PROJECT_HEADER)]
        return keys.compute_digest("caller", exact_json.dumps([*self.list_credentials(), *labels]))


class ParsedRequest:
    """It is large, so nothing may keep it while a reply streams."""

    def __init__(self, incoming: IncomingRequest, scope: str, keys: Keys) -> None:
        self.incoming = incoming
        self.scope = scope
        self.expects_turn = incoming.route.purpose is Purpose.TURN
        self._keys = keys
        self.passthrough_reason: Mode | None = Mode.NOT_UNDERSTOOD
        """Why no plan can be taken from the reply."""
        if request := _read_request(incoming):
            self.passthrough_reason = request.find_passthrough_reason(self.expects_turn)
        dialect = incoming.route.dialect
        self.request = request or dialect.read_request({"messages": []})
        self.history = self.request.history
        self.has_signed_lines = request is not None and signed.MARK in (incoming.body or b"")

    @cached_property
    def credential(self) -> str:
        """A keyed digest that a plan is bound to. It covers the path too, where Azure names the model."""
        return self._keys.compute_digest(
            "credential", exact_json.dumps([self.incoming.path, *self.incoming.list_credentials()])
        )

    @cached_property
    def session(self) -> str:
        """The harness's own conversation id, or "". It is only a label: subagents and side requests share it."""
        return next(filter(None, map(self.incoming.headers.get, _SESSION_HEADERS)), "")

    @cached_property
    def opening_digest(self) -> str:
        """Of the user's text only: system text may hold the date, or differ in a side request."""
        texts = [message.text for message in list_opening_messages(self.history) if message.role == "user"]
        return self._keys.compute_digest("opening", exact_json.dumps(texts))

    @cached_property
    def turn_namer(self) -> TurnNamer:
        return TurnNamer(self._keys, self.opening_digest, self.session, tuple(self.request.tools))

    def join_opening_text(self) -> str:
        return "\n".join([message.text for message in list_opening_messages(self.history)])

    def list_texts_with_tag(self) -> list[str]:
        """Return the texts that the model could copy a plan tag from."""
        if plan_tag.NAME.encode() not in (self.incoming.body or b""):
            return []
        entries = (entry for exchange in self.history for entry in (exchange.turn, *exchange.following))
        return [text for entry in entries for text in _list_untrusted_texts(entry) if plan_tag.NAME in text]


def _list_untrusted_texts(entry: Entry) -> list[str]:
    """Return all that the model did not write. Documents, search results and built-in tools' output hold text too."""
    if isinstance(entry, Turn):
        return list(map(exact_json.dumps_text, entry.server_tool_results))
    return [entry.text, *(exact_json.dumps_text(part) for part in entry.parts if not isinstance(part, str))]


def _read_request(incoming: IncomingRequest) -> Request | None:
    """Return None for an encoding or a shape that Foregone does not know. Such a request passes through."""
    if incoming.body is None:
        return None
    try:
        body = exact_json.loads(incoming.body)
    except exact_json.InvalidJson as error:
        raise ProxyError(400, f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ProxyError(400, "the request body must be a JSON object")
    try:
        return incoming.route.dialect.read_request(body)
    except UNREADABLE:
        return None
