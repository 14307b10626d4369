"""Recomputing each substitution from the plan and the receipts that its record references."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from guards import exact_json
from guards.exact_json import Json
from guards.plans.guard import Verdict
from guards.plans.plan import Plan, Step
from guards.receipts.receipt import Receipt
from ledger.changes import Content
from ledger.evidence import compute_arguments_digest, compute_guard_digest, parse_receipt, summarize_receipt
from ledger.keys import Keys
from ledger.queries.plans import iter_content_digests, list_receipts
from ledger.storage import tables
from ledger.storage.store import Session
from ledger.verification.chains import Fault

_MAX_CACHED_BYTES = 32 * 1024 * 1024

_read_plan = lru_cache(maxsize=64)(Plan.from_bytes)


class _Evidence(NamedTuple):
    call_id: str
    tool: str
    receipt: Receipt


class SubstitutionChecker:
    """Reads content from an export's lines or from a store. Without `keys`, the content is not authenticated."""

    def __init__(self, session: Session | None) -> None:
        self.keys: Keys | None = None
        self.unauthenticated_count = 0
        self._session = session
        self._exported: OrderedDict[str, Content] = OrderedDict()
        self._exported_bytes = 0

    def use_keys(self, keys: Keys) -> None:
        self.keys = keys
        self.unauthenticated_count -= len(self._exported)
        for content in self._exported.values():
            _check_digest(keys, content)

    def add_content(self, line: Json) -> None:
        content = Content(line["digest"], line["text"].encode(), line["conversation"])
        if previous := self._exported.pop(content.digest, None):
            self._exported_bytes -= len(previous.data)
        if self.keys:
            _check_digest(self.keys, content)
        else:
            self.unauthenticated_count += 1
        self._exported[content.digest] = content
        self._exported_bytes += len(content.data)
        while self._exported_bytes > _MAX_CACHED_BYTES and len(self._exported) > 2:
            self._exported_bytes -= len(self._exported.popitem(last=False)[1].data)

    def check(self, event: str, payload: Json) -> bool:
        """Check a `step/` record. Return False if part of its content is unavailable."""
        digests = set(iter_content_digests(payload))
        contents = self._load_contents(digests)
        evidence = {
            signed["content"]: self._parse_evidence(signed, contents[signed["content"]])
            for signed in list_receipts(payload)
            if signed["content"] in contents
        }
        if contents.keys() != digests:
            return False
        if event in ("step/substituted", "step/certified"):
            plan = _read_plan(contents[payload["plan"]])
            step = self._find_step(plan, payload)
            predecessor = evidence[payload["receipt"]["content"]]
            _check_predecessor(plan, step, predecessor)
            _check_guards(plan, step, predecessor.receipt)
            if event == "step/substituted":
                _check_siblings(
                    plan, step, predecessor, [evidence[sibling["content"]] for sibling in payload["siblings"]]
                )
            elif evidence[payload["result"]["content"]].call_id != payload["stepId"]:
                raise Fault("not derivable: the result belongs to another call")
        return True

    def _load_contents(self, digests: Iterable[str]) -> dict[str, bytes]:
        contents = {digest: self._exported[digest].data for digest in digests if digest in self._exported}
        if self._session and self.keys:
            missing = [digest for digest in digests if digest not in contents]
            for digest, data in tables.decrypt_contents(self._session, self.keys, missing).items():
                if data is None:
                    raise Fault(f"altered: the store's content {digest} does not decrypt")
                contents[digest] = data
        return contents

    def _parse_evidence(self, signed: Json, content: bytes) -> _Evidence:
        if self.keys and self.keys.compute_receipt_hmac(content) != signed["hmac"]:
            raise Fault("not derivable: a receipt's HMAC does not match")
        evidence = exact_json.loads(content)
        receipt = parse_receipt(evidence)
        if not summarize_receipt(receipt).items() <= signed.items():
            raise Fault("not derivable: the record's receipt differs from its evidence")
        return _Evidence(evidence["callId"], evidence["tool"], receipt)

    def _find_step(self, plan: Plan, payload: Json) -> Step:
        step = next((step for step in plan.steps if step.number == payload["step"]), None)
        if step is None or (plan.get_step_id(step), step.tool) != (payload["stepId"], payload["tool"]):
            raise Fault("not derivable: the plan has no such step")
        if self.keys and compute_arguments_digest(self.keys, step.arguments) != payload["arguments"]:
            raise Fault("not derivable: the arguments served are not the plan's")
        if self.keys and "guard" in payload and compute_guard_digest(self.keys, step.guard) != payload["guard"]:
            raise Fault("not derivable: the guard is not the plan's")
        return step


def _check_digest(keys: Keys, content: Content) -> None:
    if Content.create(keys, content.data, content.conversation) != content:
        raise Fault(f"altered: the content does not match its digest, {content.digest}")


def _check_predecessor(plan: Plan, step: Step, predecessor: _Evidence) -> None:
    if step.after:
        is_predecessor = predecessor.call_id == plan.step_ids[step.after - 1]
    else:
        # A plan stores the ids of its turn's calls, but not which of them holds the plan.
        is_predecessor = predecessor.call_id in plan.turn_calls and predecessor.tool == plan.tool
    if not is_predecessor:
        raise Fault("not derivable: the receipt is not that of the step's predecessor")


def _check_siblings(plan: Plan, step: Step, predecessor: _Evidence, siblings: list[_Evidence]) -> None:
    if any(sibling.receipt.blocks_siblings for sibling in siblings):
        raise Fault("not derivable: the receipt of a parallel call blocks the step")
    # The one call that is not a sibling holds the plan.
    plan_calls = set(plan.turn_calls) - {sibling.call_id for sibling in siblings}
    if len(plan_calls) != 1 or (step.after == 0 and predecessor.call_id not in plan_calls):
        raise Fault("not derivable: the record lacks the result of another call of the same turn")


def _check_guards(plan: Plan, step: Step, receipt: Receipt) -> None:
    if step.guard.check(receipt) is not Verdict.PASS:
        raise Fault("not derivable: the guard does not pass on the receipt")
    if any(
        other.guard.check(receipt) is not Verdict.FAIL for other in plan.get_successors(step.after) if other is not step
    ):
        raise Fault("not derivable: another step's guard passes too, or is unknown")
