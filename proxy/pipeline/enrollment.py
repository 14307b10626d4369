"""Choosing a new conversation's profile, mode and plan prompt."""

import secrets
from collections.abc import Mapping
from contextlib import suppress

import structlog

from guards.history.exchanges import find_newest_signature
from guards.history.tools import Tool
from guards.plans.prompt import PlanPrompt, build_plan_prompt
from guards.plans.revision import Revision
from guards.reasons import PASSTHROUGH_MODES, Mode
from guards.receipts.profile import Profile
from guards.view.pin import Pin
from ledger.maintenance import revisions
from ledger.storage.store import StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.pipeline.modes import ModeSelector
from proxy.pipeline.request import HARNESS_HEADER, PROJECT_HEADER, ParsedRequest
from proxy.state.settings import Settings
from proxy.system.errors import ProxyError

_GEMINI_HOST = "generativelanguage.googleapis.com"
_CONVERSATION_ID_BYTES = 10

log = structlog.get_logger()


class Enrollment:
    def __init__(
        self, settings: Settings, ledger: Ledger, profiles: Mapping[str, Profile], fallback_profile: Profile | None
    ) -> None:
        self.fallback_profile = fallback_profile
        self._settings = settings
        self._ledger = ledger
        self._profiles = profiles
        self._modes = ModeSelector(settings, ledger)
        self._logged_modes = {Mode.NO_TOOLS}

    # Profiles

    def find_named_profile(self, parsed: ParsedRequest) -> Profile | None:
        name = parsed.incoming.headers.get(HARNESS_HEADER) or self._settings.harness
        if name and name not in self._profiles:
            raise ProxyError(400, f"{HARNESS_HEADER} must be one of {', '.join(sorted(self._profiles))}")
        return self._profiles[name] if name else None

    def detect_profile(self, parsed: ParsedRequest) -> Profile | None:
        headers, tools = parsed.incoming.headers, parsed.request.tools
        profiles = self._profiles.values()
        return next((each for each in profiles if each.matches_request(headers, tools, parsed.join_opening_text)), None)

    def get_profile(self, pin: Pin, detected: Profile | None) -> Profile:
        """A side request may lack what its harness is recognised by. `json` lists no reminders and no rewrites."""
        return self._profiles.get(pin.harness or "") or detected or self._profiles["json"]

    # Pins

    async def choose_pin(self, parsed: ParsedRequest, profile: Profile | None, stored: Pin | None) -> Pin:
        """Return the stored pin, unless its mode followed from an earlier request and may no longer apply."""
        if stored and stored.mode not in (*PASSTHROUGH_MODES, Mode.JOINED_LATE):
            return stored
        harness = profile.name if profile else stored.harness if stored else None
        mode = await self._choose_mode(parsed, profile)
        if stored is None:
            return Pin("conv-" + secrets.token_hex(_CONVERSATION_ID_BYTES), harness, mode.value)
        return Pin(stored.conversation, harness, mode.value, transforms=stored.transforms)

    def create_provisional_pin(self, parsed: ParsedRequest, profile: Profile | None) -> Pin:
        """The id is the same for each of a conversation's requests during an outage."""
        digest = self._ledger.keys.compute_digest("provisional", f"{parsed.scope}{parsed.opening_digest}".encode())
        mode = _find_passthrough_reason(parsed, profile) or Mode.STORE_UNAVAILABLE
        return Pin("conv-" + digest[: 2 * _CONVERSATION_ID_BYTES], profile.name if profile else None, mode.value)

    async def _choose_mode(self, parsed: ParsedRequest, profile: Profile | None) -> Mode:
        if mode := _find_passthrough_reason(parsed, profile):
            return self._log_once(mode)
        assert profile is not None
        if not self._settings.enabled:
            return Mode.DISABLED
        if parsed.request.is_reviewed:
            return self._log_once(Mode.REVIEWED)
        # Steps in an unknown history cannot be folded, so its thinking is dropped with or without a plan prompt.
        if find_newest_signature(parsed.history) and not any(exchange.steps for exchange in parsed.history):
            return Mode.JOINED_LATE
        mode = await self._modes.choose_mode(profile.name, parsed.request.model)
        # Back-off counts only served steps, and an applied revision has passed the gate on other evidence.
        if mode is Mode.BACKOFF and await self._load_active_revision(parsed, profile) != Revision():
            return Mode.PLANNING
        return mode

    def _log_once(self, mode: Mode) -> Mode:
        if mode not in self._logged_modes:
            self._logged_modes.add(mode)
            log.warning("passing requests through unchanged", mode=mode.value, why=mode.description)
        return mode

    # Prompts

    async def build_prompt(self, parsed: ParsedRequest, profile: Profile) -> PlanPrompt:
        settings, request = self._settings, parsed.request
        revision = parsed.incoming.caller.revision or await self._load_active_revision(parsed, profile)
        # Gemini rejects an object schema without properties, which is what a step's `args` has.
        is_gemini = "gemini" in request.model.lower() or _GEMINI_HOST in str(settings.upstream)
        channel = "text" if is_gemini else settings.channel
        configured = Revision(channel=channel, max_steps=settings.max_steps, trim=settings.trim)
        return build_plan_prompt(revision, configured, _list_planning_tools(request.tools, profile), profile)

    async def _load_active_revision(self, parsed: ParsedRequest, profile: Profile) -> Revision:
        """It is not cached, so that a revision that another process applies or rolls back takes effect at once."""
        project, ledger = parsed.incoming.headers.get(PROJECT_HEADER) or self._settings.project_label, self._ledger
        scope = revisions.Scope(project, profile.name, parsed.request.model)
        if not ledger.problem:
            with suppress(StoreUnavailable):
                return await ledger.read(lambda session: revisions.get_active_revision(session, ledger.keys, scope))
        return Revision()


def _find_passthrough_reason(parsed: ParsedRequest, profile: Profile | None) -> Mode | None:
    tools = parsed.request.tools
    if not tools or not parsed.expects_turn:
        is_stateless = parsed.passthrough_reason is Mode.SERVER_STATE and not parsed.request.server_state_id
        return Mode.NO_TOOLS if is_stateless else parsed.passthrough_reason or Mode.NO_TOOLS
    if profile is None:
        return Mode.UNRECOGNISED
    has_planning_tools = bool(_list_planning_tools(tools, profile))
    if profile.is_code_mode(tools) and not has_planning_tools:
        return Mode.CODE_MODE
    return parsed.passthrough_reason or (None if has_planning_tools else Mode.NO_TOOLS)


def _list_planning_tools(tools: Mapping[str, Tool], profile: Profile) -> list[Tool]:
    names = profile.planning_tools
    return [tool for tool in tools.values() if names is None or tool.name in names]
