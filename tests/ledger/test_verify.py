import gzip
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ledger.changes import Event
from ledger.records import UNHASHED_FIELDS, compute_record_id, encode_canonical
from proxy.demo.scripted import ScriptedTurn
from proxy.reports.verify import verify_ledger
from proxy.state.settings import Settings
from proxy.state.stores import SQLITE_FILE, load_keys, open_ledger
from proxy.system.errors import UsageError
from tests.support.ledgers import LedgerBuilder, load_stored_records, run_foregone, write_conversations
from tests.support.proxy_fixture import DONE, bash, step

TIMESTAMP = "2027-01-02T10:00:00.123456789Z"


class Auditor:
    """Has the log of two proxy processes and their public key, but no secret and no store."""

    def __init__(self, directory):
        self.operator = Settings(state_dir=directory / "state", store_timeout=10)
        self.first, self.second = (
            write_conversations(self.operator, "conv-1"),
            write_conversations(self.operator, "conv-2"),
        )
        self.lines = self.first + self.second
        self.directory = directory
        (directory / "key.pem").write_text(load_keys(self.operator).get_signer(0).export_public_pem(), newline="\r\n")

    def verify(self, log, key=True, heads=()):
        (self.directory / "log").write_bytes(log if isinstance(log, bytes) else encode_lines(log))
        settings = Settings(state_dir=self.directory / "none")
        report = verify_ledger(settings, [self.directory / "log"], [self.directory / "key.pem"] * key, heads)
        assert not settings.state_dir.exists()
        return report


@pytest.fixture(scope="module")
def auditor(tmp_path_factory):
    return Auditor(tmp_path_factory.mktemp("auditor"))


