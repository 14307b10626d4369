"""Joining and re-emitting tool-call deltas. Providers omit indexes, reuse them, and repeat ids and names."""

from dataclasses import dataclass, field
from typing import Any

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Call
from guards.plans.extractor import PlanExtractor
from guards.plans.plan_argument import ArgumentFilter
from proxy.dialects.chat.request import get_arguments_key, get_kind
from proxy.dialects.request import get_object, get_string

_STANDARD_KEYS = ("index", "id", "type", "function", "custom")


@dataclass
class _PartialCall:
    kind: str
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    default_arguments: str = ""
    extra_fields: Json = field(default_factory=dict)
    """Fields that have not been emitted yet, such as a thought signature."""

    @property
    def is_complete(self) -> bool:
        last_text = next((text for text in map(str.rstrip, reversed(self.arguments)) if text), "")
        return last_text.endswith("}") and exact_json.loads_object("".join(self.arguments)) is not None

    def add_fragment(self, fragment: Json) -> None:
        body = get_object(fragment, self.kind)
        self.id = self.id or get_string(fragment, "id")
        name = get_string(body, "name")
        self.name = name if name.startswith(self.name) else self.name + name
        if arguments := body.get(get_arguments_key(self.kind)):
            text = exact_json.to_text(arguments)
            # Some providers end a call by repeating it in full.
            if not (text.startswith('{"') and self.is_complete and text == "".join(self.arguments)):
                self.arguments.append(text)
        elif arguments == {}:
            self.default_arguments = "{}"
        self.extra_fields |= {
            key: value for key, value in fragment.items() if key not in _STANDARD_KEYS and value is not None
        }


@dataclass
class _EmittedCall:
    """The part of a call that the harness has received."""

    id: str
    name: str
    argument_filter: ArgumentFilter
    fragment_count: int = 0


class CallStream:
    """The calls of one choice. They are emitted one after another, numbered from 0, however the provider sent them."""

    def __init__(self, extractor: PlanExtractor) -> None:
        self._extractor = extractor
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}
        self._by_id: dict[tuple[Any, str], _PartialCall] = {}
        self._finished: list[_EmittedCall] = []
        self._current: _EmittedCall | None = None

    @property
    def has_open_call(self) -> bool:
        return len(self._finished) < len(self._calls)

    @property
    def has_lost_data(self) -> bool:
        """Whether a call's name or arguments changed after the harness had received them."""
        return any(
            call.name != emitted.name or "".join(call.arguments[emitted.fragment_count :]).strip()
            for call, emitted in zip(self._calls, self._finished, strict=False)
        )

    def feed(self, fragment: Json) -> list[Json]:
        """Return the fragments that the harness may receive now."""
        output = []
        call = self._find_call(fragment)
        if call is None:
            output += self.finish_complete_call()
            self._calls.append(call := _PartialCall(get_kind(fragment)))
        call.add_fragment(fragment)
        index = fragment.get("index")
        self._by_index[index] = self._by_index[None] = self._by_id[index, call.id] = call
        return output + self._advance(is_final=False) if self._can_stream(call) else output

    def continue_call(self, index: int, text: str) -> str | None:
        """Return the part of `text` that the harness may receive now, or None if the fragment needs `feed`."""
        emitted, call = self._current, self._by_index.get(index)
        is_current = index == len(self._finished) == len(self._calls) - 1 and call is self._calls[-1]
        if not (emitted and call and is_current and call.kind == "function" and text) or text.startswith('{"'):
            return None
        call.arguments.append(text)
        emitted.fragment_count += 1
        return emitted.argument_filter.feed(text)

    def finish_complete_call(self) -> list[Json]:
        """Finish the current call if its arguments are complete. Harnesses end a call when anything else arrives."""
        is_complete = self.has_open_call and self._calls[len(self._finished)].is_complete
        return self._advance(is_final=True) if is_complete else []

    def finish(self) -> list[Json]:
        output = []
        while self.has_open_call:
            output += self._advance(is_final=True)
        late_fields = [(index, call) for index, call in enumerate(self._calls) if call.extra_fields]
        return output + [{"index": index, call.kind: {}} | call.extra_fields for index, call in late_fields]

    def _can_stream(self, call: _PartialCall) -> bool:
        """A call that arrived in one fragment is emitted in one fragment, when it is finished."""
        if not self.has_open_call or call is not self._calls[len(self._finished)]:
            return False
        return self._current is not None or bool(call.id and call.name and call.arguments and not call.is_complete)

    def _advance(self, *, is_final: bool) -> list[Json]:
        """Return a fragment with whatever is new in the first unfinished call."""
        index = len(self._finished)
        call, emitted = self._calls[index], self._current
        is_freeform = call.kind == "custom"
        header: Json = {}
        body: Json = {}
        if emitted is None:
            argument_filter = self._extractor.create_argument_filter(call.name, freeform=is_freeform)
            emitted = self._current = _EmittedCall(self._extractor.map_call_id(call.id), call.name, argument_filter)
            header, body = {"id": emitted.id, "type": call.kind}, {"name": call.name}
        text = emitted.argument_filter.feed("".join(call.arguments[emitted.fragment_count :]))
        emitted.fragment_count = len(call.arguments)
        if is_final:
            complete_call = Call(
                emitted.id, emitted.name, "".join(call.arguments) or call.default_arguments, is_freeform
            )
            text += self._extractor.finish_call(complete_call, emitted.argument_filter)[0]
            self._finished.append(emitted)
            self._current = None
        extra_fields, call.extra_fields = call.extra_fields, {}
        if not (header or text or extra_fields):
            return []
        return [{"index": index} | header | {call.kind: body | {get_arguments_key(call.kind): text}} | extra_fields]

    def _find_call(self, fragment: Json) -> _PartialCall | None:
        """Return the call that `fragment` continues, or None if it starts a new one."""
        index, call_id = fragment.get("index"), get_string(fragment, "id")
        body = get_object(fragment, get_kind(fragment))
        name = get_string(body, "name")
        if call_id and (same_id := self._by_id.get((index, call_id))):
            return None if name and name != same_id.name and same_id.is_complete else same_id
        current = self._by_index.get(index)
        if current is None:
            return None if call_id or name else self._by_index.get(None)
        if call_id and current.id:
            # Some providers give every fragment a new id, but they name the tool only once.
            return None if name else current
        opens_arguments = bool(arguments := body.get("arguments")) and str(arguments).lstrip().startswith("{")
        starts_new_call = name and (name != current.name or opens_arguments) and current.is_complete
        return None if starts_new_call else current
