"""Reading a run's spec, and validating it against the file system and the settings."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from proxy.attempts.credentials import check_no_secrets
from proxy.attempts.files import to_os_string
from proxy.attempts.processes import check_program
from proxy.attempts.trees import check_project
from proxy.profiles import get_profile, load_profiles
from proxy.runs.rules.spec import RunSpec, decode_path
from proxy.state.settings import HttpUrl, Settings, format_validation_error, read_toml
from proxy.system.errors import UsageError
from proxy.upstream.client import Upstream

_MAX_SPEC_BYTES = 1 << 20


def read_spec(path: Path, settings: Settings) -> RunSpec:
    if path.is_file() and path.stat().st_size > _MAX_SPEC_BYTES:
        raise UsageError(f"{path} exceeds the limit of {_MAX_SPEC_BYTES >> 20} MiB")
    values = read_toml(path)
    try:
        spec = validate_spec(values, path.parent, settings)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    path, project = path.resolve(), to_os_string(spec.project)
    if not path.is_relative_to(project):
        return spec
    # If an agent's edit of the spec were written back, it would control the next run's commands and upstream.
    return spec.model_copy(update={"ignore": [*spec.ignore, decode_path(str(path.relative_to(project)))]})


def validate_spec(values: Any, base_directory: Path | None, settings: Settings) -> RunSpec:
    """Return the spec with `project` and `upstream` resolved. A relative `project` requires `base_directory`."""
    try:
        spec = RunSpec.model_validate(values)
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from None
    project = _resolve_project(spec, base_directory, settings)
    spec = spec.model_copy(update={"project": project, "upstream": _resolve_upstream(spec, settings)})
    check_commands(spec)
    if spec.harness:
        get_profile(spec.harness, load_profiles(settings.profiles))
    return spec


def check_commands(spec: RunSpec) -> None:
    for command in filter(None, [spec.agent, spec.review, *spec.accept]):
        check_program(command, Path(to_os_string(spec.project)), spec)


def _resolve_project(spec: RunSpec, base_directory: Path | None, settings: Settings) -> str:
    path = Path(to_os_string(spec.project)).expanduser()
    if base_directory is None and not path.is_absolute():
        raise UsageError(f"project: {spec.project!r} is relative; use an absolute path")
    project = (base_directory / path if base_directory else path).resolve()
    if project == settings.state_dir.resolve():
        raise UsageError(f"project: {project} is the state directory; change project or state_dir")
    check_project(project, settings.state_dir)
    check_no_secrets(project, settings)
    return decode_path(str(project))


def _resolve_upstream(spec: RunSpec, settings: Settings) -> str:
    if (upstream := spec.upstream or settings.upstream) is None:
        raise UsageError("upstream: it is not set; set it to the provider's base URL")
    try:
        TypeAdapter(HttpUrl).validate_python(upstream)
    except ValidationError as error:
        raise UsageError(f"upstream: {format_validation_error(error)}") from None
    Upstream(settings.model_copy(update={"upstream": upstream}))  # Rejects a URL that contains a credential.
    return upstream.rstrip("/")
