"""Walking, copying and removing project trees, including their Git metadata."""

import asyncio
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from proxy.attempts.files import DirectoryEntry, copy_file
from proxy.system.errors import UsageError
from proxy.system.paths import require_directory

MAX_FILES = 250_000
MAX_BYTES = 8 << 30
MAX_DEPTH = 100

_TreeItem = tuple[str, DirectoryEntry, os.stat_result]


class TreeTooLargeError(UsageError):
    pass


def is_secret_name(name: str) -> bool:
    return name.startswith(".env")


def walk_tree(root: Path, excluded: Path | None = None, include_git: bool = True) -> Iterator[_TreeItem]:
    """Yield directories, files and links in pre-order, skipping `.env*` and the directory `excluded`."""
    excluded_status = excluded.stat() if excluded and excluded.exists() else None

    def walk_directory(directory: DirectoryEntry, prefix: str) -> Iterator[_TreeItem]:
        if prefix.count("/") > MAX_DEPTH:
            raise TreeTooLargeError(f"{root} exceeds the limit of {MAX_DEPTH} directory levels")
        with directory.open() as directory_fd:
            for name in os.listdir(directory_fd):  # noqa: PTH208
                if is_secret_name(name) or (not include_git and name.lower() == ".git"):
                    continue
                entry = DirectoryEntry(directory_fd, name)
                status = entry.get_status()
                if status is None or (excluded_status and os.path.samestat(status, excluded_status)):
                    continue
                if stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                    yield prefix + name, entry, status
                if stat.S_ISDIR(status.st_mode):
                    yield from walk_directory(entry, f"{prefix}{name}/")

    total_bytes = 0
    for index, (path, entry, status) in enumerate(walk_directory(DirectoryEntry(None, str(root)), "")):
        total_bytes += status.st_size
        if index >= MAX_FILES or total_bytes > MAX_BYTES:
            raise TreeTooLargeError(f"{root} exceeds the limit of {MAX_FILES:,} files or {MAX_BYTES >> 30} GiB")
        yield path, entry, status


def check_project(project: Path, excluded: Path | None = None) -> None:
    """Raise UsageError if `project` is missing, unreadable or too large. Nothing is copied."""
    require_directory("project", project)
    try:
        for path, entry, status in walk_tree(project.resolve(), excluded):
            access_mode = os.R_OK | os.X_OK if stat.S_ISDIR(status.st_mode) else os.R_OK
            is_readable = os.access(entry.name, access_mode, dir_fd=entry.directory_fd, effective_ids=True)
            if not (is_readable or stat.S_ISLNK(status.st_mode) or entry.get_status() is None):
                raise UsageError(f"project: no permission to read {project / path}")
    except OSError as error:
        raise UsageError(f"project: cannot read {error.filename}: {error.strerror}") from None


def copy_tree(source: Path, target: Path, excluded: Path | None = None) -> None:
    target.mkdir(mode=0o700, parents=True)
    for path, entry, status in walk_tree(source, excluded):
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(f"{target}/{path}")  # noqa: PTH102
        elif entry.name != ".git" or _is_internal_git_pointer(path, entry, status):
            with suppress(FileNotFoundError):  # An editor or Git may have deleted a temporary file since the listing.
                entry.copy_to(DirectoryEntry(None, f"{target}/{path}"))
        elif path == ".git":
            _create_shared_clone(source, target)


def copy_overlay(source: Path, target: Path) -> None:
    for path, _, status in walk_tree(source):
        if not stat.S_ISDIR(status.st_mode):
            copy_file(source, target, path)


def build_manifest(root: Path) -> dict[str, str]:
    """Map the path of each file and link outside `.git` to its fingerprint."""
    return {
        path: fingerprint
        for path, entry, status in walk_tree(root, include_git=False)
        if not stat.S_ISDIR(status.st_mode) and (fingerprint := entry.compute_fingerprint())
    }


def remove_tree(root: Path) -> None:
    """Best effort. The second pass handles read-only directories, such as those of Go's module cache."""
    shutil.rmtree(root, ignore_errors=True)
    if root.is_dir() and not root.is_symlink():
        for parent, directories, _ in os.walk(root):
            for directory in (Path(parent, name) for name in directories):
                if not directory.is_symlink():
                    with suppress(OSError):
                        directory.chmod(0o700)
        shutil.rmtree(root, ignore_errors=True)


async def run_in_thread[**P, T](function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but cancellation waits for `function`, so that cleanup cannot race with its writes."""
    future = asyncio.ensure_future(asyncio.to_thread(function, *arguments, **options))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(future, return_exceptions=True)
        raise


def find_git_ignored(project: Path, paths: Sequence[str]) -> set[str]:
    """Return the untracked `paths` that Git ignores in `project`. The agent can edit a copy's rules, but not these."""
    is_in_repository = any((directory / ".git").exists() for directory in (project, *project.parents))
    if not paths or not is_in_repository or not shutil.which("git"):
        return set()
    pathspecs = [".", *(f"./{path}" for path in paths)]  # Git would parse a leading colon as pathspec magic.
    output = _run_git(project, ["check-ignore", "--no-index", "--stdin", "-z"], pathspecs)
    ignored = {path.removeprefix("./") for path in output}
    if not ignored or ("." in ignored and not (project / ".git").exists()):
        return set()  # The rules of an enclosing repository do not apply if it ignores the entire project.
    return ignored - set(_run_git(project, ["ls-files", "-z"]))


def _is_internal_git_pointer(path: str, pointer: DirectoryEntry, status: os.stat_result) -> bool:
    """A worktree's `.git` points outside the tree. If it were copied, the agent would commit to the real repository."""
    if stat.S_ISLNK(status.st_mode):
        git_directory = pointer.read_link()
    else:
        git_directory = os.fsdecode(b"".join(pointer.read_chunks())).removeprefix("gitdir:").strip()
    return not os.path.normpath(Path(path).parent / git_directory).startswith(("/", "../"))


def _create_shared_clone(worktree: Path, copy: Path) -> None:
    """Create a separate repository in `copy` that reads the objects of `worktree` and never writes them."""
    if shutil.which("git"):
        _run_git(copy, ["clone", "--bare", "--shared", str(worktree.absolute()), ".git"])
        for arguments in (["config", "core.bare", "false"], ["remote", "remove", "origin"], ["read-tree", "HEAD"]):
            _run_git(copy, ["--git-dir=.git", *arguments])


def _run_git(directory: Path, arguments: list[str], paths: Sequence[str] = ()) -> list[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "FOREGONE_"))}
    stdin = os.fsencode("".join(f"{path}\0" for path in paths))
    process = subprocess.run(["git", *arguments], cwd=directory, env=environment, input=stdin, capture_output=True)
    return os.fsdecode(process.stdout).split("\0")[:-1]
