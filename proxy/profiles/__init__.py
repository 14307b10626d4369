"""The built-in harness profiles, and loading them together with a user's own."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from guards.receipts.profile import Profile
from proxy.state.settings import Settings, format_validation_error, read_toml
from proxy.system.errors import UsageError


def load_profiles(extra: Sequence[Path]) -> dict[str, Profile]:
    """Return profiles by name, in matching order. Those in `extra` come first and override built-in profiles."""
    profiles: dict[str, Profile] = {}
    for path in extra:
        profile = load_profile(path)
        if profiles.setdefault(profile.name, profile) != profile:
            raise UsageError(f"{path}: another of your profiles is already named {profile.name}")
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        if path.stem not in profiles:
            profiles[path.stem] = load_profile(path)
    return profiles


def load_configured_profiles(settings: Settings) -> dict[str, Profile]:
    """Raises UsageError if `settings.harness` names no profile."""
    profiles = load_profiles(settings.profiles)
    if settings.harness:
        get_profile(settings.harness, profiles)
    return profiles


def load_profile(path: Path) -> Profile:
    try:
        return Profile.model_validate(read_toml(path))
    except ValidationError as error:
        raise UsageError(f"{path}: {format_validation_error(error)}") from None


def get_profile(name: str, profiles: dict[str, Profile]) -> Profile:
    if name not in profiles:
        raise UsageError(f"there is no profile named {name}; choose from {', '.join(sorted(profiles))}")
    return profiles[name]
