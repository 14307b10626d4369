"""The published prompt cache rules of Anthropic and OpenAI. They share no code with Foregone's own cost logic.

https://platform.claude.com/docs/en/build-with-claude/prompt-caching
https://developers.openai.com/api/docs/guides/prompt-caching
"""

import hashlib
import json
from dataclasses import dataclass
from itertools import pairwise

from proxy.demo.scripted.model import BYTES_PER_TOKEN
from proxy.demo.scripted.wire import CACHE_MARKER_KEYS

LOOKBACK_POSITIONS = 20
MAX_BREAKPOINTS = 4


@dataclass(frozen=True)
class Prefix:
    """The prompt up to the end of one content block."""

    digest: bytes
    token_count: int


@dataclass(frozen=True)
class Breakpoint:
    prefix: Prefix
    is_extended: bool
    """Whether it requests the extended lifetime: `1h` in Messages, `12h` otherwise."""


@dataclass(frozen=True)
class Prompt:
    token_count: int
    server_tool_results: list[Prefix]
    """The only prefixes for which the provider searches its cache."""
    breakpoints: list[Breakpoint]
    """The only prefixes that the provider writes, in prompt order."""


class PromptHasher:
    def __init__(self, model):
        self._hash = hashlib.sha256(_encode_json(model))
        self._byte_count = 0

    @property
    def prefix(self):
        return Prefix(self._hash.digest(), self._byte_count // BYTES_PER_TOKEN)

    def add_parameters(self, *values):
        """Invalidate every later prefix when `values` change, without adding tokens."""
        self._hash.update(_encode_json(values))

    def add_block(self, block):
        encoded = _encode_json(_normalize_block(block))
        self._hash.update(encoded)
        self._byte_count += len(encoded)
        return self.prefix


def parse_anthropic_prompt(body):
    hasher, prefixes, markers = PromptHasher(body.get("model")), [], {}

    def add_blocks(blocks, role):
        for block in blocks:
            hasher.add_parameters(role)
            if marker := _find_anthropic_marker(block):
                markers[len(prefixes)] = marker
            prefixes.append(hasher.add_block(block))

    add_blocks(body.get("tools") or [], "tools")
    hasher.add_parameters(body.get("speed"))
    add_blocks(_list_parts(body.get("system")), "system")
    has_images = any(block.get("type") == "image" for block in _iter_anthropic_blocks(body))
    effort = (body.get("output_config") or {}).get("effort")
    hasher.add_parameters(body.get("tool_choice"), body.get("thinking"), effort, has_images)
    for message in body["messages"]:
        add_blocks(_list_parts(message["content"]), message["role"])
    if body.get("cache_control"):
        markers.setdefault(len(prefixes) - 1, body["cache_control"])
    return Prompt(
        hasher.prefix.token_count,
        [prefix for index in markers for prefix in prefixes[max(index + 1 - LOOKBACK_POSITIONS, 0) : index + 1]],
        [Breakpoint(prefixes[index], marker.get("ttl") == "1h") for index, marker in markers.items()],
    )


def find_anthropic_errors(body):
    marked_blocks = [block for block in _iter_anthropic_blocks(body) if block.get("cache_control")]
    if any(block.get("type") in ("thinking", "redacted_thinking") for block in marked_blocks):
        yield "cache_control cannot be set on a thinking block"
    if any(block.get("text") == "" for block in marked_blocks):
        yield "cache_control cannot be set for empty text blocks"
    ttls = [block["cache_control"].get("ttl", "5m") for block in [*marked_blocks, body] if block.get("cache_control")]
    if ("5m", "1h") in pairwise(ttls):
        yield "a cache_control block with ttl='1h' must not come after one with ttl='5m'"
    if body.get("max_tokens") == 0:
        conflicts = {
            "stream": body.get("stream"),
            "thinking": (body.get("thinking") or {}).get("type") == "enabled",
            "output_config.format": (body.get("output_config") or {}).get("format"),
            "tool_choice": (body.get("tool_choice") or {}).get("type") in ("any", "tool"),
        }
        yield from (f"max_tokens=0 cannot be used with this `{name}`" for name, is_set in conflicts.items() if is_set)


def parse_openai_prompt(body):
    """Apply the rules of GPT-5.6 and later to a Chat or Responses request."""
    hasher, explicit, endings = PromptHasher(body.get("model")), {}, []
    for block in [*(body.get("tools") or []), *_list_parts(body.get("instructions"))]:
        hasher.add_block(block)
    items = body.get("messages") or body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        content_key = "output" if "output" in item else "content"
        hasher.add_block({key: value for key, value in item.items() if key != content_key})
        for part in _list_parts(item.get(content_key)):
            prefix = hasher.add_block(part)
            if (marker := part.get("prompt_cache_breakpoint")) is not None:
                explicit[prefix] = marker
        if item.get("role") in ("user", "tool") or content_key == "output":
            endings.append(hasher.prefix)
    options = body.get("prompt_cache_options") or {}
    if options.get("mode") == "explicit":
        endings = []
    written = sorted({*explicit, *endings[-1:]}, key=lambda prefix: prefix.token_count)[-MAX_BREAKPOINTS:]
    return Prompt(
        hasher.prefix.token_count,
        [*explicit, *endings[-1 - LOOKBACK_POSITIONS :]],
        [Breakpoint(prefix, (options | explicit.get(prefix, {})).get("ttl") == "12h") for prefix in written],
    )


def _list_parts(content):
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []


def _list_nested_parts(block):
    return _list_parts(block.get("content")) if block.get("type") == "tool_result" else []


def _iter_anthropic_blocks(body):
    for content in [body.get("tools"), body.get("system"), *(message["content"] for message in body["messages"])]:
        for block in _list_parts(content):
            yield from _list_nested_parts(block)
            yield block


def _find_anthropic_marker(block):
    """A marker inside a tool result counts as a marker on that result."""
    return next(filter(None, (part.get("cache_control") for part in [block, *_list_nested_parts(block)])), None)


def _normalize_block(block):
    """Remove what the model does not see: markers, the order of a block's own keys, and the spelling of a text part."""
    fields = {key: block[key] for key in sorted(block) if key not in CACHE_MARKER_KEYS}
    if fields.get("type") in ("text", "input_text", "output_text"):
        return fields["text"]
    if parts := _list_nested_parts(block):
        fields["content"] = [_normalize_block(part) for part in parts]
    return fields


def _encode_json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
