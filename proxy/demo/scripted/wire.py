"""Helpers shared by the three wire formats."""

import json
import secrets
from typing import Any

from proxy.demo.scripted.conversation import Json

DELTA_LENGTH = 7
CACHE_MARKER_KEYS = ("cache_control", "prompt_cache_breakpoint")


def generate_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def split_deltas(text: str) -> list[str]:
    return [text[start : start + DELTA_LENGTH] for start in range(0, len(text), DELTA_LENGTH)]


def extract_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def get_role(message: Json) -> str:
    role: str = message["role"]
    return "system" if role == "developer" else role


def format_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def canonicalize(value: Any) -> Any:
    """Return the prompt cache key of `value`: no cache markers, and a single text part becomes a string."""
    if isinstance(value, dict):
        return {key: canonicalize(member) for key, member in value.items() if key not in CACHE_MARKER_KEYS}
    if not isinstance(value, list):
        return value
    match members := [canonicalize(member) for member in value]:
        case [{"type": "text" | "input_text" | "output_text", "text": text}]:
            return text
    return members
