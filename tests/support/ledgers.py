"""Ledgers with realistic records, written without a proxy."""

import asyncio
import json
import secrets
import subprocess
import sys

from guards.history.entries import Call, Result
from guards.plans.guard import Guard
from guards.plans.plan import Plan, Step
from guards.receipts.receipt import Outcome, Receipt
from ledger.changes import Claim, Content, Event
from ledger.evidence import compute_arguments_digest, compute_guard_digest, sign_receipt
from ledger.queries.records import iter_records
from proxy.state.stores import open_ledger, read_store

COMMANDS = ("make build", "pytest -q", "git commit -am done")


def build_call_completed(conversation="conv-1", **overrides):
    payload = {
        "conversation": conversation,
        "harness": "pi",
        "model": "scripted",
        "dialect": "chat",
        "provider": "127.0.0.1",
        "revision": "rev-44136fa355b3678a",
        "mode": "planning",
        "attempt": None,
        "status": 200,
        "error": None,
        "stream": True,
        "durationMs": 812.5,
        "firstByteMs": 240.1,
        "usage": {"input": 1000, "cached": 800, "cacheWrite": 0, "output": 50},
        "requestBytes": 5000,
        "addedBytes": 1400,
        "failedTool": None,
    }
    return Event("call/completed", payload | overrides)


class LedgerBuilder:
    """Builds the changes that the pipeline writes for one plan of three shell steps."""

    def __init__(self, keys, conversation="conv-1", output="built ok", tool="bash", turn_calls=("call_0",)):
        self.keys, self.conversation, self.output, self.tool = keys, conversation, output, tool
        guards = (Guard(), Guard(stdout_contains=output), Guard())
        steps = tuple(Step(n + 1, n, tool, {"command": COMMANDS[n]}, guards[n]) for n in range(3))
        ids = tuple(secrets.token_hex(12) for _ in steps)
        details = "m4rk", "cred", "scripted", 0, 0, turn_calls
        self.plan = Plan(tool, {"command": "ls"}, "argument", "{}", steps, None, ids, *details)
        self.content = Content.create(keys, self.plan.to_bytes(), conversation)
        self.subject = {"conversation": conversation, "harness": "pi", "model": "scripted", "plan": self.content.digest}

    def build_receipt(self, number, exit_code=0):
        """Return the signed receipt and the evidence of step `number`, where 0 is the call that holds the plan."""
        call_id = self.plan.step_ids[number - 1] if number else "call_0"
        arguments = self.plan.steps[number - 1].arguments if number else self.plan.arguments
        receipt = Receipt(Outcome.FAILED if exit_code else Outcome.OK, exit_code, self.output)
        call = Call(call_id, self.tool, arguments)
        return sign_receipt(self.keys, self.conversation, call, Result(call_id, [self.output]), receipt)

    def build_stored(self):
        outline = [{"step": step.number, "after": step.after, "tool": step.tool} for step in self.plan.steps]
        details = {"tool": self.tool, "channel": "argument", "planBytes": 200, "steps": outline}
        return self.content, Event("plan/stored", self.subject | details)

    def _build_step_event(self, event, number, **details):
        return Event(event, self.subject | {"step": number, "tool": self.tool} | details)

    def _build_step_fields(self, number):
        arguments = compute_arguments_digest(self.keys, self.plan.steps[number - 1].arguments)
        return {"stepId": self.plan.step_ids[number - 1], "arguments": arguments}

    def build_substituted(self, number, exit_code=0, **overrides):
        receipt, evidence = self.build_receipt(number - 1, exit_code)
        details = self._build_step_fields(number) | {"verdict": "pass", "receipt": receipt, "siblings": []} | overrides
        return (
            Claim(self.plan.step_ids[number - 1]),
            evidence,
            self._build_step_event("step/substituted", number, **details),
        )

    def build_certified(self, number, exit_code=0, **overrides):
        result, evidence = self.build_receipt(number, exit_code)
        guard = compute_guard_digest(self.keys, self.plan.steps[number - 1].guard)
        details = self._build_step_fields(number) | {
            "guard": guard,
            "receipt": self.build_receipt(number - 1)[0],
            "result": result,
        }
        return evidence, self._build_step_event("step/certified", number, **details | overrides)

    def build_uncertified(self, number, reason="not-served"):
        return (
            self._build_step_event("step/uncertified", number, stepId=self.plan.step_ids[number - 1], reason=reason),
        )

    def build_deferred(self, number):
        receipt, evidence = self.build_receipt(number - 1, exit_code=1)
        return evidence, self._build_step_event(
            "step/deferred", number, reason="guard-failed", verdict="fail", receipt=receipt
        )

    def build_batches(self):
        """Two steps are served; the second fails, so the third is deferred."""
        call = (build_call_completed(self.conversation),)
        served = [
            self.build_substituted(1),
            self.build_certified(1),
            self.build_substituted(2),
            self.build_certified(2, exit_code=1),
        ]
        return [call, self.build_stored(), *served, self.build_deferred(3), call]

    async def commit_batches(self, ledger):
        for batch in self.build_batches():
            assert await ledger.commit(*batch)


def load_stored_records(settings):
    with read_store(settings) as (session, _):
        return [stored.record for stored in iter_records(session)]


def list_events(records):
    return [record["event"] for record in records if not record["event"].startswith("proxy/")]


def write_conversations(settings, *conversations, **details):
    """Write one chain with the `LedgerBuilder` batches of each conversation, and return its lines."""

    async def write_chain():
        async with open_ledger(settings, echo=False) as ledger:
            ledger.subscribe_records(lambda record: lines.append(record.line))
            for conversation in conversations:
                await LedgerBuilder(ledger.keys, conversation, **details).commit_batches(ledger)
        with read_store(settings) as (session, _):
            chain = json.loads(lines[-1])["chain"]
            return [stored.line for stored in iter_records(session) if stored.record["chain"] == chain]

    lines = []
    return asyncio.run(write_chain())


def run_foregone(settings, *arguments, stdin=b"", code=0):
    """Run a command on the store of `settings`. Return stdout, plus stderr if the expected `code` is not 0."""
    store = ["--store", settings.store.get_secret_value()] if settings.store else []
    command = [sys.executable, "-m", "proxy", *map(str, arguments), "--state-dir", str(settings.state_dir), *store]
    process = subprocess.run(command, input=stdin, capture_output=True)
    assert process.returncode == code, process
    assert b"Traceback" not in process.stderr, process.stderr.decode()
    return (process.stdout + process.stderr * bool(code)).decode()
