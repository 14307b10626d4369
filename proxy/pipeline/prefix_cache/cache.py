"""Finding, validating and extending cached prefixes. No I/O."""

import hmac
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from guards import exact_json
from guards.history.exchanges import Exchange, History, find_newest_signature, list_results
from guards.plans import plan_tag
from guards.view.pin import Pin
from guards.view.rewrite import Rewrite, find_missing_anchors
from guards.view.transform import View
from proxy.dialects.request import Replacements, Request
from proxy.pipeline.lru_cache import LruCache
from proxy.pipeline.prefix_cache.patch import Chunk, Segment, apply_patch, build_patch, measure_patch
from proxy.pipeline.prefix_cache.spans import find_span
from proxy.pipeline.request import IncomingRequest, ParsedRequest

# Harnesses move their cache markers within the newest exchanges, and the decision reads the last one.
_UNCACHED_EXCHANGE_COUNT = 2
# Extending a prefix authenticates all of it, so it waits until there is this much parsing work to add.
_MIN_EXTENSION_WORK = 12_000
_WORK_PER_ENTRY = 1000
_PREFIX_OVERHEAD_BYTES = 1000
# A text that is shared with the harness's bytes saves memory, but costs each later request a slice.
_MIN_SHARED_BYTES = 2000
_KEY_LENGTH = 64
_UNEDITED: tuple[Chunk, ...] = (slice(None),)
_PLACEHOLDER = {"foregone": secrets.token_hex(16)}
_PLACEHOLDER_BYTES = exact_json.dumps(_PLACEHOLDER)
# These affect later turns, so the pipeline must see them in every request.
_UNCACHEABLE_TEXTS = (plan_tag.NAME.encode(), b'"additional_tools"', b'"tool_removal"')


@dataclass(frozen=True, slots=True)
class CachedPrefix:
    length: int
    tag: bytes
    """Authenticates the harness's bytes, which would double the memory if they were stored."""
    patch: tuple[Chunk, ...]
    """Turns the harness's bytes into the provider's."""
    key_offset: int
    """The offset of its first call id, by which a later request finds it."""
    pin: Pin
    profile_name: str
    missing_anchors: frozenset[str]
    signature: str | None


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """A cached prefix in one request."""

    cached: CachedPrefix
    body: bytes
    """The harness's full body."""
    start: int
    replaced_items: slice | None = None
    """The parsed items that the placeholder must still replace, if the prefix was extended during this request."""

    @property
    def is_edited(self) -> bool:
        return self.cached.patch != _UNEDITED

    def build_remainder(self) -> bytes:
        body = memoryview(self.body)
        return b"".join([body[: self.start], _PLACEHOLDER_BYTES, body[self.start + self.cached.length :]])

    def is_valid_for(self, remainder: History, pin: Pin | None, profile_name: str) -> bool:
        """The placeholder must end the opening and precede a turn, which proves that it is inside the history."""
        opening, cached = remainder[0].following, self.cached
        return (
            len(remainder) > 1
            and bool(opening)
            and opening[-1].wire == _PLACEHOLDER
            and (pin, profile_name) == (cached.pin, cached.profile_name)
            and not (cached.missing_anchors and cached.missing_anchors & find_missing_anchors(remainder, cached.pin))
        )


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self._prefixes: LruCache[tuple[str, bytes], CachedPrefix] = LruCache(capacity)
        self._is_enabled = capacity > 0
        self._cipher = AESGCM(AESGCM.generate_key(128))

    def find_prefix(self, incoming: IncomingRequest, scope: str) -> PrefixMatch | None:
        body = incoming.body or b""
        offset, key = _find_key(body, incoming)
        cached = self._prefixes.get((scope, key))
        if cached is None or (start := offset - cached.key_offset) < 0:
            return None
        is_same = hmac.compare_digest(self._compute_tag(memoryview(body)[start : start + cached.length]), cached.tag)
        return PrefixMatch(cached, body, start) if is_same else None

    def extend_prefix(
        self,
        parsed: ParsedRequest,
        match: PrefixMatch | None,
        rewrite: Rewrite,
        replacements: Replacements,
        profile_name: str,
    ) -> PrefixMatch | None:
        """Cache the request's stable exchanges too, if there are enough of them. Return the prefix to encode with."""
        end = max(0, min(rewrite.stable_count, len(parsed.history) - _UNCACHED_EXCHANGE_COUNT))
        request, exchanges = parsed.request, parsed.history[1:end]
        if not self._is_enabled or sum(map(_estimate_work, exchanges)) < _MIN_EXTENSION_WORK:
            return match
        body = match.body if match else parsed.incoming.body or b""
        offset, key = _find_key(body, parsed.incoming)
        starts = request.find_item_indexes(exchange.turn for exchange in parsed.history[1 : end + 1])
        # The placeholder of the matched prefix precedes the first turn, and becomes part of the new prefix.
        items = slice(starts[0] - 1 if match else starts[0], starts[-1])
        if offset < 0 or offset not in (span := _find_span_in_body(parsed, match, items)):
            return match
        source, patch = body[span.start : span.stop], _UNEDITED
        if replacements or (match and match.is_edited):
            patch = _extend_patch(match, source, _iter_segments(request, exchanges, starts, replacements))
        missing_anchors = find_missing_anchors(exchanges, rewrite.pin)
        cached = CachedPrefix(
            length=len(source),
            tag=self._compute_tag(source),
            patch=patch,
            key_offset=offset - span.start,
            pin=rewrite.pin,
            profile_name=profile_name,
            missing_anchors=missing_anchors & match.cached.missing_anchors if match else missing_anchors,
            signature=find_newest_signature(exchanges) or (match.cached.signature if match else None),
        )
        self._prefixes.put((parsed.scope, key), cached, measure_patch(patch) + _PREFIX_OVERHEAD_BYTES)
        return PrefixMatch(cached, body, span.start, items)

    def _compute_tag(self, data: bytes | memoryview) -> bytes:
        """GMAC, at over ten times the speed of SHA-256. A fixed nonce is safe because no tag leaves the process."""
        return self._cipher.encrypt(bytes(12), b"", data)


