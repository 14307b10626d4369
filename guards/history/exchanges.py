"""A history grouped by the provider's turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import is_

from guards.history.call_ids import is_step_id
from guards.history.entries import Call, Entry, Message, Result, Turn


@dataclass(frozen=True, slots=True)
class Exchange:
    """One provider turn, and all entries before the next provider turn."""

    turn: Turn
    following: Sequence[Entry]
    """Results, messages and served steps, in order."""

    @property
    def steps(self) -> list[Turn]:
        return [entry for entry in self.following if isinstance(entry, Turn)]

    @property
    def calls(self) -> Iterator[Call]:
        for turn in (self.turn, *self.steps):
            yield from turn.calls

    @property
    def results(self) -> dict[str, Result]:
        return {entry.call_id: entry for entry in self.following if isinstance(entry, Result)}

    def with_turn(self, turn: Turn) -> Exchange:
        return Exchange(turn, self.following)

    def with_results(self, rewrite: Callable[[Result], Result]) -> Exchange:
        """Apply `rewrite` to each result. Return this same object if none changed."""
        following = [rewrite(entry) if isinstance(entry, Result) else entry for entry in self.following]
        return self if all(map(is_, following, self.following, strict=True)) else Exchange(self.turn, following)


History = Sequence[Exchange]
"""The first exchange holds the opening messages, under an empty turn."""


def group_exchanges(entries: Sequence[Entry]) -> History:
    following: list[Entry] = []
    history = [Exchange(Turn("", []), following)]
    for entry in entries:
        if isinstance(entry, Turn) and not (len(entry.calls) == 1 and is_step_id(entry.calls[0].id)):
            history.append(Exchange(entry, following := []))
        else:
            following.append(entry)
    return history


def list_results(history: History) -> list[Result]:
    return [entry for exchange in history for entry in exchange.following if isinstance(entry, Result)]


def list_opening_messages(history: History) -> list[Message]:
    return [entry for entry in history[0].following if isinstance(entry, Message)]


def find_newest_signature(history: History) -> str | None:
    return next((exchange.turn.signature for exchange in reversed(history) if exchange.turn.signature), None)
