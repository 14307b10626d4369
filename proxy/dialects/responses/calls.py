"""The calls of a Responses reply. Their arguments occur in up to five events, and the plan is removed from each."""

from collections import defaultdict, deque
from dataclasses import dataclass

from guards import exact_json
from guards.exact_json import Json
from guards.plans.extractor import PlanExtractor
from guards.plans.plan_argument import ArgumentFilter
from proxy.dialects.request import get_index, get_string
from proxy.dialects.responses.request import ARGUMENTS_KEYS, read_call


def is_call(item: Json) -> bool:
    return get_string(item, "type") in ARGUMENTS_KEYS


@dataclass(eq=False)
class _OpenCall:
    index: int
    item: Json
    mapped_id: str
    argument_filter: ArgumentFilter
    last_delta_event: Json | None = None
    done_event: Json | None = None

    def get_arguments(self, item: Json, key: str) -> object:
        """Return the arguments from the latest event that has them."""
        return item.get(key) or (self.done_event or {}).get(key) or self.argument_filter.received or self.item.get(key)


class CallTracker:
    """Providers omit events, reuse indexes and change item ids, so a call is found by whichever field matches."""

    def __init__(self, extractor: PlanExtractor) -> None:
        self.last_index = 0
        self.has_unfinished_call = False
        self._extractor = extractor
        self._open_calls: list[_OpenCall] = []
        self._replacements: dict[str, deque[Json]] = defaultdict(deque)
        """The fields that the harness received for each finished call, by the provider's id, for the final output."""

    @property
    def has_open_call(self) -> bool:
        return bool(self._open_calls)

    def build_empty_delta(self) -> Json | None:
        """Return a delta event that adds nothing to the newest open call, if that call has had one."""
        event = self._open_calls[-1].last_delta_event if self._open_calls else None
        return event and event | {"delta": ""}

    def start_call(self, index: int, item: Json) -> Json:
        """Return `item` with its mapped id and without its arguments."""
        self._open_calls.append(call := self._create_call(index, item))
        return item | {"call_id": call.mapped_id, ARGUMENTS_KEYS[item["type"]]: ""}

    def feed_arguments(self, event: Json) -> list[Json]:
        """Return the events to emit now. With no call open, `event` is dropped: the item will repeat the arguments."""
        if not self._open_calls:
            return []
        call = self._find_call("id", event.get("item_id"), get_index(event, "output_index")) or self._open_calls[-1]
        if event["type"].endswith(".done"):
            call.done_event = event
            return []
        call.last_delta_event = event
        visible = call.argument_filter.feed(get_string(event, "delta"))
        return [event | {"delta": visible}] if visible else []

    def finish_call(self, index: int, item: Json) -> list[Json]:
        """Change `item` to what the harness may receive, and return the buffered events that precede it."""
        provider_id = get_string(item, "call_id")
        replacement, events = self._extract_call(index, item)
        self._replacements[provider_id].append(replacement)
        item |= replacement
        return events

    def finish_output(self, output: list[Json]) -> list[Json]:
        """Like `finish_call`, for the final `output`, which repeats finished calls, and for open calls it omits."""
        buffered: list[Json] = []
        for index, item in enumerate(output):
            if is_call(item):
                finished = self._replacements[get_string(item, "call_id")]
                replacement, events = (finished.popleft(), []) if finished else self._extract_call(index, item)
                item |= replacement
                buffered += events
        self.has_unfinished_call = any(call.done_event is None for call in self._open_calls)
        for call in self._open_calls[:]:
            buffered += self._extract_call(call.index, call.item)[1]
        return buffered

    def _extract_call(self, index: int, item: Json) -> tuple[Json, list[Json]]:
        if call := self._find_call("call_id", item.get("call_id"), index):
            self._open_calls.remove(call)
        call, key = call or self._create_call(index, item), ARGUMENTS_KEYS[item["type"]]
        self.last_index = call.index
        complete_call = read_call(item | {"call_id": call.mapped_id, key: call.get_arguments(item, key)})
        if exact_json.to_text(complete_call.written).startswith(call.argument_filter.received):
            fragment, arguments = self._extractor.finish_call(complete_call, call.argument_filter)
        else:
            # The item contradicts its deltas. It takes precedence, as it does for a direct client.
            fragment, arguments = "", exact_json.to_text(self._extractor.extract_call(complete_call))
        events = [call.last_delta_event | {"delta": fragment}] if call.last_delta_event and fragment else []
        if call.done_event:
            events.append(call.done_event | {key: arguments})
        return {"call_id": call.mapped_id, key: arguments}, events

    def _create_call(self, index: int, item: Json) -> _OpenCall:
        call = read_call(item)
        argument_filter = self._extractor.create_argument_filter(call.tool, freeform=call.freeform)
        return _OpenCall(index, item, self._extractor.map_call_id(call.id), argument_filter)

    def _find_call(self, id_key: str, expected_id: object, index: int) -> _OpenCall | None:
        same_id = [call for call in self._open_calls if expected_id and call.item.get(id_key) == expected_id]
        same_index = [call for call in same_id or self._open_calls if call.index == index]
        return next(reversed(same_index or same_id), None)
