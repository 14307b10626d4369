"""The names under which a turn is stored, and found again in a later request. No I/O.

Every name is stored under its caller's scope, so two callers share nothing, whatever text or ids they have in common. A
name that nobody else can have or guess is also stored without a scope, so a caller is found after its token rotates.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from guards import exact_json
from guards.history.call_ids import can_repeat, has_suffix
from guards.history.entries import Call, Turn
from guards.history.exchanges import History
from ledger.keys import Keys

# Each costs a digest, and older turns add no information.
_MAX_TURNS_NAMED_BY_TEXT = 4
# OpenCode shortens ids to this many letters and digits for Mistral's models.
_SHORTENED_ID_LENGTH = 9
_NOT_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]")


class TurnName(NamedTuple):
    text: str
    is_unique: bool


@dataclass(frozen=True, slots=True)
class TurnNamer:
    keys: Keys
    opening_digest: str
    session: str
    tool_names: tuple[str, ...]

    def list_stored_names(
        self, turn: Turn, previous_call_ids: list[str], planning_call_ids: set[str]
    ) -> list[tuple[TurnName, Call | None]]:
        """Return the names of a new turn, each with the call that it stands for, if any."""
        names: list[tuple[TurnName, Call | None]] = [
            (TurnName(call.id, True), call) for call in turn.calls if not can_repeat(call.id)
        ]
        if not names:
            return [(name, None) for name in self._list_names_without_id(turn, previous_call_ids)]
        shortenable = [call for call in turn.calls if has_suffix(call.id) or call.id in planning_call_ids]
        return names + [(self.build_shortened_name(call), call) for call in shortenable]

    def list_trailing_names(self, history: History) -> list[TurnName]:
        """Return the names of the turns after the last one with a unique call id, newest first."""
        names: list[TurnName] = []
        for index in range(len(history) - 1, 0, -1)[:_MAX_TURNS_NAMED_BY_TEXT]:
            turn = history[index].turn
            if not all(can_repeat(call.id) for call in turn.calls):
                break
            names += self._list_names_without_id(turn, [call.id for call in history[index - 1].turn.calls])
            names.append(TurnName(self._compute_text_name(turn), False))  # As version 0.1.0 stored it.
        return names

    def build_shortened_name(self, call: Call) -> TurnName:
        """Return a name that survives a harness that shortens call ids, or removes their punctuation."""
        prefix = _NOT_ALPHANUMERIC.sub("", call.id)[:_SHORTENED_ID_LENGTH]
        return TurnName(
            "short-" + self.keys.compute_digest("call", exact_json.dumps([prefix, call.tool, call.arguments])), False
        )

    def _list_names_without_id(self, turn: Turn, previous_call_ids: list[str]) -> list[TurnName]:
        """Texts such as "Done." repeat, within a conversation and between agents, so the name covers its context."""
        has_unique_session = bool(self.session) and not can_repeat(self.session)
        text_name = self._compute_text_name(turn, self.session, self.tool_names, previous_call_ids)
        names = [TurnName(text_name, has_unique_session)]
        return [*names, build_signature_name(turn.signature)] if turn.signature else names

    def _compute_text_name(self, turn: Turn, *context: object) -> str:
        identity = [self.opening_digest, "".join(turn.text.split()), [call.id for call in turn.calls], *context]
        return "text-" + self.keys.compute_digest("turn-text", exact_json.dumps(identity))


def build_signature_name(signature: str) -> TurnName:
    """Unlike a name by text, it survives a compaction that replaces the opening and keeps the turn."""
    return TurnName("signature-" + signature[-64:], len(signature) >= 32)


def build_server_state_name(state_id: str) -> TurnName:
    return TurnName("state-" + state_id, not can_repeat(state_id))
