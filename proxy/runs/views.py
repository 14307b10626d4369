"""Runs as JSON for the command line, the API and the panel. Evidence is returned only if it matches its digest."""

import hashlib
import os
from dataclasses import asdict
from pathlib import Path

from guards.exact_json import Json
from ledger.keys import Keys
from ledger.storage.store import Session
from proxy.attempts.files import DirectoryEntry, open_entry, to_os_string
from proxy.runs import store
from proxy.runs.directory import RunDirectory
from proxy.runs.rules.changes import FileChange
from proxy.runs.rules.run import Run, RunChain
from proxy.runs.store import NotFoundError
from proxy.runs.workspace import RunWorkspace
from proxy.system.errors import CommandError

CHANGES_PER_PAGE = 200
BYTES_PER_PAGE = 64 * 1024

_MAX_TITLE_CHARACTERS = 80
_MAX_UTF8_CONTINUATION_BYTES = 3


class CorruptArtifactError(CommandError):
    pass


def summarize_run(chain: RunChain, run: Run) -> Json:
    return {
        "id": run.id,
        "root": chain.root,
        "parent": run.parent,
        "state": run.state.value,
        "reasons": [asdict(reason) for reason in run.reasons],
        "revision": run.revision,
        "draining": run.draining,
        "created_at": run.created_at,
        "title": run.spec.task.strip().partition("\n")[0][:_MAX_TITLE_CHARACTERS],
        "project": run.spec.project,
        "budget": chain.budget.model_dump(),
    }


def list_runs(session: Session, keys: Keys, before: int | None, limit: int) -> Json:
    """`limit` is a number of chains, not of runs."""
    page = store.list_chains(session, keys, before, limit + 1)
    summaries = [summarize_run(chain, run) for _, chain in page[:limit] for run in reversed(chain.runs)]
    return {"runs": summaries, "next": page[limit - 1][0] if len(page) > limit else None}


def get_run_details(session: Session, chain: RunChain, run: Run) -> Json:
    conversations = store.list_conversations(session, [entry.id for entry in run.attempts])
    return summarize_run(chain, run) | {
        **run.model_dump(include={"edition", "baseline", "candidate", "review", "repairs", "write_backs"}),
        "spec": run.spec.model_dump() | {"env": dict.fromkeys(run.spec.env, "(hidden)")},
        "attempts": [entry.model_dump() | {"conversations": conversations[entry.id]} for entry in run.attempts],
        "chain": [{"id": member.id, "state": member.state.value} for member in chain.runs],
    }


def get_changes_page(
    directory: RunDirectory,
    run: Run,
    attempt_id: str | None,
    offset: int,
    limit: int = CHANGES_PER_PAGE,
    preview: bool = False,
) -> Json:
    """With `preview`, each row also has the `action` that a write-back would take on the current project."""
    workspace, attempt_id = RunWorkspace(directory, run), attempt_id or _get_candidate_attempt_id(run)
    changes = _load_changes(workspace, run, attempt_id)
    rows = [
        change._asdict() | {"kind": change.kind, "in_scope": run.spec.is_in_scope(change.path)}
        for change in changes[offset : offset + limit]
    ]
    next_offset = _get_next_offset(offset + limit, len(changes))
    page = {"attempt": attempt_id, "changes": rows, "total": len(changes), "next": next_offset}
    if not preview:
        return page
    actions = workspace.preview_write_back(changes)
    rows = [row | {"action": action} for row, action in zip(rows, actions[offset:], strict=False)]
    return page | {"changes": rows, "conflicts": actions.count("conflict")}


def get_artifact_page(directory: RunDirectory, run: Run, name: str, offset: int, limit: int = BYTES_PER_PAGE) -> Json:
    """`name` is ATTEMPT/LOG, or ATTEMPT/files/PATH for a candidate's file. `offset` and `limit` are in bytes."""
    workspace, (attempt_id, _, path) = RunWorkspace(directory, run), to_os_string(name).partition("/")
    fingerprints = next((entry.artifacts for entry in run.attempts if entry.id == attempt_id), {})
    if path.startswith("files/"):
        changes = _load_changes(workspace, run, attempt_id)
        fingerprints = {f"files/{change.path}": change.after for change in changes if change.after}
    if (fingerprint := fingerprints.get(path)) is None:
        raise NotFoundError(f"run {run.id} has no artifact {name}")
    data, size = _read_verified_range(workspace.directory, f"{attempt_id}/{path}", fingerprint, offset, limit)
    text, next_offset = data.decode(errors="replace"), _get_next_offset(offset + len(data), size)
    return {"name": name, "digest": fingerprint, "bytes": size, "text": text, "next": next_offset}


def _read_verified_range(root: Path, path: str, fingerprint: str, offset: int, limit: int) -> tuple[bytes, int]:
    """Return the requested bytes, extended to the end of a UTF-8 character, and the size of the file."""
    file_type, _, expected_digest = fingerprint.partition(":")
    try:
        with open_entry(root, path) as entry:
            digest, data, size = _hash_and_read(entry, file_type, offset, limit + _MAX_UTF8_CONTINUATION_BYTES)
    except OSError:
        raise CorruptArtifactError(f"{path} is missing from this state directory, or has been modified") from None
    if digest != expected_digest:
        raise CorruptArtifactError(f"{path} no longer matches its digest")
    while limit < len(data) and data[limit] & 0xC0 == 0x80:
        limit += 1
    return data[:limit], size


def _hash_and_read(entry: DirectoryEntry, file_type: str, offset: int, length: int) -> tuple[str, bytes, int]:
    """Read in a single pass, so that the returned range comes from the bytes that were hashed."""
    digest, data, size = hashlib.sha256(), b"", 0
    for chunk in [os.fsencode(entry.read_link())] if file_type == "link" else entry.read_chunks():
        digest.update(chunk)
        data += chunk[max(0, offset - size) : max(0, offset + length - size)]
        size += len(chunk)
    return digest.hexdigest(), data, size


def _get_candidate_attempt_id(run: Run) -> str:
    if run.candidate is None:
        raise NotFoundError(f"run {run.id} has no candidate")
    return run.candidate.attempt


def _load_changes(workspace: RunWorkspace, run: Run, attempt_id: str) -> list[FileChange]:
    if not any(entry.id == attempt_id and entry.candidate for entry in run.attempts):
        raise NotFoundError(f"run {run.id} has no candidate from attempt {attempt_id}")
    if (changes := workspace.load_changes(attempt_id)) is None:
        raise CorruptArtifactError(
            "the change list is missing from this state directory, or no longer matches its digest"
        )
    return changes


def _get_next_offset(end: int, total: int) -> int | None:
    return end if end < total else None
