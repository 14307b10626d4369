"""Replacing one file of the project while the user may be saving it.

A check followed by a write would lose an edit made between the two. Instead, the new file is atomically exchanged with
the old one, and the displaced file is checked afterwards. If its fingerprint is unexpected, it is restored.
"""

import ctypes
import errno
import os
import stat
import sys

from proxy.attempts.files import DirectoryEntry
from proxy.runs.rules.changes import FileChange

# Python has no binding for a rename that never overwrites its target.
if sys.platform == "darwin":
    _RENAME_FUNCTION, _RENAME_NOREPLACE = "renameatx_np", 4
else:
    _RENAME_FUNCTION, _RENAME_NOREPLACE = "renameat2", 1
_RENAME_EXCHANGE = 2
_LIBC = ctypes.CDLL(None, use_errno=True)


class FileReplacement:
    """A target file and two temporary siblings. Their names derive from `tag`, so that recovery can find them."""

    def __init__(self, target: DirectoryEntry, change: FileChange, tag: str) -> None:
        self._target = target
        self._change = change
        self._tag = tag
        self._staged = target.with_name(f".foregone-{tag}.draft")
        self._swap = target.with_name(f".foregone-{tag}.spare")

    def write(self, source: DirectoryEntry | None) -> bool:
        """Replace the target with `source`, or delete it. If the user has edited it, keep it and return False."""
        if source:
            source.copy_to(self._staged)
            if self._staged.compute_fingerprint() != self._change.after:
                raise OSError(0, "the candidate was modified during the write-back", self._change.path)
            self._set_staged_metadata()
        return self._compare_and_swap(self._change.before)

    def restore(self, backup: DirectoryEntry | None) -> None:
        """Roll back a complete or partial `write`, unless the user has edited the target since."""
        self._remove_temporary_files()
        if self._target.compute_fingerprint() == self._change.after:
            if backup:
                link_or_copy(backup, self._staged)
            self._compare_and_swap(self._change.after)

    def _compare_and_swap(self, expected: str | None) -> bool:
        has_replacement = _move_entry(self._staged, self._swap)
        if self._target.compute_fingerprint() != expected:
            is_replaced = False
        elif expected is None:
            is_replaced = _move_entry(self._swap, self._target)
        elif has_replacement:
            is_replaced = _exchange_entries(self._swap, self._target)
        else:
            is_replaced = _move_entry(self._target, self._swap)
        is_replaced = self._remove_temporary_files() and is_replaced
        if self._target.directory_fd is not None:
            os.fsync(self._target.directory_fd)
        return is_replaced

    def _remove_temporary_files(self) -> bool:
        """If the swap file is a displaced user edit, restore it first and return False."""
        self._staged.remove()
        if was_edited := self._has_displaced_edit():
            if not _move_entry(self._swap, self._target) and self._is_known_version(self._target):
                _exchange_entries(self._swap, self._target)
            if self._has_displaced_edit():
                self._keep_displaced_edit()
        self._swap.remove()
        return not was_edited

    def _has_displaced_edit(self) -> bool:
        return self._swap.get_status() is not None and not self._is_known_version(self._swap)

    def _is_known_version(self, entry: DirectoryEntry) -> bool:
        return entry.compute_fingerprint() in (self._change.before, self._change.after)

    def _keep_displaced_edit(self) -> None:
        """The user saved twice during the replacement, so the other version is kept under a sibling name."""
        prefix, number = f"{self._target.name[:50]}.kept-{self._tag}", 1
        while self._swap.get_status() and not _move_entry(self._swap, self._swap.with_name(f"{prefix}-{number}")):
            number += 1

    def _set_staged_metadata(self) -> None:
        """Copy the target's owner and permissions, and reset the mtime so that build tools rebuild."""
        if (self._change.after or "").startswith("link:"):
            return
        with self._staged.open(os.O_RDONLY | os.O_NOFOLLOW) as descriptor:
            if (status := self._target.get_status()) and stat.S_ISREG(status.st_mode):
                os.fchmod(descriptor, _merge_modes(status.st_mode & 0o777, os.fstat(descriptor).st_mode))
                if os.geteuid() == 0:
                    os.fchown(descriptor, status.st_uid, status.st_gid)
            os.utime(descriptor)
            os.fsync(descriptor)


def link_or_copy(source: DirectoryEntry, target: DirectoryEntry) -> None:
    """Prefer a hard link, so that writes through an open descriptor of `source` also reach `target`."""
    try:
        descriptors = {"src_dir_fd": source.directory_fd, "dst_dir_fd": target.directory_fd}
        os.link(source.name, target.name, **descriptors, follow_symlinks=False)
    except OSError:
        source.copy_to(target)


def _merge_modes(old_mode: int, new_mode: int) -> int:
    """Return `old_mode`, made executable or non-executable like `new_mode`."""
    if old_mode & stat.S_IXUSR == new_mode & stat.S_IXUSR:
        return old_mode
    return old_mode | (old_mode & 0o444) >> 2 if new_mode & stat.S_IXUSR else old_mode & ~0o111


def _exchange_entries(left: DirectoryEntry, right: DirectoryEntry) -> bool:
    """Return False if either entry is missing."""
    return _rename_entry(left, right, _RENAME_EXCHANGE)


def _move_entry(source: DirectoryEntry, target: DirectoryEntry) -> bool:
    """Return False if `source` is missing or `target` exists."""
    return _rename_entry(source, target, _RENAME_NOREPLACE)


def _rename_entry(source: DirectoryEntry, target: DirectoryEntry, flags: int) -> bool:
    rename = getattr(_LIBC, _RENAME_FUNCTION)
    if rename(source.directory_fd, os.fsencode(source.name), target.directory_fd, os.fsencode(target.name), flags) == 0:
        return True
    error_number = ctypes.get_errno()
    if error_number in (errno.ENOENT, errno.EEXIST):
        return False
    is_unsupported = error_number in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
    cause = "this file system does not support atomic exchange" if is_unsupported else os.strerror(error_number)
    raise OSError(error_number, cause, target.name)
