"""The modes and deferral reasons that records hold, each with a description for users."""

from enum import StrEnum
from typing import Self


class _DescribedEnum(StrEnum):
    description: str

    def __new__(cls, name: str, description: str) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.description = description
        return member


class Mode(_DescribedEnum):
    """How Foregone treats a conversation. Only `planning` asks the model for plans."""

    PLANNING = "planning", "The model is asked for plans."
    HOLDOUT = "holdout", "The conversation is in the control group of the `holdout` setting."
    BACKOFF = (
        "backoff",
        "Plans cost more than they saved with this harness and model. Set backoff = false to ask for them anyway.",
    )
    DISABLED = "disabled", "The conversation started with enabled = false."
    REFUSED = (
        "refused",
        "The provider rejected the plan prompt and accepted the request without it. "
        "If it rejects the `then` schema, use --channel text.",
    )
    REVIEWED = (
        "reviewed",
        "The provider reviews each tool call (Claude Code's auto mode), and a step has no verdict, so no plan is used. "
        "Claude Code gets plans in every other permission mode, such as --permission-mode acceptEdits.",
    )
    JOINED_LATE = (
        "joined-late",
        "The conversation started without Foregone, and the plan prompt would invalidate its signed thinking. "
        "Start a new conversation, or compact this one, to get plans.",
    )
    UNRECOGNISED = (
        "unrecognised",
        "The harness is not recognised. Name its profile with --harness, or run it under `foregone exec`.",
    )
    NO_TOOLS = "no-tools", "The request has no shell, edit or write tool to plan on."
    CODE_MODE = (
        "code-mode",
        "Codex's code mode, which its default model uses, batches calls by itself and reports no exit code.",
    )
    SERVER_STATE = (
        "server-state",
        "The provider stores the history. Send the full history, with store: false and no thread, to get plans.",
    )
    STORE_UNAVAILABLE = "store-unavailable", "The store was down, so the request was sent without the plan prompt."
    NOT_UNDERSTOOD = (
        "not-understood",
        "The request has n > 1, an unknown content encoding or an unknown history format.",
    )


PASSTHROUGH_MODES = (Mode.UNRECOGNISED, Mode.NO_TOOLS, Mode.CODE_MODE, Mode.SERVER_STATE, Mode.NOT_UNDERSTOOD)
"""These follow from a request itself, so they are chosen again for each request."""


class Deferral(_DescribedEnum):
    """Why a request went to the provider although a plan had steps left."""

    GUARD_FAILED = "guard-failed", "The result did not meet the guard of any next step."
    GUARD_UNKNOWN = "guard-unknown", "The result does not show whether the guard holds."
    SEVERAL_PASS = "several-pass", "More than one next step passed its guard."
    HISTORY_CHANGED = "history-changed", "The harness changed or omitted a call or a result of the plan."
    INTERRUPTED = "interrupted", "A user message or an unknown message followed the call."
    SIBLING_BLOCKED = (
        "sibling-trouble",
        "Another call of the same turn failed, is running, was denied or has an unknown exit status.",
    )
    EARLIER_PLAN_STOPPED = "earlier-plan-stopped", "An earlier plan of the same turn did not complete successfully."
    STEP_INVALID = "step-invalid", "The step does not match this request's tools or tool_choice."
    CALLER_CHANGED = "caller-changed", "The credential or model is not the one that the plan was made under."
    REVIEW_REQUIRED = (
        "review-required",
        "The request asks the provider to review tool calls, and a step has no verdict.",
    )
    EXPIRED = "expired", "The plan is over an hour old."
    CACHE_AGING = (
        "cache-aging",
        "The provider's cache could expire during the step, and Foregone cannot renew it for this request.",
    )
    ALREADY_SERVED = "already-served", "The step was served before: this is a retry, a rewind or a fork."
    STORE_UNAVAILABLE = "store-unavailable", "The store could not record the step."
