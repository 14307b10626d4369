"""`foregone verify`."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from guards.exact_json import Json
from ledger.storage.store import StoreUnavailable
from ledger.verification.sources import scan_store
from ledger.verification.verifier import Verifier
from proxy.improve.verification import ComposeVerifier
from proxy.reports.sources import report_progress, scan_files
from proxy.state.settings import Settings
from proxy.state.stores import (
    has_secret,
    has_state,
    load_keys,
    open_snapshot,
    open_store,
    read_store,
    require_store,
    translate_store_errors,
)
from proxy.system.errors import UsageError
from proxy.system.text import format_columns, format_inline

_PEM_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")
_MAX_LISTED_CHAINS = 10


def verify_ledger(
    settings: Settings, files: Sequence[Path] = (), key_files: Sequence[Path] = (), heads: Sequence[str] = ()
) -> Json:
    """Verify `files`, or the store if there are none, and return the report."""
    trusted = [key for path in key_files for key in _load_public_keys(path)]
    for head in heads:
        if not re.fullmatch("led-[0-9a-f]{64}", head):
            raise UsageError(f"--head must be a full record id (led- and 64 hex digits), not {head}")
    try:
        return _verify_files(settings, files, trusted, heads) if files else _verify_store(settings, trusted, heads)
    except sqlite3.OperationalError as error:
        raise UsageError(f"SQLite failed: {error}. A large ledger needs a writable directory in TMPDIR") from None


def _verify_store(settings: Settings, trusted: list[Ed25519PublicKey], heads: Sequence[str]) -> Json:
    require_store(settings)
    with (
        read_store(settings) as (session, keys),
        closing(report_progress(scan_store(session))) as source,
    ):
        return Verifier(ComposeVerifier(), trusted, heads, keys, session, is_store=True).run(source)


def _verify_files(
    settings: Settings, files: Sequence[Path], trusted: list[Ed25519PublicKey], heads: Sequence[str]
) -> Json:
    """Use the secret and the store if they exist, without creating either."""
    keys = load_keys(settings) if has_secret(settings) else None
    with translate_store_errors(), ExitStack() as stack:
        session = None
        if keys and has_state(settings):
            with suppress(StoreUnavailable):
                session = stack.enter_context(open_snapshot(open_store(settings, keys)))
        source = stack.enter_context(closing(report_progress(scan_files(files))))
        return Verifier(ComposeVerifier(), trusted, heads, keys, session).run(source)


def _load_public_keys(path: Path) -> list[Ed25519PublicKey]:
    try:
        keys = [load_pem_public_key(block) for block in _PEM_BLOCK.findall(path.read_bytes())]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError, UnsupportedAlgorithm:
        keys = []
    if ed25519_keys := [key for key in keys if isinstance(key, Ed25519PublicKey)]:
        return ed25519_keys
    raise UsageError(f"{path} holds no Ed25519 public key as UTF-8 PEM; `foregone key` prints one")


def render_report(report: Json) -> Iterator[str]:
    if fault := report["fault"]:
        yield f"FAILED: {format_inline(fault['reason'])}"
        if fault["place"]:
            yield f"  at {format_inline(fault['place'])}" + (
                f", record {format_inline(fault['record'])}" if fault["record"] else ""
            )
            yield f"  Valid records before it: {report['records']:,}"
        return
    chains = report["chains"]
    yield f"OK: {report['records']:,} records are {'authentic' if report['authenticated'] else 'consistent'}."
    yield f"Substitutions: {report['substitutions']:,} ({report['rederived']:,} derived again from content)"
    if decisions := report["decisions"]:
        yield f"Compose decisions: {decisions:,} ({report['decisions_rederived']:,} derived again from trials)"
    yield (
        "Chains:" if len(chains) <= _MAX_LISTED_CHAINS else f"The last {_MAX_LISTED_CHAINS} of {len(chains):,} chains:"
    )
    rows = [
        (
            chain["chain"],
            f"records {chain['first']} to {chain['last']}",
            "stopped" if chain["stopped"] else "open",
            chain["head"],
        )
        for chain in chains[-_MAX_LISTED_CHAINS:]
    ]
    yield from format_columns(rows, indent="  ")
    if report["unproven"]:
        yield "Not proved:"
        yield from (f"  {format_inline(note)}" for note in report["unproven"])
