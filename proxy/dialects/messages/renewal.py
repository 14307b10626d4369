"""The Messages request that renews a cache entry, and its response."""

from guards import exact_json
from guards.cost.tokens import Usage
from proxy.dialects.request import get_object
from proxy.dialects.usage import read_messages_usage


def encode_renewal(body: bytes, max_tokens: int) -> bytes:
    """Every other parameter stays, because thinking, effort and `tool_choice` are part of the cache key."""
    return exact_json.dumps(exact_json.loads(body) | {"max_tokens": max_tokens, "stream": False})


def read_renewal_usage(response_body: bytes) -> Usage | None:
    response = exact_json.loads_object(response_body) or {}
    usage = get_object(response, "usage")
    return read_messages_usage(usage) if usage else None
