"""Relocating Python environments to a copy. They refer to the project by absolute path, and would import its files."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from proxy.attempts.files import to_os_string
from proxy.attempts.processes import build_reduced_environment
from proxy.runs.rules.spec import RunSpec

_EDITABLE_INSTALL_GLOBS = ("lib/python*/*-packages/*.pth", "lib/python*/*-packages/__editable__*.py")
_FINDER_MAPPING = re.compile(r"^MAPPING\b.*", re.MULTILINE)
_MAX_SCRIPT_BYTES = 1 << 20


def find_virtual_environments(project: Path) -> list[Path]:
    """Return the environments in the top two levels of `project`, as relative paths."""
    markers = [*project.glob("*/pyvenv.cfg"), *project.glob("*/*/pyvenv.cfg")]
    return [marker.parent.relative_to(project) for marker in markers if os.path.lexists(marker.parent / "bin/python")]


def relocate_environments(copy: Path, spec: RunSpec) -> RunSpec:
    """Rewrite the environments inside `copy`. Return `spec` with PATH and PYTHONPATH set for external ones."""
    project, inherited = Path(to_os_string(spec.project)), build_reduced_environment(spec)
    internal_prefixes = find_virtual_environments(project)
    for prefix in internal_prefixes:
        _rewrite_paths(copy / prefix, project, copy)
    path_entries = inherited.get("PATH", os.defpath).split(os.pathsep)
    search_path = [_map_to_copy(Path(directory), project, copy) for directory in path_entries]
    bin_directories = [*search_path, *(Path(to_os_string(command[0])).parent for command in spec.accept)]
    prefixes = [directory.parent for directory in bin_directories if directory.is_absolute()]
    prefixes += [project / prefix for prefix in internal_prefixes if (project / prefix).is_symlink()]
    external_prefixes = [prefix for prefix in dict.fromkeys(prefixes) if not prefix.is_relative_to(copy)]
    import_roots = [root.resolve() for prefix in external_prefixes for root in _iter_import_roots(prefix)]
    variables = {"PATH": _join_paths(search_path)}
    if copied_roots := [copy / root.relative_to(project) for root in import_roots if root.is_relative_to(project)]:
        variables["PYTHONPATH"] = _join_paths([*filter(None, [inherited.get("PYTHONPATH")]), *copied_roots])
    return spec.model_copy(update={"env": spec.env | variables})


def _map_to_copy(path: Path, project: Path, copy: Path) -> Path:
    if path.is_relative_to(project) and (copied_path := copy / path.relative_to(project)).exists():
        return copied_path
    return path


def _join_paths(paths: Iterable[Path | str]) -> str:
    return os.pathsep.join(dict.fromkeys(map(str, paths)))


def _iter_editable_installs(prefix: Path) -> Iterator[Path]:
    return (file for pattern in _EDITABLE_INSTALL_GLOBS for file in prefix.glob(pattern))


def _iter_import_roots(prefix: Path) -> Iterator[Path]:
    """A `.pth` file lists import roots, whereas a setuptools finder maps each module to its path."""
    for file in _iter_editable_installs(prefix):
        text = os.fsdecode(file.read_bytes()) if os.access(file, os.R_OK) else ""
        yield from (Path(line) for line in text.splitlines() if line.startswith("/"))
        for mapping in _FINDER_MAPPING.findall(text):
            yield from (Path(module_path).parent for module_path in re.findall(r": '(/[^']*)'", mapping))


def _rewrite_paths(prefix: Path, project: Path, copy: Path) -> None:
    project_pattern = re.compile(re.escape(os.fsencode(project)) + rb"(?=[/\s'\"]|$)")
    for file in [*prefix.glob("bin/*"), *_iter_editable_installs(prefix)]:
        if os.path.realpath(file) != str(file) or not file.is_file() or file.stat().st_size > _MAX_SCRIPT_BYTES:
            continue
        content = file.read_bytes()
        if " " in str(copy):  # The interpreter path of a shebang cannot contain a space.
            content = re.sub(rb"\A#!(" + project_pattern.pattern + rb"\S*)", rb'#!/usr/bin/env -S "\1"', content)
        rewritten, match_count = project_pattern.subn(lambda _: os.fsencode(copy), content)
        if match_count and b"\0" not in content:
            file.chmod(file.stat().st_mode | 0o200)
            file.write_bytes(rewritten)