def encode_lines(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def split_line(line, size=300):
    return [line[start : start + size] for start in range(0, len(line), size)]


def wrap_docker(lines):
    chunks = [(stream, part) for line in lines for part in split_line(line + "\n") for stream in ("stdout", "stderr")]
    return [
        json.dumps({"log": part if name == "stdout" else "noise\n", "stream": name, "time": TIMESTAMP})
        for name, part in chunks
    ]


def wrap_cri(lines):
    return [
        f"{TIMESTAMP} stdout {'F' if part == split_line(line)[-1] else 'P'} {part}"
        for line in lines
        for part in split_line(line)
    ]


LOG_FORMATS = {
    "plain": encode_lines,
    "timestamps": lambda lines: [f"{TIMESTAMP} {line}" for line in lines],
    "compose": lambda lines: [f"\x1b[36mforegone-1  |\x1b[0m {line}" for line in lines],
    "kubectl": lambda lines: [f'[pod/a/foregone] {{"pod": "a"}} {{x}} {line}' for line in lines],
    "docker": wrap_docker,
    "cri": wrap_cri,
    "journal": lambda lines: [json.dumps({"MESSAGE": line, "_PID": "1"}) for line in lines],
    "collector": lambda lines: [json.dumps({"log": json.loads(line)}) for line in lines],
    "reformatted": lambda lines: [json.dumps(json.loads(line), sort_keys=True) for line in lines],
    "gzip": lambda lines: gzip.compress(encode_lines(wrap_docker(lines))),
    "windows": lambda lines: b"\xef\xbb\xbf" + encode_lines(wrap_cri(lines)).replace(b"\n", b"\r\n"),
    "noise": lambda lines: encode_lines(lines).replace(
        b"\n", b'\n\n\xff{"event": "step/certified", "ledgerEntryId": "a"}\n' + b"[" * 5000 + b"\n"
    ),
}


@pytest.mark.parametrize("format_log", LOG_FORMATS.values(), ids=LOG_FORMATS)
def test_a_log_verifies_in_each_format_and_fails_when_changed(auditor, format_log):
    assert auditor.verify(format_log(auditor.lines)) == auditor.verify(auditor.lines)
    assert auditor.verify(format_log(auditor.lines))["records"] == 20
    changed = [line.replace('"failed"', '"ok"') for line in auditor.lines]
    assert auditor.verify(format_log(changed))["fault"]["reason"].startswith("altered")


async def test_a_long_record_verifies_with_the_timestamps_that_docker_puts_inside_it(auditor, local):
    async with open_ledger(local, echo=False) as ledger:
        await ledger.commit(Event("test/long", {"numbers": list(range(9000))}))
    log = [
        "".join(f"{TIMESTAMP} {part}" for part in split_line(json.dumps(record), 16384))
        for record in load_stored_records(local)
    ]
    report = auditor.verify(log, key=False)
    assert (report["fault"], report["records"]) == (None, 3)


def test_replicas_may_interleave(auditor):
    mixed = [line for pair in zip(auditor.second, auditor.first, strict=True) for line in pair]
    assert auditor.verify(mixed)["authenticated"]


def edit_record(line, rehash=False, **changes):
    record = json.loads(line) | changes
    if rehash:
        hashed = encode_canonical({name: value for name, value in record.items() if name not in UNHASHED_FIELDS})
        record["id"] = record["ledgerEntryId"] = compute_record_id(hashed)
    return json.dumps(record)


TAMPERING = {
    "altered": lambda line, next_line: [edit_record(line, event="step/deferred"), next_line],
    "altered: the id": lambda line, next_line: [line.replace('"event":', '"event":"other","event":'), next_line],
    "wrongly signed": lambda line, next_line: [edit_record(line, rehash=True, recordedAt="2020"), next_line],
    "unsigned": lambda line, next_line: [edit_record(line, signature=None), next_line],
    "malformed": lambda line, next_line: [edit_record(line, seq="4"), next_line],
    "unknown version": lambda line, next_line: [edit_record(line, version="v9"), next_line],
    "missing": lambda line, next_line: [next_line],
    "missing or misplaced": lambda line, next_line: [next_line, line],
}


@pytest.mark.parametrize("reason", TAMPERING)
def test_tampering_fails_at_the_first_bad_line(auditor, reason):
    lines = auditor.lines
    fault = auditor.verify(lines[:3] + TAMPERING[reason](*lines[3:5]) + lines[5:])["fault"]
    assert fault["reason"].startswith(reason)
    assert fault["place"].endswith("line 4")


@given(st.data())
def test_every_single_byte_change_is_detected(auditor, data):
    log = bytearray(encode_lines(auditor.lines))
    position = data.draw(st.integers(0, len(log) - 1).filter(lambda position: log[position] != 10))
    log[position] ^= data.draw(st.integers(1, 255))
    report = auditor.verify(bytes(log), heads=[json.loads(auditor.lines[-1])["id"]])
    assert not report["ok"] or "beginning is absent" in " ".join(report["unproven"])


def test_a_repeated_record_or_a_truncated_tail_fails(auditor):
    assert "repeated" in auditor.verify(auditor.first[:4] + auditor.first[3:])["fault"]["reason"]
    assert "known to reach 10" in auditor.verify(auditor.first[:-2] + auditor.second)["fault"]["reason"]
    head = json.loads(auditor.lines[-1])["id"]
    assert head in auditor.verify(auditor.lines[:-1], heads=[head])["fault"]["reason"]
    assert auditor.verify(["no records here"])["fault"]["reason"].startswith("no records were found")
    assert "altered" in auditor.verify([*auditor.lines[:-1], auditor.lines[-1][:-1] + ",}"])["fault"]["reason"]


def test_what_cannot_be_proved_is_reported(auditor):
    def get_unproven(log, **options):
        report = auditor.verify(log, **options)
        assert report["ok"], report
        return " ".join(report["unproven"])

    assert "beginning is absent" in get_unproven(auditor.lines[3:])
    assert "Signatures not checked" in get_unproven(auditor.lines[3:], key=False)
    assert "but absent" in get_unproven(auditor.second)
    assert "not authenticated" in get_unproven(auditor.lines, key=False)
    assert "No proxy/stopped" in get_unproven(encode_lines(auditor.lines)[:-40])
    assert "Truncated records" in get_unproven(encode_lines(auditor.lines)[:-40])
    assert (
        auditor.verify(encode_lines(auditor.first) + auditor.first[4][:500].encode() + encode_lines(auditor.second))[
            "records"
        ]
        == 20
    )


def test_a_log_forged_with_another_secret_is_consistent_but_not_authentic(auditor, local):
    forged = write_conversations(local, "conv-1")
    assert auditor.verify(forged, key=False)["ok"]
    assert "wrongly signed" in auditor.verify(forged)["fault"]["reason"]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("text".encode("utf-16"), "UTF-16"),
        (gzip.compress(b"x" * 99)[:-9], "ended"),
        (b"SQLite format 3\0", "state-dir"),
    ],
)
def test_an_unreadable_file_names_the_cause(auditor, log, cause):
    with pytest.raises(UsageError, match=cause):
        auditor.verify(log)


