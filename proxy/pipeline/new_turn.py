"""The turn that the provider is about to write, and what is stored with it: its pin and its plans."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from guards import exact_json
from guards.cost.tokens import get_context_tokens
from guards.history.call_ids import generate_random_text, generate_step_id
from guards.history.entries import Call
from guards.plans.extractor import Draft
from guards.plans.parsing import read_steps
from guards.plans.plan import Plan, Rejection
from guards.reasons import PASSTHROUGH_MODES, Mode
from guards.view.pin import Pin
from ledger.changes import Change, Event
from ledger.events import PlanRejected, PlanStored, StepOutline
from proxy.dialects.reply import Ending, Reply
from proxy.pipeline.conversation import Conversation, build_subject
from proxy.pipeline.conversation_store import ConversationStore
from proxy.pipeline.turn_names import TurnName, TurnNamer, build_server_state_name, build_signature_name

_MARK_LENGTH = 5
_CUT_SHORT = Rejection("cut-short", "the reply was cut short")
_REVIEWED = Rejection("reviewed", "plans no longer run, because each tool call is now reviewed")


@dataclass(slots=True)
class NewTurn:
    """It holds nothing large, because it lives for as long as the reply streams."""

    store: ConversationStore
    namer: TurnNamer
    previous_call_ids: list[str]
    scope: str
    pin: Pin
    is_pin_new: bool
    pin_changes: list[Change]
    """What the pin refers to. Like the pin, it is stored only if the provider answers."""
    request_names: list[TurnName]
    """Names for the conversation that only the request shows."""
    model: str
    credential: str
    is_reviewed: bool
    uses_server_state: bool

    @classmethod
    def from_conversation(
        cls, store: ConversationStore, conversation: Conversation, pin: Pin, pin_changes: list[Change]
    ) -> Self:
        parsed, request = conversation.parsed, conversation.parsed.request
        previous_turn, names = parsed.history[-1].turn, []
        # Only Messages replies show their signature, and version 0.1.0 stored none.
        if previous_turn.signature and not previous_turn.calls:
            names.append(build_signature_name(previous_turn.signature))
        if request.server_state_id:
            names.append(build_server_state_name(request.server_state_id))
        return cls(
            store=store,
            namer=parsed.turn_namer,
            previous_call_ids=[call.id for call in previous_turn.calls],
            scope=parsed.scope,
            pin=pin,
            is_pin_new=pin != conversation.state.pin,
            pin_changes=pin_changes,
            request_names=names,
            model=request.model,
            credential=parsed.credential,
            is_reviewed=request.is_reviewed,
            uses_server_state=parsed.passthrough_reason is Mode.SERVER_STATE,
        )

    def must_be_durable(self, reply: Reply) -> bool:
        """Whether another replica would send the wrong view if it did not know this turn."""
        return bool(reply.extractor.drafts) or (self.is_pin_new and self.pin.mode not in PASSTHROUGH_MODES)

    def build_changes(self, reply: Reply) -> Iterator[Change]:
        yield from self.pin_changes
        turn, plan_digests = reply.extractor.turn, {}
        for call in turn.calls:
            if draft := reply.extractor.drafts.get(call.id):
                plan = self._build_plan(draft, call, reply)
                yield (content := self.store.add_plan(plan, self.pin.conversation))
                plan_digests[call.id] = content.digest
                if plan.steps or plan.rejection:
                    yield self._build_plan_event(plan, content.digest, draft, reply)
        reply_names = [build_server_state_name(reply.state_id)] if self.uses_server_state and reply.state_id else []
        for name in (*self.request_names, *reply_names):
            yield from self.store.add_turn(self.scope, name, self.pin, None)
        for name, named_call in self.namer.list_stored_names(turn, self.previous_call_ids, set(plan_digests)):
            plan_digest = plan_digests.get(named_call.id) if named_call else None
            yield from self.store.add_turn(self.scope, name, self.pin, plan_digest)
        if self.pin.mode not in PASSTHROUGH_MODES:
            yield from self.store.update_retention(self.pin.conversation, time.time())

    def build_partial_changes(self, signature: str) -> list[Change]:
        """A harness may keep the signed thinking of an interrupted reply, and it is bound to this pin's view."""
        return [*self.pin_changes, *self.store.add_turn(self.scope, build_signature_name(signature), self.pin, None)]

    def _build_plan(self, draft: Draft, call: Call, reply: Reply) -> Plan:
        extractor, usage = reply.extractor, reply.usage
        assert extractor.prompt is not None
        parsed = read_steps(draft.steps, call, extractor.tools, extractor.prompt.max_steps)
        if parsed and self.is_reviewed:
            parsed = _REVIEWED
        elif parsed and reply.ending is Ending.CUT_SHORT:
            parsed = _CUT_SHORT
        steps, rejection = ((), parsed) if isinstance(parsed, Rejection) else (parsed, None)
        return Plan(
            tool=call.tool,
            arguments=call.arguments,
            channel=draft.channel,
            written=draft.written,
            steps=steps,
            rejection=rejection,
            step_ids=tuple(generate_step_id() for _ in steps),
            mark=generate_random_text(_MARK_LENGTH),
            credential=self.credential,
            model=self.model,
            made_at=time.time(),
            context_tokens=get_context_tokens(usage) if usage else 0,
            turn_calls=tuple(sibling.id for sibling in extractor.turn.calls),
            tag_place=draft.tag_place,
        )

    def _build_plan_event(self, plan: Plan, digest: str, draft: Draft, reply: Reply) -> Event:
        subject, size = build_subject(self.pin, self.model), len(exact_json.dumps(draft.steps))
        tool = plan.tool if plan.tool in reply.extractor.tools else "(unknown)"
        if rejection := plan.rejection:
            rejected = PlanRejected(
                **subject, plan=digest, tool=tool, channel=plan.channel, planBytes=size, reason=rejection.reason
            )
            return Event("plan/rejected", rejected)
        steps = [StepOutline(step=step.number, after=step.after, tool=step.tool) for step in plan.steps]
        stored = PlanStored(**subject, plan=digest, tool=tool, channel=plan.channel, planBytes=size, steps=steps)
        return Event("plan/stored", stored)
