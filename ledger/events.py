"""The payloads of the records that the request path writes.

They hold names, verdicts, counts and keyed digests: never a prompt, argument, output or credential.
"""

from typing import Literal, NotRequired, TypedDict

from guards.cost.tokens import Usage

MAX_MODEL_NAME_LENGTH = 200
MAX_LABEL_LENGTH = 200

CallError = Literal["unreachable", "broken-reply", "client-left", "proxy-error"]


class Subject(TypedDict):
    conversation: str | None
    """None only in records of version 0.1.0, for requests that passed through."""
    harness: str | None
    model: str


class CallDetails(TypedDict, total=False):
    """The fields of `call/completed` that version 0.1.0 did not write. Each is absent if it has no value."""

    user: str
    project: str
    session: str
    toolsDigest: str
    systemDigest: str
    parentDigest: str
    """The `turnDigest` of the newest turn in the request's history."""
    turnDigest: str
    """Identifies the reply within its conversation."""
    cacheTtl: float
    """In seconds: the `cache_ttl` setting, or else the cache lifetime that the request asked for."""
    retry: bool
    """Foregone sent the request again, after the provider rejected it."""
    schemaBytes: dict[str, int]
    """By tool or MCP server, if `toolsDigest` is new for the conversation."""
    resultBytes: dict[str, int]
    """By tool or MCP server, of the results that are new in this request."""


class CallCompleted(Subject, CallDetails):
    """`call/completed`"""

    dialect: str
    provider: str
    """The upstream's host."""
    revision: str | None
    mode: str
    """A `guards.reasons.Mode`."""
    attempt: str | None
    status: int | None
    error: CallError | None
    stream: bool
    durationMs: float
    firstByteMs: float | None
    usage: Usage | None
    requestBytes: int
    """The size of the body that went upstream."""
    addedBytes: int
    """How much of that was the instruction and the `then` schemas."""
    answered: bool
    """The reply was complete and made no tool call, so it is a final answer."""
    failedTool: str | None
    """The tool of the newest result, if that result failed."""
    toolCalls: NotRequired[int]
    """The number of tool calls in the reply. Absent only in records of version 0.1.0."""


class StepOutline(TypedDict):
    step: int
    after: int
    tool: str


class PlanStored(Subject):
    """`plan/stored`"""

    plan: str
    """The digest of its content, a `guards.plan.Plan`."""
    tool: str
    channel: str
    planBytes: int
    steps: list[StepOutline]


class PlanRejected(Subject):
    """`plan/rejected`"""

    plan: str
    tool: str
    channel: str
    planBytes: int
    reason: str


class SignedReceipt(TypedDict):
    content: str
    """The digest of the evidence: call id, tool, arguments, result and the receipt read from it."""
    hmac: str
    outcome: str
    exitCode: int | None
    source: str
    doubt: str | None


class StepEvent(Subject):
    plan: str
    step: int
    tool: str


class StepSubstituted(StepEvent):
    """`step/substituted`"""

    stepId: str
    verdict: Literal["pass"]
    arguments: str
    """A keyed digest of the arguments that were served."""
    receipt: SignedReceipt
    siblings: list[SignedReceipt]
    """The other results of the same turn, which the decision also rests on."""


class StepDeferred(StepEvent):
    """`step/deferred`. `step` is the one that came nearest to being served."""

    reason: str
    """A `guards.reasons.Deferral`."""
    verdict: str | None
    """None if the decision was made before any guard was checked."""
    receipt: SignedReceipt | None


class StepCertified(StepEvent):
    """`step/certified`: Foregone answered one request. Whether the step succeeded is `result`'s outcome."""

    stepId: str
    guard: str
    """A keyed digest of the guard."""
    arguments: str
    receipt: SignedReceipt
    result: SignedReceipt


class StepUncertified(StepEvent):
    """`step/uncertified`"""

    stepId: str
    reason: Literal["call-changed", "no-result", "not-served"]


class ViewRebuilt(Subject):
    """`view/rebuilt`: the provider's earlier view could not be reproduced."""

    reason: str
    plainSteps: int
    droppedThinking: int
