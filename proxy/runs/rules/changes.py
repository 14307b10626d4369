"""The three-way comparison of a candidate, its baseline and the current project."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from proxy.attempts.models import DIRECTORY, OBSTRUCTED, iter_parents

Manifest = Mapping[str, str]
"""Maps each path to its fingerprint."""
WriteAction = Literal["write", "delete", "same", "conflict"]


class FileChange(NamedTuple):
    path: str
    before: str | None
    after: str | None

    @property
    def kind(self) -> str:
        return "added" if self.before is None else "deleted" if self.after is None else "modified"


def diff_manifests(baseline: Manifest, candidate: Manifest) -> list[FileChange]:
    """Deletions sort first, so that a file can replace a directory and vice versa."""
    paths = [path for path in baseline.keys() | candidate.keys() if baseline.get(path) != candidate.get(path)]
    paths.sort(key=lambda path: (path in candidate, path))
    return [FileChange(path, baseline.get(path), candidate.get(path)) for path in paths]


def apply_changes(baseline: Manifest, changes: Iterable[FileChange]) -> dict[str, str]:
    merged = {**baseline, **{change.path: change.after for change in changes}}
    return {path: fingerprint for path, fingerprint in merged.items() if fingerprint}


def compute_write_actions(changes: Sequence[FileChange], current: Mapping[str, str | None]) -> list[WriteAction]:
    """Return the write-back action of each change, given the `current` fingerprints of the changed paths."""
    deleted = {change.path for change in changes if change.after is None}
    deleted_parents = {parent for path in deleted for parent in iter_parents(path)}

    def choose_action(change: FileChange) -> WriteAction:
        actual = current[change.path]
        if actual == change.after:
            return "same"
        if (actual == DIRECTORY and change.path in deleted_parents) or (
            actual == OBSTRUCTED and not deleted.isdisjoint(iter_parents(change.path))
        ):
            actual = None
        if actual != change.before:
            return "conflict"
        return "write" if change.after else "delete"

    return [choose_action(change) for change in changes]
