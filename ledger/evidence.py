"""Digests and HMACs that bind a record to its receipt, guard and arguments."""

from dataclasses import fields
from typing import cast

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments, Call, Result
from guards.plans.guard import Guard
from guards.receipts.receipt import Outcome, Receipt
from ledger.changes import Content
from ledger.events import SignedReceipt
from ledger.keys import Keys


def sign_receipt(
    keys: Keys, conversation: str | None, call: Call, result: Result, receipt: Receipt
) -> tuple[SignedReceipt, Content]:
    evidence = {
        "callId": call.id,
        "tool": call.tool,
        "arguments": call.arguments,
        "result": result.parts,
        "isError": result.is_error,
        "receipt": {field.name: getattr(receipt, field.name) for field in fields(receipt)}
        | {"outcome": receipt.outcome.value},
    }
    content = Content.create(keys, exact_json.dumps(evidence), conversation)
    signed = {"content": content.digest, "hmac": keys.compute_receipt_hmac(content.data), **summarize_receipt(receipt)}
    return cast(SignedReceipt, signed), content


def summarize_receipt(receipt: Receipt) -> Json:
    """Return the fields of `receipt` that a record may hold in plaintext."""
    return {
        "outcome": receipt.outcome.value,
        "exitCode": receipt.exit_code,
        "source": receipt.source,
        "doubt": receipt.doubt,
    }


def parse_receipt(evidence: Json) -> Receipt:
    return Receipt(**evidence["receipt"] | {"outcome": Outcome(evidence["receipt"]["outcome"])})


def compute_arguments_digest(keys: Keys, arguments: Arguments) -> str:
    return keys.compute_digest("arguments", exact_json.dumps(arguments))


def compute_guard_digest(keys: Keys, guard: Guard) -> str:
    return keys.compute_digest("guard", exact_json.dumps(guard.model_dump(exclude_defaults=True)))