def test_exported_content_is_checked(auditor, tmp_path):
    export = run_foregone(auditor.operator, "export", "--content").encode()
    assert "only the secret can authenticate" in " ".join(auditor.verify(export)["unproven"])
    assert (
        "guard does not pass"
        in auditor.verify(export.replace(b'stdout\\":\\"built', b'stdout\\":\\"bilt'))["fault"]["reason"]
    )

    with_secret = Settings(state_dir=tmp_path / "none", secret_file=auditor.operator.state_dir / "secret")
    (tmp_path / "export").write_bytes(export)
    assert verify_ledger(with_secret, [tmp_path / "export"])["rederived"] == 4
    (tmp_path / "export").write_bytes(export.replace(b"pytest", b"rm"))
    assert "content does not match" in verify_ledger(with_secret, [tmp_path / "export"])["fault"]["reason"]


INVALID_SUBSTITUTIONS = {
    "guard does not pass": lambda builder: builder.build_substituted(1, exit_code=1),
    "arguments served": lambda builder: builder.build_substituted(1, arguments="0" * 32),
    "no such step": lambda builder: builder.build_substituted(1, stepId="other"),
    "HMAC": lambda builder: builder.build_substituted(1, receipt=builder.build_receipt(0)[0] | {"hmac": "00"}),
    "differs from its evidence": lambda builder: builder.build_substituted(
        1, receipt=builder.build_receipt(0)[0] | {"exitCode": 7}
    ),
    "parallel call blocks": lambda builder: (
        builder.build_receipt(0, 1)[1],
        *builder.build_substituted(1, siblings=[builder.build_receipt(0, 1)[0]]),
    ),
    "predecessor": lambda builder: (
        builder.build_receipt(0)[1],
        *builder.build_substituted(2, receipt=builder.build_receipt(0)[0]),
    ),
    "step's predecessor": lambda builder: (
        builder.build_receipt(2)[1],
        *builder.build_substituted(1, receipt=builder.build_receipt(2)[0]),
    ),
    "belongs to another call": lambda builder: (
        builder.build_receipt(0)[1],
        *builder.build_certified(1, result=builder.build_receipt(0)[0]),
    ),
}


@pytest.mark.parametrize("reason", INVALID_SUBSTITUTIONS)
async def test_a_correctly_signed_invalid_substitution_fails(local, reason):
    async with open_ledger(local, echo=False) as ledger:
        builder = LedgerBuilder(ledger.keys)
        await ledger.commit(*builder.build_stored(), *INVALID_SUBSTITUTIONS[reason](builder))
    assert reason in verify_ledger(local)["fault"]["reason"]


async def record_step_twice(settings, *reasons):
    """Return the log of two proxies that each record the same step."""
    builder = LedgerBuilder(load_keys(settings))
    async with open_ledger(settings, echo=False) as first, open_ledger(settings, echo=False) as second:
        await first.commit(*builder.build_stored(), *builder.build_substituted(1))
        await second.commit(*builder.build_substituted(1)[1:])
        for reason in reasons:
            await first.commit(*builder.build_uncertified(1, reason))
    return [json.dumps(record) for record in load_stored_records(settings)]


@pytest.mark.parametrize(("reasons", "is_valid"), [([], False), (["no-result"], False), (["not-served"], True)])
async def test_a_step_served_twice_fails(auditor, local, reasons, is_valid):
    log = await record_step_twice(local, *reasons)
    for report in (verify_ledger(local), auditor.verify(log, key=False)):
        assert report["ok"] if is_valid else report["fault"]["reason"].startswith("served twice")


