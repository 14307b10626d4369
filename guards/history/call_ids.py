"""The call ids that Foregone generates. Each is recognised by its format, so it can be removed without the store."""

import hashlib
import re
import secrets
import string

_ALPHABET = string.ascii_letters + string.digits
_STEP_PREFIX = "foregone"
_STEP_LENGTH = 32
_SUFFIX_PREFIX = "_fg"
_SUFFIX_LENGTH = 13
_RANDOM_SUFFIX = re.compile(r"(?:^|[_-])([A-Za-z0-9]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})$")


def generate_random_text(length: int) -> str:
    return "".join([_ALPHABET[byte % len(_ALPHABET)] for byte in secrets.token_bytes(length)])


def generate_step_id() -> str:
    return _STEP_PREFIX + generate_random_text(_STEP_LENGTH - len(_STEP_PREFIX))


def is_step_id(call_id: str) -> bool:
    return len(call_id) == _STEP_LENGTH and call_id.startswith(_STEP_PREFIX)


def can_repeat(call_id: str) -> bool:
    """Whether another conversation may have the same id, as with `call_0` or `functions.bash:0`."""
    if has_suffix(call_id):
        return False
    random_suffix = _RANDOM_SUFFIX.search(call_id)
    return random_suffix is None or len(set(random_suffix[1])) < 8


def with_suffix(call_id: str) -> str:
    return call_id + _SUFFIX_PREFIX + generate_random_text(_SUFFIX_LENGTH - len(_SUFFIX_PREFIX))


def has_suffix(call_id: str) -> bool:
    return call_id[-_SUFFIX_LENGTH : len(_SUFFIX_PREFIX) - _SUFFIX_LENGTH] == _SUFFIX_PREFIX


def without_suffix(call_id: str) -> str:
    return call_id[:-_SUFFIX_LENGTH] if has_suffix(call_id) else call_id


def compute_plain_id(step_id: str) -> str:
    """Return a step's id for a provider. Mistral requires 9 alphanumeric characters, which all others accept."""
    return hashlib.sha256(step_id.encode(errors="replace")).hexdigest()[:9]
