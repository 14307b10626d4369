"""One pass over a ledger, which reports the first fault, or else what could not be proved."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Protocol

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from guards.exact_json import Json
from ledger.keys import Keys, Signer
from ledger.maintenance.rotation import list_signers
from ledger.records import Head
from ledger.storage.store import Session
from ledger.verification.chains import ChainChecker, Envelope, Fault, parse_public_key
from ledger.verification.duplicate_steps import DuplicateStepDetector, StepCount
from ledger.verification.sources import Corruption, ScanResult, is_content
from ledger.verification.substitutions import SubstitutionChecker

_COMPOSE_EVENTS = ("probe/completed", "compose/applied", "compose/rejected")
_MAX_LISTED_ITEMS = 5
_MAX_KEY_GENERATIONS = 100


class ComposeChecker(Protocol):
    """Recomputes compose decisions from their probes. Its checks raise Fault."""

    decisions: int
    rederived: int
    postponed: list[Envelope]
    """Decisions whose probe has not been read yet."""

    def check(self, record: Envelope) -> None: ...

    def check_postponed(self, record: Envelope, is_store: bool) -> None: ...

    def list_unproven(self) -> list[str]: ...


class Verifier:
    """Verifies one sequence of records. `keys` and `session` give access to content, and are optional.

    `is_store` means that the sequence is the complete store, so that no chain may be absent or partial.
    """

    def __init__(
        self,
        compose_checker: ComposeChecker,
        trusted: Sequence[Ed25519PublicKey] = (),
        heads: Iterable[str] = (),
        keys: Keys | None = None,
        session: Session | None = None,
        is_store: bool = False,
    ) -> None:
        self._has_trusted_keys = bool(trusted)
        self._unseen_heads = set(heads)
        self._keys = keys
        self._is_store = is_store
        self._substitutions = SubstitutionChecker(session)
        self._compose = compose_checker
        self._duplicates = DuplicateStepDetector()
        self._counts: Counter[str] = Counter()
        self._truncated_locations: list[str] = []
        if is_store and keys and session:
            trusted = trusted or [parse_public_key(signer.public_key) for signer in list_signers(session, keys)]
        self._checker = ChainChecker(trusted)
        if is_store and session:
            for chain, seq, record_id in session.execute("SELECT chain, seq, id FROM chains"):
                self._checker.expect_head(Head(chain=chain, seq=seq, id=record_id))

    def run(self, source: Iterable[ScanResult]) -> Json:
        """Return the report that `foregone verify --json` prints."""
        with closing(self._duplicates):
            fault = self._find_first_fault(source)
            if fault is None and (reason := next(self._iter_final_faults(), None)):
                fault = {"place": None, "record": None, "reason": reason}
        return {
            "ok": fault is None,
            "fault": fault,
            "authenticated": self._has_trusted_keys and fault is None,
            **{name: self._counts[name] for name in ("records", "substitutions", "rederived")},
            "decisions": self._compose.decisions,
            "decisions_rederived": self._compose.rederived,
            "chains": [
                {
                    "chain": chain.name,
                    "first": chain.first_seq,
                    "last": chain.seq,
                    "head": chain.head,
                    "stopped": chain.stopped,
                }
                for chain in self._checker.chains.values()
            ],
            "unproven": [] if fault else list(self._iter_unproven()),
        }

    def _find_first_fault(self, source: Iterable[ScanResult]) -> Json | None:
        for location, value in source:
            if reason := _catch_fault(self._check_value, location, value):
                record = value.get("id") if isinstance(value, dict) else None
                return {"place": location, "record": record, "reason": reason}
        return None

    def _check_value(self, location: str, value: Json | Corruption) -> None:
        if value is Corruption.TRUNCATED:
            # If a record was lost, the next record of its chain reveals the gap.
            self._counts["truncated"] += 1
            self._truncated_locations = [*self._truncated_locations, location][:_MAX_LISTED_ITEMS]
        elif isinstance(value, Corruption):
            raise Fault(f"altered: {value.value}")
        elif is_content(value):
            self._substitutions.add_content(value)
        else:
            self._check_payload(self._checker.check(value))

    def _check_payload(self, record: Envelope) -> None:
        self._unseen_heads.discard(record.id)
        is_first = self._checker.chains[record.chain].first_seq == record.seq
        if self._substitutions.keys is None and is_first:
            self._detect_local_secret(record)
        if record.event == "chain/continued":
            self._counts["unstored"] += record.payload["unstored"]
        if record.event.startswith("step/"):
            self._duplicates.add_record(record)
            has_content = self._substitutions.check(record.event, record.payload)
            if record.event == "step/substituted":
                self._counts["substitutions"] += 1
                self._counts["rederived"] += has_content and self._substitutions.keys is not None
        if record.event in _COMPOSE_EVENTS:
            self._compose.check(record)
        self._counts["records"] += 1

    def _detect_local_secret(self, record: Envelope) -> None:
        """Check digests with the local secret only if it signed `record`: a log may be from another deployment."""
        is_local = self._is_store or any(signer.sign(record.id) == record.signature for signer in self._local_signers)
        if self._keys and is_local:
            self._substitutions.use_keys(self._keys)

    @cached_property
    def _local_signers(self) -> list[Signer]:
        return [self._keys.get_signer(generation) for generation in range(_MAX_KEY_GENERATIONS)] if self._keys else []

    def _list_absent_chains(self) -> list[str]:
        return [name for name in self._checker.expected_heads if name not in self._checker.chains]

    def _list_partial_chains(self) -> list[str]:
        return [chain.name for chain in self._checker.chains.values() if chain.first_seq > 1]

    def _iter_final_faults(self) -> Iterator[str]:
        """Yield the faults that can be detected only after the last record."""
        yield from self._checker.iter_truncation_faults()
        if self._is_store:
            yield from (f"missing: all of chain {name}" for name in self._list_absent_chains())
            yield from (f"missing: the beginning of chain {name}" for name in self._list_partial_chains())
        if not self._counts["records"]:
            yield "no records were found; expected one JSON record per line"
        yield from (f"missing: the head {head} was not found" for head in sorted(self._unseen_heads))
        yield from self._iter_duplicate_faults()
        for record in self._compose.postponed:
            if reason := _catch_fault(self._compose.check_postponed, record, self._is_store):
                yield f"{reason}, see record {record.seq} of chain {record.chain}"

    def _iter_duplicate_faults(self) -> Iterator[str]:
        """A record is printed before it is durable, so a killed proxy's log may end with a step that was not served."""
        for counts in self._duplicates.iter_duplicates():
            if sum(map(self._is_durable, counts)) > 1 or any(count.served_count > 1 for count in counts):
                records = " and ".join(f"record {count.seq} of chain {count.chain}" for count in counts)
                yield f"served twice: step {counts[0].step_id}, see {records}"
            self._counts["duplicates"] += 1

    def _is_durable(self, count: StepCount) -> bool:
        head = self._checker.expected_heads.get(count.chain)
        return self._checker.chains[count.chain].stopped or (head is not None and head["seq"] >= count.seq)

    def _iter_unproven(self) -> Iterator[str]:
        counts, checker = self._counts, self._checker
        if not self._has_trusted_keys:
            yield "The records are consistent but not authenticated: --public-key was not given."
        if checker.unchecked_signatures:
            yield f"Signatures not checked, because their chain's key is unknown: {checker.unchecked_signatures:,}."
        if partial := self._list_partial_chains():
            yield f"The beginning is absent, as in a rotated log: {_format_chains(partial)}."
        if absent := self._list_absent_chains():
            yield f"Referenced by a later chain but absent: {_format_chains(absent)}."
        if unterminated := [chain.name for chain in checker.chains.values() if not chain.stopped]:
            yield f"No proxy/stopped record ends {_format_chains(unterminated)}: still running, killed, or truncated."
        if counts["truncated"]:
            locations = "; ".join(self._truncated_locations)
            yield f"Truncated records that leave no gap were skipped: {counts['truncated']:,} ({locations})."
        if counts["unstored"]:
            yield f"Records written only to standard output while the store was down: {counts['unstored']:,}."
        if duplicates := counts["duplicates"]:
            yield f"Steps with a second record, from a proxy that may have been killed before serving: {duplicates:,}."
        if skipped := counts["substitutions"] - counts["rederived"]:
            yield f"Substitutions not derived again, because their content or the secret is unavailable: {skipped:,}."
        yield from self._compose.list_unproven()
        if self._substitutions.unauthenticated_count:
            yield "The exported content agrees with the records' verdicts, but only the secret can authenticate it."


def _catch_fault[*Arguments](check: Callable[[*Arguments], None], *arguments: *Arguments) -> str | None:
    """Run `check`, and return the reason if it fails."""
    try:
        check(*arguments)
    except Fault as fault:
        return str(fault)
    except (LookupError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        return f"malformed: {error!r}"
    return None


def _format_chains(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_ITEMS:,} more" if len(names) > _MAX_LISTED_ITEMS else ""
    return f"{'chain' if len(names) == 1 else 'chains'} {', '.join(names[:_MAX_LISTED_ITEMS])}{suffix}"
