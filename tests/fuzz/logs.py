"""A log verifies only if it has the original records in order. Lines that are not records are ignored."""

import io
import json
import tempfile
from pathlib import Path

from ledger.verification.chains import parse_public_key
from ledger.verification.sources import UnreadableLog, scan_log
from ledger.verification.verifier import Verifier
from proxy.improve.verification import ComposeVerifier
from proxy.state.settings import Settings
from tests.support.ledgers import write_conversations

with tempfile.TemporaryDirectory() as directory:
    LINES = write_conversations(Settings(state_dir=Path(directory) / "state", store_timeout=10), "conv-1")[:5]
RECORDS = [json.loads(line) for line in LINES]
KEY = parse_public_key(RECORDS[0]["payload"]["publicKey"])
NOISE = ("{", "}", '{"', '"', "[" * 2000, "\n", "\r", "\\", '{"log":', '{"a":' * 600, "1", "}" * 600, ",", '"stream":0')
TOKENS = (*NOISE, '{"id":"led-', "harness2-ledger/v3", "2027-01-02T10:00:00Z stdout P ", '"seq":1,', "1e999", "\\ud83d")
WRAPPERS = (
    lambda line: line,
    lambda line: f"2027-01-02T10:00:00Z stdout F {line}",
    lambda line: json.dumps({"log": line + "\n", "stream": "stdout"}),
    lambda line: json.dumps({"kubernetes": {"message": line}}),
)


def verify_lines(lines, trusted=(KEY,)):
    entries = list(scan_log(io.BytesIO("\n".join(lines).encode()), "log"))
    return Verifier(ComposeVerifier(), trusted).run(entries), [value for _, value in entries if isinstance(value, dict)]


def check(choices):
    lines = list(map(choices.draw_element(WRAPPERS), LINES))
    index = choices.draw_integer(len(lines))
    match choices.draw_integer(3):
        case 0:
            lines.insert(index, "noise " + choices.draw_text(NOISE).replace('{"log":', "").replace("\n", " "))
            assert verify_lines(lines)[0]["records"] == len(RECORDS)
        case 1:
            start = choices.draw_integer(len(lines[index]))
            lines[index] = (
                lines[index][:start] + choices.draw_text(TOKENS) + lines[index][start + choices.draw_integer(2000) :]
            )
        case 2:
            lines = list(map(json.dumps, choices.mutate(RECORDS)))
    try:
        report, records = verify_lines(lines, choices.draw_element([(KEY,), ()]))
    except UnreadableLog:
        return
    if report["ok"] and report["authenticated"]:
        first = RECORDS.index(records[0])
        assert records == RECORDS[first : first + len(records)]
