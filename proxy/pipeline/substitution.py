"""Acting on the decision: serving a step or recording why not, and certifying a step when its result returns."""

import time
from contextlib import suppress
from dataclasses import dataclass

from guards import exact_json
from guards.plans.decision import DecisionContext, Defer, Observation, Substitute, decide_next_step
from guards.plans.execution import PlanExecution, find_plan_executions
from guards.plans.guard import Verdict
from guards.plans.plan import Step
from guards.reasons import Deferral
from guards.receipts.signed import SigningKey
from ledger.changes import Change, Claim, Content, Event
from ledger.events import SignedReceipt, StepCertified, StepDeferred, StepEvent, StepSubstituted, StepUncertified
from ledger.evidence import compute_arguments_digest, compute_guard_digest, sign_receipt
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.dialects.dialect import StepReply
from proxy.pipeline.cache_maintenance import CacheMaintenance
from proxy.pipeline.conversation import Conversation, build_subject
from proxy.pipeline.lru_cache import LruCache

_CACHED_STEP_COUNT = 2_000
_RESOLVED = ""


@dataclass(frozen=True, slots=True)
class StepResponse:
    step_id: str
    body: bytes
    stream: bool


class Substitution:
    def __init__(self, ledger: Ledger, maintenance: CacheMaintenance, signing_key: SigningKey | None) -> None:
        self._ledger = ledger
        self._maintenance = maintenance
        self._signing_key = signing_key
        self._receipts: LruCache[str, str] = LruCache(_CACHED_STEP_COUNT)
        """The signed receipt that each step was served on, as its claim holds it, until the step is resolved."""

    async def substitute_step(self, conversation: Conversation) -> StepResponse | None:
        """Certify the newest step. Return the next one, if the decision allows it and its record is durable."""
        parsed, request = conversation.parsed, conversation.parsed.request
        if self._signing_key and parsed.has_signed_lines:
            for exchange in parsed.history:
                for result in exchange.results.values():
                    self._signing_key.register_nonces(result)
        executions = find_plan_executions(parsed.history[-1], conversation.state.plans)
        if not executions:
            return None
        context = DecisionContext(
            profile=conversation.profile,
            tools=request.tools,
            allows_tool=request.allows_tool,
            credential=parsed.credential,
            model=request.model,
            now=time.time(),
            signing_key=self._signing_key,
            is_reviewed=request.is_reviewed,
        )
        if execution := next((each for each in reversed(executions) if each.served), None):
            await self._certify_step(conversation, execution, context)
        if not parsed.expects_turn or parsed.passthrough_reason:
            return None

        decision = decide_next_step(parsed.history[-1], executions, context)
        if isinstance(decision, Substitute):
            keeps_cache = await self._maintenance.protect_step(conversation, decision.execution.plan)
            reason = await self._claim_step(conversation, decision) if keeps_cache else Deferral.CACHE_AGING
            if reason is None:
                return _encode_step(conversation, decision, context.now)
            decision = [Defer(decision.execution, decision.step, reason, Verdict.PASS, decision.predecessor)]
        for deferral in decision:
            self._record_deferral(conversation, deferral)
        return None

    async def _claim_step(self, conversation: Conversation, decision: Substitute) -> Deferral | None:
        step, subject = decision.step, _build_step_subject(conversation, decision.execution, decision.step)
        step_id = decision.execution.plan.get_step_id(step)
        observations = (decision.predecessor, *decision.siblings)
        receipts, contents = zip(*(self._sign_receipt(conversation, each) for each in observations), strict=True)
        record = StepSubstituted(
            **subject,
            stepId=step_id,
            verdict="pass",
            arguments=compute_arguments_digest(self._ledger.keys, step.arguments),
            receipt=receipts[0],
            siblings=list(receipts[1:]),
        )
        claim = Claim(f"served/{step_id}", exact_json.dumps_text(receipts[0]))
        not_served = Event("step/uncertified", StepUncertified(**subject, stepId=step_id, reason="not-served"))
        try:
            if not await self._ledger.commit(claim, Event("step/substituted", record), *contents, if_late=[not_served]):
                return Deferral.ALREADY_SERVED
        except StoreUnavailable:
            return Deferral.STORE_UNAVAILABLE
        self._receipts.put(step_id, claim.value)
        return None

    def _record_deferral(self, conversation: Conversation, deferral: Defer) -> None:
        predecessor = deferral.predecessor
        receipt, content = self._sign_receipt(conversation, predecessor) if predecessor else (None, None)
        subject = _build_step_subject(conversation, deferral.execution, deferral.step)
        record = StepDeferred(**subject, reason=deferral.reason, verdict=deferral.verdict, receipt=receipt)
        self._ledger.write(Event("step/deferred", record), *([content] if content else []))

    async def _certify_step(
        self, conversation: Conversation, execution: PlanExecution, context: DecisionContext
    ) -> None:
        """A result can arrive in several requests, so a claim keeps this to one record."""
        step_id = execution.newest_call.id
        receipt = self._receipts.get(step_id)
        if receipt is None:
            with suppress(StoreUnavailable):
                receipt = await self._ledger.get_claim(f"served/{step_id}")
        if receipt:
            changes = self._build_certificate(conversation, execution, context, receipt)
            self._ledger.write(Claim(f"settled/{step_id}"), *changes)
            self._receipts.put(step_id, _RESOLVED)

    def _build_certificate(
        self, conversation: Conversation, execution: PlanExecution, context: DecisionContext, receipt: str
    ) -> list[Change]:
        served, keys = execution.served[-1], self._ledger.keys
        subject, step_id = _build_step_subject(conversation, execution, served.step), served.call.id
        if served.result is None:
            return [Event("step/uncertified", StepUncertified(**subject, stepId=step_id, reason="no-result"))]
        if not served.is_unchanged(context.profile):
            return [Event("step/uncertified", StepUncertified(**subject, stepId=step_id, reason="call-changed"))]
        result, content = self._sign_receipt(conversation, context.observe_result(served.call, served.result))
        certificate = StepCertified(
            **subject,
            stepId=step_id,
            guard=compute_guard_digest(keys, served.step.guard),
            arguments=compute_arguments_digest(keys, served.step.arguments),
            receipt=exact_json.loads(receipt),
            result=result,
        )
        return [Event("step/certified", certificate), content]

    def _sign_receipt(self, conversation: Conversation, observation: Observation) -> tuple[SignedReceipt, Content]:
        keys, conversation_id = self._ledger.keys, conversation.pin.conversation
        return sign_receipt(keys, conversation_id, observation.call, observation.result, observation.receipt)


def _build_step_subject(conversation: Conversation, execution: PlanExecution, step: Step) -> StepEvent:
    subject = build_subject(conversation.pin, conversation.parsed.request.model)
    return StepEvent(
        **subject, plan=conversation.state.plan_digests[execution.call.id], step=step.number, tool=step.tool
    )


def _encode_step(conversation: Conversation, decision: Substitute, now: float) -> StepResponse:
    parsed, plan, step = conversation.parsed, decision.execution.plan, decision.step
    reported_tokens = {"none": None, "zero": 0, "context": plan.context_tokens}[conversation.profile.usage]
    reply = StepReply(
        plan.get_step_id(step), parsed.request.tools[step.tool], step.arguments, reported_tokens, int(now)
    )
    return StepResponse(
        reply.id, parsed.incoming.route.dialect.write_step(parsed.request, reply), parsed.request.stream
    )
