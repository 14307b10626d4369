"""The record format, and the chain that seals events into records."""

import hashlib
import json
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypedDict

from ledger.keys import Signer

VERSION = "harness2-ledger/v3"
ID_PREFIX = "led-"
UNHASHED_FIELDS = ("id", "ledgerEntryId", "signature")

encode_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False).encode
"""Encodes the hashed form. It is ASCII, so lone surrogates and control codes are safe in any store or terminal."""


class Head(TypedDict):
    chain: str
    seq: int
    id: str


@dataclass(slots=True)
class Record:
    id: str
    chain: str
    seq: int
    event: str
    payload: dict[str, Any]
    recorded_at: str
    line: str
    """The complete record as JSON, exactly as it is stored and printed."""


def compute_record_id(canonical_json: str) -> str:
    return ID_PREFIX + hashlib.sha256(canonical_json.encode()).hexdigest()


def format_timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(slots=True)
class Chain:
    signer: Signer
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    seq: int = 0
    last_id: str | None = None

    @property
    def head(self) -> Head | None:
        return Head(chain=self.name, seq=self.seq, id=self.last_id) if self.last_id else None

    def seal(self, event: str, payload: dict[str, Any], payload_json: str) -> Record:
        self.seq += 1
        now = format_timestamp(datetime.now(UTC))
        previous = f'"{self.last_id}"' if self.last_id else "null"
        # Canonical JSON, built by hand so that the payload is encoded only once.
        members = (
            f'"chain":"{self.name}","event":{encode_canonical(event)},"payload":{payload_json},'
            f'"previousSnapshotRef":{previous},"recordedAt":"{now}","seq":{self.seq},"version":"{VERSION}"'
        )
        self.last_id = new_id = compute_record_id(f"{{{members}}}")
        line = f'{{"id":"{new_id}",{members},"ledgerEntryId":"{new_id}","signature":"{self.signer.sign(new_id)}"}}'
        return Record(new_id, self.name, self.seq, event, payload, now, line)
