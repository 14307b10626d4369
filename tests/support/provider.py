"""A scripted model that refuses requests that a real provider could refuse, or that would invalidate its prompt cache.

As a process: `python -m tests.support.provider SCRIPT.json [--port N] [--log FILE]`. The script is a JSON list of
`ScriptedTurn`s. It prints its URL when it is ready, and logs each request as a JSON line.
"""

import argparse
import asyncio
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from proxy.demo.scripted import ScriptedModel, ScriptedTurn, ToolCall
from proxy.demo.scripted.model import BadRequestError
from proxy.demo.scripted.wire import canonicalize
from tests.support.provider_rules import PROVIDERS, Provider, find_format_errors


@dataclass(frozen=True)
class Rules:
    own_turns_only: bool = True
    """Refuse any assistant turn that this provider did not write exactly."""
    exact_serialization: bool = True
    """Compare a call's argument text, and not only its values and their order."""
    only_grows: bool = True
    """Refuse a request that does not extend the one that its newest turn answered.

    A side request, which has no tools or other tools than that one, is exempt.
    """
    like: str | None = None
    """A name in `PROVIDERS`: write ids and reasoning as that provider does, and add its rules."""
    binds_thinking: bool = True
    """Refuse a Messages thinking block whose prefix changed, with or without tools, as Anthropic's newest models do."""


STRICT = Rules()


class StrictProvider(ScriptedModel):
    def __init__(self, script, port=0, rules=STRICT):
        super().__init__(script, port)
        self.rules = rules
        self.refusals = []
        """The error message of each refused request. Those requests are in `requests` too."""
        self._emulated = PROVIDERS[rules.like] if rules.like else Provider()
        self._requests_by_turn = defaultdict(list)
        self._preceding_signatures = defaultdict(list)

    def handle_request(self, request):
        super().handle_request(request)
        if error := next(self._find_errors(request), None):
            self.refusals.append(error)
            raise BadRequestError(error)

    def write(self, request, scripted, id_prefix):
        turn = super().write(request, self._emulated.adapt_turn(request, scripted), id_prefix)
        if request.dialect == "messages" and turn.thinking is not None:
            turn = replace(turn, signature=_compute_signature(request, len(request.messages), turn.thinking))
            self._preceding_signatures[turn.signature].append(_list_signatures(request.messages))
        turn = self._emulated.sign_turn(turn)
        self._requests_by_turn[self._get_turn_key(request, turn)].append(request)
        return turn

    def _find_errors(self, request):
        turns = {index: message for index, message in enumerate(request.messages) if message.role == "assistant"}
        own = [index for index, turn in turns.items() if self._get_turn_key(request, turn) in self._requests_by_turn]
        foreign = [turn for index, turn in turns.items() if index not in own]
        yield from find_format_errors(request)
        if self.rules.binds_thinking and request.dialect == "messages" and not _drops_unbound_thinking(request):
            yield from self._find_unbound_thinking(request)
        if self.rules.own_turns_only:
            yield from (f"an assistant turn that this provider did not write: {turn}" for turn in foreign)
        if self.rules.only_grows and request.tools and own:
            yield from self._find_prefix_changes(request, own[-1])
        yield from self._emulated.find_errors(request, foreign)

    def _find_unbound_thinking(self, request):
        for index, turn in enumerate(request.messages):
            if turn.thinking is None:
                continue
            error = f"messages.{index}: Invalid `signature` in `thinking` block"
            kept = _list_signatures(request.messages[:index])
            originals = self._preceding_signatures.get(turn.signature)
            if turn.signature != _compute_signature(request, index, turn.thinking):
                yield f"{error}: it is bound to a different conversation"
            elif kept and originals and not any(original[-len(kept) :] == kept for original in originals):
                yield f"{error}: an earlier thinking block was dropped from the middle, or restored"

    def _find_prefix_changes(self, request, index):
        current = _serialize_prefix(request, index)
        answered = self._requests_by_turn[self._get_turn_key(request, request.messages[index])]
        earlier = [
            _serialize_prefix(previous_request, len(previous_request.messages))
            for previous_request in answered
            if previous_request.tools.keys() == request.tools.keys()
        ]
        if earlier and current not in earlier:
            yield f"the request does not extend the one before it: {_describe_difference(earlier[-1], current)}"

    def _get_turn_key(self, request, turn):
        # Messages carries arguments as an object, so only their values and order can be kept.
        exact = self.rules.exact_serialization and request.dialect != "messages"
        calls = tuple((call.id, call.tool, call.text if exact else _normalize_json(call.text)) for call in turn.calls)
        # Many Chat harnesses drop reasoning, regardless of the proxy.
        thinking = None if request.dialect == "chat" else turn.thinking
        return turn.text, calls, tuple(call.freeform for call in turn.calls), thinking, turn.signature


def _normalize_json(text):
    try:
        return json.dumps(json.loads(text))
    except ValueError:
        return text


def _serialize_prefix(request, end):
    messages = [[message.role, canonicalize(list(message.wire))] for message in request.messages[:end]]
    return json.dumps([canonicalize(request.body.get("tools")), messages])


def _describe_difference(before, current):
    index = next(
        (index for index, pair in enumerate(zip(before, current, strict=False)) if pair[0] != pair[1]), len(current)
    )
    window = slice(max(index - 80, 0), index + 200)
    return f"...{before[window]}... became ...{current[window]}..."


def _compute_signature(request, end, thinking):
    """Hash `thinking` and its prefix, except key order, cache markers and earlier thinking blocks."""
    before = [
        [message.role, canonicalize([block for block in message.wire if block["type"] != "thinking"])]
        for message in request.messages[:end]
    ]
    covered = json.dumps([canonicalize(request.body.get("tools")), before, thinking], sort_keys=True)
    return hashlib.sha256(covered.encode()).hexdigest()


def _list_signatures(messages):
    return [message.signature for message in messages if message.thinking is not None]


def _drops_unbound_thinking(request):
    binding = (request.body.get("thinking") or {}).get("block_binding") or {}
    return binding.get("prefix_mismatch_behavior") == "drop_block"


class LoggingProvider(StrictProvider):
    def __init__(self, script, log, **options):
        super().__init__(script, **options)
        self._log = log

    def handle_request(self, request):
        refused = len(self.refusals)
        try:
            super().handle_request(request)
        finally:
            entry = {"path": request.path, "headers": dict(request.headers), "body": request.body}
            print(json.dumps(entry | {"refusals": self.refusals[refused:]}), file=self._log, flush=True)


async def _serve(provider):
    async with provider:
        print(provider.url, flush=True)
        await asyncio.Event().wait()


def _main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--log", type=Path, default=Path("/dev/stderr"))
    options = parser.parse_args()
    turns = json.loads(options.script.read_text())
    script = [
        ScriptedTurn(**scripted | {"calls": [ToolCall(**call) for call in scripted.get("calls", [])]})
        for scripted in turns
    ]
    with options.log.open("a") as log:
        asyncio.run(_serve(LoggingProvider(script, log, port=options.port)))


if __name__ == "__main__":
    _main()
