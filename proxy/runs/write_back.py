"""Writing a candidate to the project, with a backup and a journal that allow a rollback from any point."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from guards import exact_json
from proxy.attempts.files import DirectoryEntry, compute_fingerprint, open_entry, remove_empty_directories
from proxy.attempts.models import OBSTRUCTED, iter_parents
from proxy.runs.atomic_replace import FileReplacement, link_or_copy
from proxy.runs.rules.changes import FileChange
from proxy.system.paths import is_existing_path


class WriteBack:
    """Each file is backed up, then appended to the journal, and only then modified."""

    def __init__(self, project: Path, directory: Path) -> None:
        self._project = project
        self._directory = directory
        self._backup = directory / "backup"
        self._journal = directory / "journal.jsonl"
        self._completion_marker = directory / "whole"

    @property
    def is_complete(self) -> bool:
        """Every file has been written, and no rollback has started."""
        return is_existing_path(self._completion_marker)

    def write_changes(self, candidate_directory: Path, changes: Sequence[FileChange]) -> list[str]:
        """Stop at the first file that the user has edited and return its path. Return an empty list on success."""
        self._backup.mkdir(parents=True)
        for index, change in enumerate(changes):
            try:
                if not self._write_change(candidate_directory, change, index):
                    return [change.path]
            except OSError as error:  # Its filename is a temporary name, or lacks the directory.
                raise OSError(error.errno, error.strerror, str(self._project / change.path)) from error
        self._completion_marker.touch()
        return []

    def find_late_edits(self) -> list[str]:
        """Return the paths that were written through an open descriptor after they were replaced."""
        changes = [change for change, _ in self._read_journal() if change.before]
        return [change.path for change in changes if compute_fingerprint(self._backup, change.path) != change.before]

    def roll_back(self) -> None:
        """Idempotent, and safe to interrupt at any point."""
        self._completion_marker.unlink(missing_ok=True)
        for index, (change, new_directories) in reversed(list(enumerate(self._read_journal()))):
            if compute_fingerprint(self._project, change.path) != OBSTRUCTED:
                with suppress(FileNotFoundError), ExitStack() as stack:
                    target = stack.enter_context(open_entry(self._project, change.path, change.after is None))
                    backup = stack.enter_context(open_entry(self._backup, change.path)) if change.before else None
                    self._create_replacement(target, change, index).restore(backup)
            remove_empty_directories(self._project, new_directories)

    def _write_change(self, candidate_directory: Path, change: FileChange, index: int) -> bool:
        project, path = self._project, change.path
        if compute_fingerprint(project, path) != change.before:
            return False
        if change.before:
            with open_entry(project, path) as original, open_entry(self._backup, path, create_parents=True) as backup:
                link_or_copy(original, backup)
        new_directories = [parent for parent in iter_parents(path) if compute_fingerprint(project, parent) is None]
        self._append_to_journal(change, new_directories)
        with ExitStack() as stack:
            target = stack.enter_context(open_entry(project, path, create_parents=change.before is None))
            source = stack.enter_context(open_entry(candidate_directory, path)) if change.after else None
            is_written = self._create_replacement(target, change, index).write(source)
        if change.after is None:
            remove_empty_directories(project, iter_parents(path))
        return is_written

    def _create_replacement(self, target: DirectoryEntry, change: FileChange, index: int) -> FileReplacement:
        return FileReplacement(target, change, f"{self._directory.parent.name}-{index}")

    def _append_to_journal(self, change: FileChange, new_directories: list[str]) -> None:
        with self._journal.open("ab") as journal:
            journal.write(exact_json.dumps(change._asdict() | {"new_directories": new_directories}) + b"\n")
            journal.flush()
            os.fsync(journal.fileno())

    def _read_journal(self) -> list[tuple[FileChange, list[str]]]:
        """Skip an unterminated last line, because its change was never applied."""
        lines = self._journal.read_bytes().split(b"\n")[:-1] if is_existing_path(self._journal) else []
        rows = map(exact_json.loads, lines)
        return [(FileChange(row["path"], row["before"], row["after"]), row["new_directories"]) for row in rows]
