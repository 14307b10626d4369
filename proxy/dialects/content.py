"""Message content, which every dialect writes as a string or as a list of parts."""

from typing import Any

from guards.exact_json import Json
from guards.history.entries import Part

_TEXT_TYPES = ("text", "input_text", "output_text")


def is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str)


def read_parts(content: Any) -> list[Part]:
    if isinstance(content, str):
        return [content]
    if content is None:
        return []
    if isinstance(content, list) and all(isinstance(part, dict | str) for part in content):
        return [part["text"] if is_text(part) else part for part in content]
    if isinstance(content, dict):
        return [content["text"] if is_text(content) else content]
    raise TypeError("content must be a string, an object or a list of them")


def write_parts(parts: list[Part], original: Any, text_type: str = "text") -> str | list[Json]:
    """Return a string if `original` was one and `parts` is one text; otherwise a list."""
    if not isinstance(original, list) and len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"type": text_type, "text": part} if isinstance(part, str) else part for part in parts if part]


def append_text(message: Json, text: str, text_type: str = "text") -> Json:
    """Return a copy whose last text is extended, so that a string and a one-part list stay the same content."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return message | {"content": (content or "") + text}
    parts = list(content) if isinstance(content, list) else [content]
    if text_indexes := [index for index, part in enumerate(parts) if is_text(part)]:
        last = parts[text_indexes[-1]]
        parts[text_indexes[-1]] = last | {"text": last["text"] + text}
    else:
        parts.append({"type": text_type, "text": text})
    return message | {"content": parts}
