"""The format that docs/ledger.md specifies, checked by the independent verifier on that page."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ledger.changes import Event
from ledger.keys import Keys
from ledger.records import Chain
from ledger.verification.chains import ChainChecker, parse_public_key
from proxy.state.stores import load_keys
from tests.support.ledgers import write_conversations

MANUAL = (Path(__file__).parents[2] / "docs/ledger.md").read_text()
KEYS = Keys(b"0123456789abcdef")

texts = st.text(st.characters(exclude_categories=()))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(texts | st.integers(), inner), max_leaves=8
)


def run_documented_verifier(tmp_path, signer, lines):
    (tmp_path / "key.pem").write_text(signer.export_public_pem())
    code = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    command = [sys.executable, "-I", "-c", code, tmp_path / "key.pem"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)


def test_the_documented_verifier_accepts_records_and_rejects_modified_ones(local, tmp_path):
    lines = write_conversations(local, "conv-1", tool="é\ud83d\x7f😀\n")
    signer = load_keys(local).get_signer(0)
    assert run_documented_verifier(tmp_path, signer, lines).stdout == f"{len(lines)} records\n"
    assert run_documented_verifier(tmp_path, signer, [lines[0], lines[1].replace("812.5", "812.6")]).returncode
    assert run_documented_verifier(tmp_path, signer, lines[:2] + lines[3:]).returncode
    assert run_documented_verifier(tmp_path, KEYS.get_signer(0), lines).returncode


def test_the_documented_record_still_verifies():
    record = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert ChainChecker([parse_public_key(KEYS.get_signer(0).public_key)]).check(record).seq == 1


@given(values)
def test_any_payload_seals_into_printable_ascii_that_verifies(value):
    event, signer = Event("test/any", {"value": value}), KEYS.get_signer(0)
    record = Chain(signer).seal(event.name, event.payload, event.payload_json)
    assert re.fullmatch("[ -~]+", record.line)
    assert ChainChecker([parse_public_key(signer.public_key)]).check(json.loads(record.line)).id == record.id


@pytest.mark.parametrize("data", [b"", b"secret plan"])
def test_content_decrypts_only_with_its_own_digest_and_secret(data):
    ciphertext = KEYS.encrypt("a", data)
    assert [KEYS.decrypt("a", ciphertext), KEYS.decrypt("b", ciphertext), Keys(b"other").decrypt("a", ciphertext)] == [
        data,
        None,
        None,
    ]
