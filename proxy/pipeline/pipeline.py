"""The lifecycle of a model request."""

from collections.abc import Mapping
from typing import Protocol

from guards.receipts.profile import Profile
from guards.receipts.signed import SigningKey
from ledger.writer.ledger import Ledger
from proxy.pipeline.cache_maintenance import CacheMaintenance
from proxy.pipeline.conversation import ConversationLoader
from proxy.pipeline.conversation_store import ConversationStore
from proxy.pipeline.enrollment import Enrollment
from proxy.pipeline.prefix_cache import PrefixCache
from proxy.pipeline.provider_call import ProviderCall
from proxy.pipeline.request import IncomingRequest
from proxy.pipeline.retry import ErrorResponse, prepare_retry
from proxy.pipeline.rewrite import RequestRewriter
from proxy.pipeline.substitution import StepResponse, Substitution
from proxy.state.settings import Settings


class Client[Response](Protocol):
    """The transport of one request: HTTP under `serve`, or a recorded conversation under `estimate`."""

    async def read_request(self) -> IncomingRequest: ...

    def send_step(self, step: StepResponse) -> Response: ...

    async def send_upstream(self, call: ProviderCall, body: bytes | None) -> ErrorResponse | None:
        """Send `body`, or the harness's own bytes if it is None. Return once the status is known."""

    def relay_error(self, error: ErrorResponse) -> Response: ...

    async def relay_reply(self, call: ProviderCall) -> bool:
        """Pass the reply through `call.reply` and hold back the end of the turn. Return False if the stream broke."""

    async def finish_reply(self, call: ProviderCall) -> Response:
        """Send what `relay_reply` held back."""


class Pipeline:
    def __init__(
        self, settings: Settings, ledger: Ledger, profiles: Mapping[str, Profile], signing_key: SigningKey | None = None
    ) -> None:
        """With the `signing_key` of a `foregone exec`, an unrecognised harness is read through signed receipts."""
        store, cache = ConversationStore(ledger), PrefixCache(settings.history_cache_mib * 1024**2)
        enrollment = Enrollment(settings, ledger, profiles, profiles["signed"] if signing_key else None)
        self._loader = ConversationLoader(ledger.keys, store, enrollment, cache)
        self._maintenance = CacheMaintenance(settings, ledger)
        self._substitution = Substitution(ledger, self._maintenance, signing_key)
        self._rewriter = RequestRewriter(settings, ledger, store, self._loader, cache, signing_key)

    async def handle_request[Response](self, client: Client[Response]) -> Response:
        conversation = await self._loader.load_conversation(await client.read_request())
        if step := await self._substitution.substitute_step(conversation):
            return client.send_step(step)

        attempt = self._maintenance.begin_call(conversation)
        while True:
            call, body = await self._rewriter.prepare_call(conversation, attempt)
            with call.record_failure():
                error = await client.send_upstream(call, body)
            if error is None:
                break
            call.record()
            if (retry := prepare_retry(attempt, call.changes, error)) is None:
                return client.relay_error(error)
            attempt = retry

        tracked_call = self._maintenance.track_call(conversation, attempt, call, body)
        del conversation, body  # The request is large, and its reply may stream for minutes.
        with tracked_call, call.record_failure():
            is_intact = await client.relay_reply(call)
            await call.commit(None if is_intact else "broken-reply")
        return await client.finish_reply(call)

    async def flush_step_renewals(self) -> None:
        await self._maintenance.renewer.flush_step_renewals()

    async def cancel_renewals(self, attempt_id: str | None = None) -> None:
        """Cancel the pending cache renewals of one attempt, or all of them."""
        await self._maintenance.renewer.cancel_renewals(attempt_id)
