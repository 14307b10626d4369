"""Checks that stop a spec from leaking the provider's key or Foregone's secret."""

import re
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from proxy.attempts.trees import walk_tree
from proxy.state.settings import Settings
from proxy.system.errors import UsageError

_KEY_SETTING = re.compile(rb"""upstream_key\s*=\s*["']([^"'\s]+)""", re.IGNORECASE)


def is_same_upstream(left: str | None, right: str | None) -> bool:
    return (left or "").rstrip("/") == (right or "").rstrip("/")


def bind_upstream(settings: Settings, upstream: str | None) -> Settings:
    """Return `settings` with a spec's `upstream`, unless that would send the configured key to another upstream."""
    if settings.upstream_key and settings.upstream and not is_same_upstream(settings.upstream, upstream):
        raise UsageError(
            f"spec upstream {_redact_url(upstream or '')} differs from {_redact_url(settings.upstream)}; "
            "FOREGONE_UPSTREAM_KEY is sent only to the configured upstream, so change one of them"
        )
    return settings.model_copy(update={"upstream": upstream})


def check_no_secrets(project: Path, settings: Settings) -> None:
    if secret := next(_find_secrets(project, settings), None):
        raise UsageError(f"project: the agent would receive a copy of {secret}; move that file out of the project")


def _redact_url(url: str) -> str:
    """Keep the host and the path. The user information and the query can contain credentials."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] + parts.path


def _find_secrets(project: Path, settings: Settings) -> Iterator[str]:
    """A settings file can contain the provider's key, and an agent can read every file in its copy."""
    key = settings.upstream_key.get_secret_value().encode() if settings.upstream_key else None
    secret_file = str(settings.secret_file.resolve()) if settings.secret_file else None
    if not key and not secret_file:
        return
    for path, entry, status in walk_tree(project, settings.state_dir, include_git=False):
        if f"{project}/{path}" == secret_file:
            yield f"Foregone's secret, in {path}"
        is_toml = path.endswith(".toml") and stat.S_ISREG(status.st_mode)
        if key and is_toml and any(key in _KEY_SETTING.findall(chunk) for chunk in entry.read_chunks()):
            yield f"the provider's key, in {path}"
