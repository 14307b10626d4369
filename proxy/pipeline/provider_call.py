"""One call to the provider: how its reply is read, and its record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from guards.view.pin import Pin
from ledger.changes import Change, Event
from ledger.events import CallCompleted, CallError
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.dialects import Purpose, Route
from proxy.dialects.reply import Ending, Reply
from proxy.pipeline.call_details import CallDescriber, RequestDetails
from proxy.pipeline.conversation import build_subject
from proxy.pipeline.new_turn import NewTurn
from proxy.pipeline.request import Caller
from proxy.pipeline.retry import RequestChanges
from proxy.system.errors import ProxyError


@dataclass(slots=True)
class ProviderCall:
    ledger: Ledger
    provider: str
    route: Route
    caller: Caller
    pin: Pin
    mode: str
    model: str
    stream: bool
    reply: Reply
    revision: str | None
    request_bytes: int
    added_bytes: int
    failed_tool: str | None
    changes: RequestChanges
    turn: NewTurn | None
    """None if the reply is not stored."""
    rebuild_record: list[Change]
    describer: CallDescriber
    details: RequestDetails
    status: int | None = None
    _started_at: float = field(init=False)
    _first_byte_ms: float | None = None
    _is_recorded: bool = False

    def __post_init__(self) -> None:
        self._started_at = time.monotonic()

    @property
    def rewrites_reply(self) -> bool:
        return self.revision is not None

    def set_status(self, status: int) -> None:
        self.status, self._first_byte_ms = status, self.get_elapsed_ms()

    async def commit(self, error: CallError | None) -> None:
        """Return when the harness may have the end of the turn: its plans and a new pin are durable by then."""
        if self.rebuild_record:
            self.ledger.write(*self.rebuild_record)
        if self.turn is None or not self.reply.is_finished:
            self.record(error)
            return
        turn_changes = list(self.turn.build_changes(self.reply))
        changes = [*self._build_final_record(None), *turn_changes]
        if self.turn.must_be_durable(self.reply):
            # While the store is down the changes wait in its queue, and no step is served before they are committed.
            with suppress(StoreUnavailable):
                await self.ledger.commit(*changes)
        else:
            self.ledger.write(*changes)

    def record(self, error: CallError | None = None) -> None:
        """Record the call without a turn, unless it is recorded already."""
        if changes := self._build_final_record(error):
            if self.turn and (signature := self.reply.extractor.signature):
                changes += self.turn.build_partial_changes(signature)
            self.ledger.write(*changes)

    def record_resend(self) -> None:
        """Record an attempt whose connection failed. The call itself continues on a new connection."""
        self.record("unreachable")
        self._is_recorded, self._started_at = False, time.monotonic()

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Record the call if the block raises, with the party that failed."""
        try:
            yield
        except ProxyError:
            self.record("unreachable" if self.status is None else "broken-reply")
            raise
        except BaseException as error:
            is_internal = isinstance(error, Exception) and not isinstance(error, ConnectionError)
            self.record("proxy-error" if is_internal else "client-left")
            raise

    def _build_final_record(self, error: CallError | None) -> list[Change]:
        if self._is_recorded or self.route.purpose is Purpose.TOKEN_COUNT:
            return []
        self._is_recorded = True
        turn = self.reply.extractor.turn if self.reply.is_finished else None
        record = CallCompleted(
            **build_subject(self.pin, self.model),
            **self.describer.build_fields(self.details, self.pin.conversation, turn),
            dialect=self.route.dialect.name,
            provider=self.provider,
            revision=self.revision,
            mode=self.mode,
            attempt=self.caller.attempt,
            status=self.status,
            error=error or ("broken-reply" if self.reply.ending is Ending.ERROR else None),
            stream=self.stream,
            durationMs=self.get_elapsed_ms(),
            firstByteMs=self._first_byte_ms,
            usage=self.reply.usage,
            requestBytes=self.request_bytes,
            addedBytes=self.added_bytes,
            answered=turn is not None and not turn.calls,
            failedTool=self.failed_tool,
            toolCalls=len(turn.calls) if turn else 0,
        )
        if self.caller.on_call:
            self.caller.on_call(record)
        return [Event("call/completed", record)]

    def get_elapsed_ms(self) -> float:
        return round((time.monotonic() - self._started_at) * 1000, 1)
