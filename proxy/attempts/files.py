"""Operations on single files below a root. They never follow a symbolic link, even one created concurrently."""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from proxy.attempts.models import DIRECTORY, OBSTRUCTED, iter_parents

_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CHUNK_BYTES = 1 << 20


def to_os_string(text: str) -> str:
    """Return `text` in a form that system calls accept: as UTF-8 bytes if the locale's encoding cannot represent it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


@dataclass(frozen=True, slots=True)
class DirectoryEntry:
    """A name relative to an open directory descriptor, or a full path if `directory_fd` is None."""

    directory_fd: int | None
    name: str

    def get_status(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.directory_fd, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def with_name(self, name: str) -> DirectoryEntry:
        return DirectoryEntry(self.directory_fd, name)

    def read_link(self) -> str:
        return os.readlink(self.name, dir_fd=self.directory_fd)

    def read_chunks(self) -> Iterator[bytes]:
        with self.open(_FILE_FLAGS) as descriptor:
            while chunk := os.read(descriptor, _CHUNK_BYTES):
                yield chunk

    @contextmanager
    def open(self, flags: int = _DIRECTORY_FLAGS) -> Iterator[int]:
        descriptor = os.open(self.name, flags, 0o600, dir_fd=self.directory_fd)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def compute_fingerprint(self) -> str | None:
        """Return the file type and the digest of the content, or None if the entry does not exist."""
        if (status := self.get_status()) is None:
            return None
        if stat.S_ISLNK(status.st_mode):
            return "link:" + hashlib.sha256(os.fsencode(self.read_link())).hexdigest()
        if not stat.S_ISREG(status.st_mode):
            return DIRECTORY if stat.S_ISDIR(status.st_mode) else "special"
        digest = hashlib.sha256()
        for chunk in self.read_chunks():
            digest.update(chunk)
        return f"{'program' if status.st_mode & stat.S_IXUSR else 'file'}:{digest.hexdigest()}"

    def copy_to(self, target: DirectoryEntry) -> None:
        """Create `target`, which must not exist. Timestamps are preserved so that build tools do not rebuild."""
        status = os.stat(self.name, dir_fd=self.directory_fd, follow_symlinks=False)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(self.read_link(), target.name, dir_fd=target.directory_fd)
            return
        with target.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            for chunk in self.read_chunks():
                while chunk:
                    chunk = chunk[os.write(descriptor, chunk) :]
            os.fchmod(descriptor, status.st_mode & 0o777)
            os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))

    def remove(self) -> None:
        if (status := self.get_status()) and stat.S_ISDIR(status.st_mode):
            shutil.rmtree(self.name, dir_fd=self.directory_fd)
        elif status:
            os.unlink(self.name, dir_fd=self.directory_fd)


@contextmanager
def open_entry(root: Path, path: str, create_parents: bool = False) -> Iterator[DirectoryEntry]:
    """Raise NotADirectoryError if a parent of `path` is a file or a link, and FileNotFoundError if one is missing."""
    *parents, name = parts = path.split("/")
    if {"", ".", ".."} & set(parts):
        raise ValueError(f"path {path!r} is not a normalized relative path")
    directory_fd = os.open(root, _DIRECTORY_FLAGS)
    try:
        for parent in parents:
            if create_parents:
                with suppress(FileExistsError):
                    os.mkdir(parent, dir_fd=directory_fd)
            parent_fd, directory_fd = directory_fd, os.open(parent, _DIRECTORY_FLAGS, dir_fd=directory_fd)
            os.close(parent_fd)
        yield DirectoryEntry(directory_fd, name)
    finally:
        os.close(directory_fd)


def compute_fingerprint(root: Path, path: str) -> str | None:
    try:
        with open_entry(root, path) as entry:
            return entry.compute_fingerprint()
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP):
            return OBSTRUCTED
        raise


def remove_empty_directories(root: Path, directories: Iterable[str]) -> None:
    for directory in directories:
        with suppress(OSError), open_entry(root, directory) as entry:
            os.rmdir(entry.name, dir_fd=entry.directory_fd)


def copy_file(source_root: Path, target_root: Path, path: str) -> None:
    """Copy `path` between roots, replacing any conflicting entry. Its mtime is reset so that build tools rebuild."""
    if compute_fingerprint(target_root, path) == OBSTRUCTED:
        non_directory = next(
            parent for parent in iter_parents(path) if compute_fingerprint(target_root, parent) != OBSTRUCTED
        )
        with open_entry(target_root, non_directory) as entry:
            entry.remove()
    with open_entry(source_root, path) as source, open_entry(target_root, path, create_parents=True) as target:
        target.remove()
        source.copy_to(target)
        os.utime(target.name, dir_fd=target.directory_fd, follow_symlinks=False)
