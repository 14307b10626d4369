"""The procedure of docs/deployment.md and docs/auditing.md: deploy, run an agent, and verify the log offline."""

import asyncio
import hashlib
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.deployment import Deployment
from tests.support.serve import FOREGONE


@dataclass
class AuditInput:
    """The auditor's inputs."""

    log: list[str]
    public_key: str
    head: str
    other_log: list[str]


async def run_deployment(directory):
    async with Deployment(directory) as deployment:
        serve = await deployment.serve()
        for _ in range(2):
            await deployment.create_agent(serve).finish()
            assert serve.stop() == 0
            serve.start()
        assert serve.stop() == 0
        other_proxy = await deployment.serve(state_dir=directory / "another")
        await deployment.create_agent(other_proxy).finish()
        other_proxy.stop()
        # As `docker logs 2>&1` saves it.
        log = (serve.stderr + serve.stdout).splitlines()
        return AuditInput(log, serve.run("key").stdout, serve.read_records()[-1]["id"], other_proxy.stdout.splitlines())


@pytest.fixture(scope="module")
def audit_input(tmp_path_factory):
    return asyncio.run(run_deployment(tmp_path_factory.mktemp("operator")))


def run_verify(directory: Path, audit_input, log, *flags):
    (directory / "foregone.pem").write_text(audit_input.public_key)
    (directory / "foregone.log").write_text("\n".join(log) + "\n")
    command = [*FOREGONE, "verify", "foregone.log", "--public-key", "foregone.pem", *flags]
    return subprocess.run(command, cwd=directory, env={"HOME": str(directory)}, capture_output=True, text=True)


def test_the_log_and_the_public_key_suffice(tmp_path, audit_input):
    process = run_verify(tmp_path, audit_input, audit_input.log, "--head", audit_input.head)

    assert process.returncode == 0
    assert "20 records are authentic" in process.stdout and "Substitutions: 4" in process.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["foregone.log", "foregone.pem"]


def edit_tool(line):
    return line.replace('"tool":"bash"', '"tool":"edit"')


def rehash_record(line):
    record = json.loads(line)
    content = {name: value for name, value in record.items() if name not in ("id", "ledgerEntryId", "signature")}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return line.replace(record["id"], f"led-{digest}")


def strip_signature(line):
    return line.partition(',"signature"')[0] + "}"


def remove_chain(log, number):
    chain = [json.loads(line)["chain"] for line in log if "proxy/started" in line][number]
    return [line for line in log if not line.startswith("{") or json.loads(line)["chain"] != chain]


# Each function takes the log and the index of its first substitution.
TAMPERINGS = {
    "edit": ("altered", lambda log, index: [*log[:index], edit_tool(log[index]), *log[index + 1 :]]),
    "edit-and-hash": (
        "wrongly signed",
        lambda log, index: [*log[:index], rehash_record(edit_tool(log[index])), *log[index + 1 :]],
    ),
    "unsign": ("unsigned", lambda log, index: [*log[:index], strip_signature(log[index]), *log[index + 1 :]]),
    "remove": ("missing", lambda log, index: log[:index] + log[index + 1 :]),
    "truncate-a-record": ("missing", lambda log, index: [*log[:index], log[index][:100], *log[index + 1 :]]),
    "swap": ("misplaced", lambda log, index: [*log[:index], log[index + 1], log[index], *log[index + 2 :]]),
    "repeat": ("repeated", lambda log, index: log[: index + 1] + log[index:]),
    "truncate-an-earlier-chain": ("missing", lambda log, index: log[:index] + log[index + 6 :]),
    "truncate-the-last-chain": ("missing", lambda log, index: log[:-1]),
    "remove-the-last-chain": ("missing", lambda log, index: remove_chain(log, -1)),
}


@pytest.mark.parametrize(("reason", "tamper"), TAMPERINGS.values(), ids=TAMPERINGS)
def test_each_kind_of_tampering_fails(tmp_path, audit_input, reason, tamper):
    index = next(index for index, line in enumerate(audit_input.log) if "step/substituted" in line)

    process = run_verify(tmp_path, audit_input, tamper(audit_input.log, index), "--head", audit_input.head)

    assert process.returncode == 1
    assert reason in process.stdout.splitlines()[0]


def test_records_of_another_key_fail(tmp_path, audit_input):
    process = run_verify(tmp_path, audit_input, audit_input.log + audit_input.other_log)

    assert (process.returncode, "wrongly signed" in process.stdout) == (1, True)


def test_a_removed_earlier_chain_is_reported_as_unproven(tmp_path, audit_input):
    log = remove_chain(audit_input.log, 1)
    removed = json.loads(next(line for line in audit_input.log if line not in log))

    assert removed["chain"] in run_verify(tmp_path, audit_input, log).stdout.partition("Not proved")[2]
    assert run_verify(tmp_path, audit_input, log, "--head", removed["id"]).returncode == 1
