"""The fields of a call's record that the cost report reads: labels, digests and sizes. No I/O."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from guards import exact_json
from guards.cost.context import measure_new_results, measure_schemas
from guards.history.entries import Turn
from guards.history.exchanges import list_opening_messages
from ledger.events import MAX_LABEL_LENGTH, CallDetails
from ledger.keys import Keys
from proxy.dialects.request import Request
from proxy.pipeline.lru_cache import LruCache
from proxy.pipeline.request import PROJECT_HEADER, ParsedRequest
from proxy.state.settings import Settings

USER_HEADER = "x-foregone-user"

_DIGEST_LENGTH = 8
_USER_DIGEST_LENGTH = 12
_CACHED_TOOL_BYTES = 512 * 1024
_TOOL_LIST_OVERHEAD_BYTES = 1000
_RECORDED_KEY_COUNT = 4096


@dataclass(frozen=True, slots=True)
class RequestDetails:
    """It holds nothing large, because it lives for as long as the reply streams."""

    fields: CallDetails
    schema_bytes: dict[str, int]
    result_bytes: dict[str, int]


@dataclass(frozen=True, slots=True)
class _ToolList:
    definitions: Any
    digest: str
    schema_bytes: dict[str, int]


class CallDescriber:
    def __init__(self, settings: Settings, keys: Keys) -> None:
        self._settings = settings
        self._keys = keys
        self._tool_lists: LruCache[tuple[str, ...], _ToolList] = LruCache(_CACHED_TOOL_BYTES)
        self._recorded: LruCache[tuple[str, str], bool] = LruCache(_RECORDED_KEY_COUNT)
        """The conversation and digest of each tool list and turn whose sizes this process has recorded."""

    def describe_request(self, parsed: ParsedRequest, is_retry: bool) -> RequestDetails:
        request, headers = parsed.request, parsed.incoming.headers
        tool_list = self._get_tool_list(request)
        system = [each.parts for each in list_opening_messages(parsed.history) if each.role in ("system", "developer")]
        fields = CallDetails(toolsDigest=tool_list.digest, systemDigest=self._compute_digest("system", system))
        if user := headers.get(USER_HEADER) or self._compute_user(parsed.incoming.list_credentials()):
            fields["user"] = user[:MAX_LABEL_LENGTH]
        if project := headers.get(PROJECT_HEADER) or self._settings.project_label:
            fields["project"] = project[:MAX_LABEL_LENGTH]
        if parsed.session:
            fields["session"] = parsed.session[:MAX_LABEL_LENGTH]
        if len(parsed.history) > 1:
            fields["parentDigest"] = self._compute_turn_digest(parsed.history[-1].turn)
        if ttl := self._settings.cache_ttl or request.requested_ttl:
            fields["cacheTtl"] = ttl
        if is_retry:
            fields["retry"] = True
        return RequestDetails(fields, tool_list.schema_bytes, measure_new_results(parsed.history, request.tools))

    def build_fields(self, details: RequestDetails, conversation: str, turn: Turn | None) -> CallDetails:
        """`turn` is the reply, or None if it is incomplete. Then the sizes are left to the harness's next attempt."""
        fields = details.fields.copy()
        if turn is None:
            return fields
        fields["turnDigest"] = self._compute_turn_digest(turn)
        if details.schema_bytes and self._mark_recorded(conversation, fields["toolsDigest"]):
            fields["schemaBytes"] = details.schema_bytes
        # A side request repeats the newest results. Call ids can repeat too, so the sizes are part of the key.
        results_key = f"{fields.get('parentDigest')}/{sum(details.result_bytes.values())}"
        if details.result_bytes and self._mark_recorded(conversation, results_key):
            fields["resultBytes"] = details.result_bytes
        return fields

    def _mark_recorded(self, conversation: str, key: str) -> bool:
        """Return False if `key` was marked before."""
        is_new = (conversation, key) not in self._recorded
        self._recorded.put((conversation, key), True)
        return is_new

    def _get_tool_list(self, request: Request) -> _ToolList:
        """Comparing with the previous definitions is faster than serializing and hashing them."""
        names = tuple(request.tools)
        definitions = request.body.get("tools") or [tool.wire for tool in request.tools.values()]
        with suppress(RecursionError):
            if (cached := self._tool_lists.get(names)) and cached.definitions == definitions:
                return cached
        encoded = exact_json.dumps(definitions)
        digest = self._keys.compute_digest("tools", encoded)[:_DIGEST_LENGTH]
        tool_list = _ToolList(definitions, digest, measure_schemas(request.tools.values()))
        self._tool_lists.put(names, tool_list, len(encoded) + _TOOL_LIST_OVERHEAD_BYTES)
        return tool_list

    def _compute_user(self, credentials: Iterable[str | None]) -> str | None:
        """One key is one user, whichever header its harness sends it in."""
        if not (credential := next(filter(None, credentials), None)):
            return None
        key = exact_json.dumps(credential.removeprefix("Bearer "))
        return "key-" + self._keys.compute_digest("user", key)[:_USER_DIGEST_LENGTH]

    def _compute_turn_digest(self, turn: Turn) -> str:
        return self._compute_digest("turn-label", turn.calls[0].id if turn.calls else turn.text.strip())

    def _compute_digest(self, purpose: str, value: Any) -> str:
        return self._keys.compute_digest(purpose, exact_json.dumps(value))[:_DIGEST_LENGTH]
