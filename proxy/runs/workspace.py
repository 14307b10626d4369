"""A run's private files: its baseline, and each attempt's working copy, candidate and logs."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from guards import exact_json
from proxy.attempts.files import (
    DirectoryEntry,
    compute_fingerprint,
    copy_file,
    open_entry,
    remove_empty_directories,
    to_os_string,
)
from proxy.attempts.models import iter_parents
from proxy.attempts.trees import TreeTooLargeError, build_manifest, copy_tree, find_git_ignored, remove_tree
from proxy.runs.directory import RunDirectory
from proxy.runs.python_environments import find_virtual_environments
from proxy.runs.rules.changes import (
    FileChange,
    Manifest,
    WriteAction,
    apply_changes,
    compute_write_actions,
    diff_manifests,
)
from proxy.runs.rules.run import ATTEMPT_STATES, DECIDED_STATES, FrozenCandidate, Run, RunState, get_root_id

CHANGE_LIST_NAME = "changes.json"
_MAX_LISTED_LINKS = 20


class CopyScan(NamedTuple):
    """`digest` and `changes` exclude the ignored changes."""

    digest: str
    changes: list[FileChange]
    ignored_count: int


class RunWorkspace:
    """Manifests and change lists use `exact_json`, because a file name can contain lone surrogates."""

    def __init__(self, run_directory: RunDirectory, run: Run) -> None:
        self.directory = run_directory.path / get_root_id(run.id) / run.id
        self.project = Path(to_os_string(run.spec.project))
        self._baseline = self.directory / "baseline"
        self._run_directory = run_directory
        self._run = run

    def get_work_directory(self, attempt_id: str) -> Path:
        return self.directory / attempt_id / "work"

    def get_acceptance_directory(self, attempt_id: str) -> Path:
        return self.directory / attempt_id / "accept"

    def get_candidate_directory(self, attempt_id: str) -> Path:
        """It contains only the files that the candidate adds or modifies."""
        return self.directory / attempt_id / "files"

    def get_write_back_directory(self, number: int) -> Path:
        return self.directory / f"write-back-{number}"

    def hash_artifacts(self, attempt_id: str, names: Iterable[str]) -> dict[str, str]:
        directory = self.directory / attempt_id
        return {name: fingerprint for name in names if (fingerprint := compute_fingerprint(directory, name))}

    def copy_project(self, target: Path) -> None:
        remove_tree(target)
        copy_tree(self.project, target, self._run_directory.state_dir)

    def create_baseline(self) -> str:
        """Snapshot the project and return the snapshot's digest."""
        self.copy_project(self._baseline / "tree")
        manifest = build_manifest(self._baseline / "tree")
        (self._baseline / "manifest.json").write_bytes(exact_json.dumps(manifest))
        return self._hash_manifest(manifest)

    def assemble_copy(self, target: Path, changes: Sequence[FileChange]) -> None:
        """Recreate `target` from the baseline and `changes`, which are a subset of the candidate's."""
        remove_tree(target)
        copy_tree(self._baseline / "tree", target)
        for change in changes:
            assert self._run.candidate
            if change.after:
                copy_file(self.get_candidate_directory(self._run.candidate.attempt), target, change.path)
                continue
            with suppress(FileNotFoundError), open_entry(target, change.path) as entry:
                entry.remove()
            remove_empty_directories(target, iter_parents(change.path))

    def freeze_candidate(self, attempt_id: str) -> FrozenCandidate:
        source, target = self.get_work_directory(attempt_id), self.get_candidate_directory(attempt_id)
        if (scan := self.scan_copy(source)) is None:
            return FrozenCandidate(attempt=attempt_id, digest=None)
        remove_tree(target)
        target.mkdir()
        for change in scan.changes:
            if change.after:
                copy_file(source, target, change.path)
        (self.directory / attempt_id / CHANGE_LIST_NAME).write_bytes(exact_json.dumps(scan.changes))
        escaping_links = [change.path for change in scan.changes if is_escaping_link(target, change)]
        return FrozenCandidate(
            attempt=attempt_id,
            digest=scan.digest,
            changes=len(scan.changes),
            ignored=scan.ignored_count,
            escaping_links=escaping_links[:_MAX_LISTED_LINKS],
        )

    def scan_copy(self, copy: Path) -> CopyScan | None:
        """Compare `copy` with the baseline. Return None if it is unreadable or too large."""
        baseline = self._load_baseline_manifest()
        try:
            all_changes = diff_manifests(baseline, build_manifest(copy))
        except OSError, TreeTooLargeError:
            return None
        excluded_prefixes = tuple(f"{directory}/" for directory in self._iter_excluded_directories())
        paths = [
            path
            for path, _, _ in all_changes
            if not (self._run.spec.is_ignored(path) or f"{path}/".startswith(excluded_prefixes))
        ]
        included_paths = set(paths) - find_git_ignored(self.project, paths)
        changes = [change for change in all_changes if change.path in included_paths]
        return CopyScan(self._hash_manifest(apply_changes(baseline, changes)), changes, len(all_changes) - len(changes))

    def load_changes(self, attempt_id: str) -> list[FileChange] | None:
        """Return None if the change list is missing or does not match its recorded fingerprint."""
        path = self.directory / attempt_id / CHANGE_LIST_NAME
        with suppress(OSError):
            expected = self._run.get_attempt(attempt_id).artifacts.get(CHANGE_LIST_NAME)
            if expected and expected == DirectoryEntry(None, str(path)).compute_fingerprint():
                return [FileChange(*row) for row in exact_json.loads(path.read_bytes())]
        return None

    def load_verified_changes(self) -> list[FileChange] | None:
        """Return the candidate's changes, or None if there is no candidate or its list or files were modified."""
        if (candidate := self._run.candidate) and (changes := self.load_changes(candidate.attempt)) is not None:
            with suppress(OSError, TreeTooLargeError):
                manifest = build_manifest(self.get_candidate_directory(candidate.attempt))
                return changes if manifest == apply_changes({}, changes) else None
        return None

    def hash_assembled_copy(self, copy: Path) -> str | None:
        """Return the digest of every file in `copy`, or None if the baseline's manifest was modified."""
        is_baseline_intact = self._hash_manifest(self._load_baseline_manifest()) == self._run.baseline
        return self._hash_manifest(build_manifest(copy)) if is_baseline_intact else None

    def preview_write_back(self, changes: Sequence[FileChange]) -> list[WriteAction]:
        current = {change.path: compute_fingerprint(self.project, change.path) for change in changes}
        return compute_write_actions(changes, current)

    def remove_unused_copies(self) -> None:
        """Remove full copies of the project that no effect will read. Candidates, logs and backups are kept."""
        run = self._run
        if run.state in (*ATTEMPT_STATES, RunState.FREEZING, RunState.BLOCKED) or not self.directory.exists():
            return
        recorded_ids = {entry.id for entry in run.attempts}
        names = {path.name for path in self.directory.iterdir()}
        unused = [self.directory / name for name in names - recorded_ids if name.startswith("att-")]
        # The copies of older attempts were removed before the newer attempts were launched.
        recent_ids = [entry.id for entry in run.attempts[-2:]] + ([run.candidate.attempt] if run.candidate else [])
        for attempt_id in recent_ids:
            unused += [self.get_work_directory(attempt_id), self.get_acceptance_directory(attempt_id)]
        unused.append(self.get_write_back_directory(run.write_backs) / "accept")
        if run.state in DECIDED_STATES or run.baseline is None:
            unused.append(self._baseline)
        for tree in filter(Path.exists, unused):
            remove_tree(tree)

    def _hash_manifest(self, manifest: Manifest) -> str:
        # The digest is stored, so it needs the standard library's exact separators and escapes.
        return self._run_directory.keys.compute_digest("tree", json.dumps(manifest, sort_keys=True).encode())

    def _load_baseline_manifest(self) -> dict[str, str]:
        return dict(exact_json.loads((self._baseline / "manifest.json").read_bytes()))

    def _iter_excluded_directories(self) -> Iterator[Path]:
        yield from find_virtual_environments(self.project)
        if self._run_directory.state_dir.is_relative_to(self.project):
            yield self._run_directory.state_dir.relative_to(self.project)


def is_escaping_link(candidate_directory: Path, change: FileChange) -> bool:
    if not (change.after or "").startswith("link:"):
        return False
    with open_entry(candidate_directory, change.path) as link:
        target = Path(link.read_link())
    # A `..` after a name can resolve anywhere, because that name can be a link too.
    has_inner_parent_reference = ".." in dropwhile(lambda part: part == "..", target.parts)
    return has_inner_parent_reference or target.is_absolute() or target.parts.count("..") > change.path.count("/")