async def test_a_step_that_a_killed_proxy_only_printed_may_be_served_by_another(auditor, local):
    report = auditor.verify((await record_step_twice(local))[:-1], key=False)
    assert "Steps with a second record" in " ".join(report["unproven"])


async def test_a_cancelled_record_does_not_count_against_a_later_one(auditor, local):
    builder = LedgerBuilder(load_keys(local))
    changes = builder.build_substituted(1)[1:]
    async with open_ledger(local, echo=False) as ledger:
        await ledger.commit(*builder.build_stored(), *changes, *builder.build_uncertified(1), *changes)
    async with open_ledger(local, echo=False) as killed:
        await killed.commit(*changes)
        assert auditor.verify(map(json.dumps, load_stored_records(local)), key=False)["ok"]


async def test_a_step_served_twice_by_a_running_proxy_fails(auditor, local):
    async with open_ledger(local, echo=False) as ledger:
        builder = LedgerBuilder(ledger.keys)
        await ledger.commit(*builder.build_stored(), *builder.build_substituted(1), *builder.build_substituted(1)[1:])
        log = map(json.dumps, load_stored_records(local))
    assert "served twice" in auditor.verify(log, key=False)["fault"]["reason"]


async def test_a_substitution_that_omits_a_parallel_call_fails(local):
    async with open_ledger(local, echo=False) as ledger:
        builder = LedgerBuilder(ledger.keys, turn_calls=("call_0", "call_1"))
        await ledger.commit(*builder.build_stored(), *builder.build_substituted(1))
    assert "lacks the result of another call" in verify_ledger(local)["fault"]["reason"]


async def test_steps_served_for_parallel_plans_are_rederived(proxy, dialect):
    calls = [bash("make", step("pytest"), step("git diff")), bash("ls"), bash("lint", step("format"))]
    await proxy.start([ScriptedTurn(calls=calls), DONE])
    await proxy.agent(dialect).finish()
    settings = proxy.service.settings
    await proxy.stop()
    report = verify_ledger(settings)
    assert (report["fault"], report["substitutions"], report["rederived"]) == (None, 3, 3)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("DELETE FROM records WHERE position = 20", "known to reach"),
        ("DELETE FROM records WHERE position <= 10", "all of chain"),
        ("DELETE FROM records WHERE position = 1", "beginning"),
        ("UPDATE records SET line = 'gone' WHERE position = 5", "not a record"),
        ("UPDATE records SET line = json_object('payload', json('{}'), 'real', json(line))", "altered"),
        ("UPDATE records SET line = line || line WHERE position = 5", "not a record"),
        ("UPDATE records SET event = 'hidden' WHERE event = 'step/substituted'", "columns"),
        ("UPDATE records SET conversation = 'conv-2' WHERE position = 5", "columns"),
        (
            "INSERT INTO records SELECT -1, 0, event, conversation, plan, line FROM records WHERE position = 5",
            "misplaced",
        ),
        ("UPDATE contents SET sealed = x'00'", "does not decrypt"),
    ],
)
def test_a_changed_store_fails(local, statement, reason):
    write_conversations(local, "conv-1"), write_conversations(local, "conv-2")
    with closing(sqlite3.connect(local.state_dir / SQLITE_FILE, isolation_level=None)) as database:
        database.execute(statement)
    assert reason in verify_ledger(local)["fault"]["reason"]


def test_forged_content_fails_also_before_the_first_record(auditor, tmp_path):
    lines = run_foregone(auditor.operator, "export", "--content").replace("git commit", "rm").splitlines()
    (tmp_path / "export").write_bytes(encode_lines(sorted(lines, key=lambda line: "ledgerEntryId" in line)))
    assert "content does not match" in verify_ledger(auditor.operator, [tmp_path / "export"])["fault"]["reason"]


def test_a_truncated_record_after_a_timestamp_is_reported(auditor):
    log = [f"{TIMESTAMP} {line}" for line in (*auditor.lines[:-1], auditor.lines[-1][:120])]
    assert "Truncated records" in " ".join(auditor.verify(log)["unproven"])


def test_rotated_files_in_glob_order_report_the_expected_order(auditor):
    assert "oldest first" in auditor.verify(auditor.first[5:] + auditor.first[:5])["fault"]["reason"]