def encode_request(request: Request, view: View, replacements: Replacements, match: PrefixMatch | None) -> bytes:
    """Return the provider's full body. The prefix's bytes are copied only once."""
    items = request.items
    if match and (replaced := match.replaced_items):
        items = [*items[: replaced.start], _PLACEHOLDER, *items[replaced.stop :]]
    encoded = request.encode_view(view, request.apply_replacements(items, replacements) if replacements else items)
    if match is None:
        return encoded
    before, after = encoded.split(_PLACEHOLDER_BYTES)
    return apply_patch(
        [before, *match.cached.patch, after], memoryview(match.body)[match.start :][: match.cached.length]
    )


def _find_span_in_body(parsed: ParsedRequest, match: PrefixMatch | None, items: slice) -> range:
    """Return the offsets of these parsed items in the harness's full body, or an empty range if uncacheable."""
    body = parsed.incoming.body or b""
    start, stop = find_span(body, parsed.request.history_key, items.start, items.stop)
    if start == stop or any(body.find(text, start, stop) >= 0 for text in _UNCACHEABLE_TEXTS):
        return range(0)
    if match is None:
        return range(start, stop)
    return range(start, stop + len(match.body) - len(body)) if start == match.start else range(0)


def _extend_patch(match: PrefixMatch | None, source: bytes, segments: Iterator[Segment]) -> tuple[Chunk, ...]:
    if match is None:
        return tuple(build_patch(source, 0, segments))
    length = match.cached.length
    earlier = match.cached.patch if match.is_edited else [slice(length)]
    return (*earlier, b",", *build_patch(source, length, segments))


def _iter_segments(
    request: Request, exchanges: History, starts: list[int], replacements: Replacements
) -> Iterator[Segment]:
    """Yield the provider's bytes one exchange at a time, so that a long history needs no further copy."""
    for exchange, (start, end) in zip(exchanges, pairwise(starts), strict=True):
        encoded = exact_json.dumps(request.apply_replacements(request.items[start:end], replacements))[1:-1]
        yield (b"," if start > starts[0] else b"") + encoded, _iter_long_parts(exchange)


def _iter_long_parts(exchange: Exchange) -> Iterator[bytes]:
    """Most of a history is tool output, which a fold moves but does not change."""
    parts = (part for result in exchange.results.values() for part in result.parts)
    return (encoded[1:-1] for encoded in map(exact_json.dumps, parts) if len(encoded) >= _MIN_SHARED_BYTES)


def _find_key(body: bytes, incoming: IncomingRequest) -> tuple[int, bytes]:
    offset = body.find(incoming.route.dialect.call_id_key)
    return offset, body[offset : offset + _KEY_LENGTH]


def _estimate_work(exchange: Exchange) -> int:
    parts = (part for result in list_results([exchange]) for part in result.parts)
    sizes = [len(part) if isinstance(part, str) else _MIN_EXTENSION_WORK for part in parts]
    return sum(sizes) + _WORK_PER_ENTRY * len(exchange.following)
