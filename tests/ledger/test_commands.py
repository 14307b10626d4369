import csv
import json
import sqlite3
from contextlib import closing

import pytest

from ledger.verification import decisions
from ledger.verification.sources import ScanResult
from proxy.reports import audit
from proxy.state.settings import Settings
from proxy.state.stores import SQLITE_FILE, load_keys, open_ledger
from proxy.system.errors import UsageError
from tests.support.ledgers import LedgerBuilder, load_stored_records, run_foregone, write_conversations

UNSAFE_TEXT = "=cmd|\x1b]0;x\x07[bold]\u202e\ud83d"


def test_an_export_verifies_elsewhere_across_rotation_erasure_and_pruning(settings, tmp_path):
    write_conversations(settings, "conv-1", "conv-2")
    (tmp_path / "old.pem").write_text(run_foregone(settings, "key"))
    (tmp_path / "keys.pem").write_text(run_foregone(settings, "key", "--rotate"))
    write_conversations(settings, "conv-3")
    assert "pass the full id" in run_foregone(settings, "erase", "conv", code=1)
    assert json.loads(run_foregone(settings, "erase", "conv-1", "--json"))["contents"] > 0
    assert "pytest" not in run_foregone(settings, "show", "conv-1")
    assert "6 (4 derived again" in run_foregone(settings, "verify")
    assert run_foregone(settings, "prune", "--retention-days", "1e-9") == "Conversations pruned: 3\n"

    export, other_machine = run_foregone(settings, "export").encode(), Settings(state_dir=tmp_path / "elsewhere")
    assert "are authentic" in run_foregone(
        other_machine, "verify", "-", "--public-key", tmp_path / "keys.pem", stdin=export
    )
    assert "rotation" in run_foregone(
        other_machine, "verify", "-", "--public-key", tmp_path / "old.pem", stdin=export, code=1
    )


def test_content_is_escaped_on_output_and_never_stored_in_plaintext(local):
    write_conversations(local, "conv-1", output=f"PRIVATE {UNSAFE_TEXT}", tool=UNSAFE_TEXT)
    certificate = next(record for record in load_stored_records(local) if record["event"] == "step/certified")
    for command in (
        ["show", "conv-1"],
        ["show", certificate["id"][:12]],
        ["show", "conv", "--json"],
        ["export", "--content"],
    ):
        output = run_foregone(local, *command)
        assert "PRIVATE" in output
        assert output.replace("\n", "").isprintable()
    assert run_foregone(local, "audit").replace("\n", "").isprintable()
    assert next(csv.DictReader(run_foregone(local, "audit", "--format", "csv").splitlines()))["tool"].startswith(
        "'=cmd"
    )
    assert not any(b"PRIVATE" in path.read_bytes() for path in local.state_dir.glob("ledger*"))


def test_audit_returns_the_same_rows_from_a_store_and_a_log(settings):
    log = "\n".join(write_conversations(settings, "conv-1", "conv-2")).encode()

    def list_rows(*filters):
        output = run_foregone(settings, "audit", "--json", *filters)
        assert run_foregone(settings, "audit", "-", "--json", *filters, stdin=log) == output
        return [(row["verdict"], row["certified"], row["outcome"]) for row in map(json.loads, output.splitlines())]

    assert list_rows("--conversation", "conv-2", "--since", "1h") == [
        ("pass", True, "ok"),
        ("pass", True, "failed"),
        ("fail", False, None),
    ]
    assert list_rows("--verdict", "fail", "--tool", "bash") == [("fail", False, None)] * 2
    assert list_rows("--until", "2020-01-01") == []


@pytest.mark.parametrize("order", [[3, 4, 5, 6, 7], [6, 4, 3, 5, 7], [3, 5, 7, 6, 4]])
@pytest.mark.parametrize("window", [1, 100])
def test_audit_finds_each_certificate_in_any_record_order(local, monkeypatch, order, window):
    monkeypatch.setattr(decisions, "_MAX_BUFFERED_ROWS", window)
    lines = write_conversations(local, "conv-1")
    rows = decisions.iter_decisions(ScanResult("", json.loads(lines[index])) for index in order)
    assert sorted((row.step, row.certified) for row in rows) == [(1, True), (2, True), (3, False)]


