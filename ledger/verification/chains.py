"""Checking each record's hash, signature and sequence number. Memory grows only with the number of chains."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from guards.exact_json import Json
from ledger.records import UNHASHED_FIELDS, VERSION, Head, compute_record_id, encode_canonical

_SIGNATURE_BYTES = 64


class Fault(Exception):
    """A verification failure. The message starts with its category, such as `altered` or `missing`."""


class Envelope(msgspec.Struct, rename="camel"):
    version: str
    id: str
    ledger_entry_id: str
    previous_snapshot_ref: str | None
    event: str
    payload: dict[str, Any]
    recorded_at: str
    chain: str
    seq: int
    signature: str | None = None


@dataclass(slots=True)
class ChainState:
    name: str
    first_seq: int
    seq: int
    head: str | None
    key: Ed25519PublicKey | None = None
    stopped: bool = False


def parse_public_key(encoded: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(base64.b64decode(encoded))


class ChainChecker:
    """Without `trusted` keys, each chain is checked against the public key in its first record."""

    def __init__(self, trusted: Sequence[Ed25519PublicKey]) -> None:
        self.chains: dict[str, ChainState] = {}
        self.expected_heads: dict[str, Head] = {}
        """The last record of each chain that another chain or the store references."""
        self.unchecked_signatures = 0
        self._trusted = trusted

    def check(self, value: Json) -> Envelope:
        record = _parse_record(value)
        chain = self.chains.get(record.chain) or self._create_state(record)
        self._check_signature(record, chain)
        _check_sequence(record, chain)
        chain.seq, chain.head, chain.stopped = record.seq, record.id, record.event == "proxy/stopped"
        self.chains[chain.name] = chain
        self._check_expected_head(chain.name)
        if record.seq == 1:
            for head in msgspec.convert(record.payload.get("heads") or [], list[Head]):
                self.expect_head(head)
        return record

    def expect_head(self, head: Head) -> None:
        if head["seq"] >= self.expected_heads.get(head["chain"], head)["seq"]:
            self.expected_heads[head["chain"]] = head
            self._check_expected_head(head["chain"])

    def iter_truncation_faults(self) -> Iterator[str]:
        for name, head in self.expected_heads.items():
            if (chain := self.chains.get(name)) and chain.seq < head["seq"]:
                yield f"missing: chain {name} ends at record {chain.seq}, but is known to reach {head['seq']}"

    def _check_expected_head(self, name: str) -> None:
        head, chain = self.expected_heads.get(name), self.chains.get(name)
        if head and chain and head["seq"] == chain.seq and head["id"] != chain.head:
            raise Fault(f"replaced: record {chain.seq} of chain {name} is known to be {head['id']}")

    def _create_state(self, record: Envelope) -> ChainState:
        previous = record.previous_snapshot_ref if record.seq > 1 else None
        chain = ChainState(record.chain, record.seq, record.seq - 1, previous)
        if record.seq == 1 and not self._trusted:
            try:
                chain.key = parse_public_key(record.payload["publicKey"])
            except KeyError, TypeError, ValueError:
                raise Fault("malformed: a chain's first record must have a valid publicKey") from None
        return chain

    def _check_signature(self, record: Envelope, chain: ChainState) -> None:
        signature = _decode_signature(record)
        candidates = [chain.key] if chain.key else self._trusted
        if not candidates:
            self.unchecked_signatures += 1
            return
        for key in candidates:
            with suppress(InvalidSignature):
                key.verify(signature, record.id.encode())
                chain.key = key
                return
        expected_key = "its chain's key" if chain.key else "any of the keys (after a rotation, export them again)"
        raise Fault(f"wrongly signed: the signature is not by {expected_key}")


def _parse_record(value: Json) -> Envelope:
    if not value.keys() & {"chain", "signature"}:
        raise Fault(
            "unsigned: no chain or signature field; import a harness2-recursion file with `foregone experience`"
        )
    try:
        record = msgspec.convert(value, Envelope)
        canonical_json = encode_canonical(
            {name: member for name, member in value.items() if name not in UNHASHED_FIELDS}
        )
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise Fault(f"malformed: {error}") from None
    if record.version != VERSION:
        raise Fault(f"unknown version: this Foregone reads {VERSION}")
    if not compute_record_id(canonical_json) == record.id == record.ledger_entry_id:
        raise Fault("altered: the id is not the hash of the record")
    return record


def _decode_signature(record: Envelope) -> bytes:
    with suppress(ValueError):
        signature = base64.b64decode(record.signature or "")
        # Base64 has unused bits, so only the canonical encoding is accepted.
        if len(signature) == _SIGNATURE_BYTES and base64.b64encode(signature).decode() == record.signature:
            return signature
    raise Fault("unsigned: the record has no Ed25519 signature")


def _check_sequence(record: Envelope, chain: ChainState) -> None:
    if record.seq < chain.first_seq:
        raise Fault(f"misplaced: in chain {chain.name}, record {record.seq} is out of order; pass files oldest first")
    if record.seq != chain.seq + 1:
        kind = "missing or misplaced" if record.seq > chain.seq else "repeated or misplaced"
        raise Fault(f"{kind}: in chain {chain.name}, record {record.seq} follows record {chain.seq}")
    if record.previous_snapshot_ref != chain.head:
        raise Fault(f"replaced: in chain {chain.name}, record {record.seq} has the wrong previousSnapshotRef")