async def test_audit_attributes_the_certificate_to_the_replica_that_served_the_step(local):
    builder = LedgerBuilder(load_keys(local))
    async with open_ledger(local, echo=False) as late_replica, open_ledger(local, echo=False) as other_replica:
        await late_replica.commit(*builder.build_substituted(1))
        await other_replica.commit(*builder.build_substituted(1)[1:])
        await late_replica.commit(*builder.build_uncertified(1))
        await other_replica.commit(*builder.build_certified(1))
    rows = decisions.iter_decisions(ScanResult("", record) for record in load_stored_records(local))
    assert [(row.decision, row.certified) for row in rows] == [("not-served", False), ("substituted", True)]


def test_audit_reports_a_corrupt_record_that_it_skips(local, tmp_path, capsys):
    lines = write_conversations(local, "conv-1")
    lines[3] = lines[3][:200]
    (log := tmp_path / "log").write_text("\n".join(lines))
    assert [row.step for row in audit.iter_rows(local, [log], audit.Filter(*[None] * 5))] == [2, 3]
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"{log}, line 4: skipped") and warning.endswith("the record is truncated")


def test_status_reports_counters_and_deferrals(settings):
    load_keys(settings)
    assert "No calls yet" in run_foregone(settings, "status")
    write_conversations(settings, "conv-1")
    assert "did not meet the guard" in run_foregone(settings, "status")
    assert json.loads(run_foregone(settings, "status", "--json"))["counters"]["certificates"] == 2


def test_status_reports_that_the_store_is_down_without_its_password(local):
    unreachable = Settings(state_dir=local.state_dir, store="postgresql://user:hunter2@127.0.0.1:1/ledger")
    load_keys(unreachable)
    output = run_foregone(unreachable, "status", code=1)
    assert "UNAVAILABLE" in output
    assert "hunter2" not in output


def test_invalid_input_is_reported(local):
    assert "there is no ledger" in run_foregone(local, "verify", code=2)
    assert "no Ed25519 public key" in run_foregone(local, "verify", "--public-key", __file__, code=2)
    assert "not a time" in run_foregone(local, "audit", "--since", "01/02/2027", code=2)
    write_conversations(local, "conv-1")
    assert "no conversation or record" in run_foregone(local, "show", "nothing", code=1)


@pytest.mark.parametrize("command", ["key", "key --rotate", "export", "prune", "erase conv-1", "show conv-1"])
def test_a_mistyped_state_directory_is_rejected_and_not_created(local, command):
    assert str(local.state_dir) in run_foregone(local, *command.split(), code=2)
    assert not local.state_dir.exists()


@pytest.mark.postgres
def test_reading_a_new_shared_store_does_not_bind_it_to_a_new_secret(postgres, local, tmp_path):
    url = postgres.create_database()
    for command in ("status", "verify", "panel"):
        assert "no secret" in run_foregone(Settings(state_dir=tmp_path / "laptop", store=url), command, code=2)
    assert write_conversations(Settings(state_dir=local.state_dir, store=url, store_timeout=10), "conv-1")


async def test_another_secret_is_refused(settings):
    async with open_ledger(settings, echo=False):
        pass
    (settings.state_dir / "secret").write_text("a" * 32)
    with pytest.raises(UsageError, match="another secret"):
        async with open_ledger(settings, echo=False):
            pass


def test_a_newer_store_is_refused(local):
    write_conversations(local, "conv-1")
    with closing(sqlite3.connect(local.state_dir / SQLITE_FILE, isolation_level=None)) as database:
        database.execute("INSERT INTO migrations VALUES (9999)")
    assert "upgrade Foregone" in run_foregone(local, "status", code=2)


def test_a_secret_is_the_same_in_a_file_and_a_variable(tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf0123456789abcdef\r\n")
    from_file = load_keys(Settings(secret_file=tmp_path / "secret"))
    assert from_file.fingerprint == load_keys(Settings(secret="0123456789abcdef")).fingerprint
    with pytest.raises(UsageError, match="under 16"):
        load_keys(Settings(secret="short"))
