"""The rules for one harness. Each profile is a TOML file with this schema."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal, Self

from pydantic import Field, model_validator

from guards import exact_json
from guards.history.entries import Arguments, Call, Message, Part, Result
from guards.history.tools import Tool
from guards.receipts import shell
from guards.receipts.receipt import Outcome, Receipt, mark_unknown
from guards.receipts.signed import SigningKey, extract_output
from guards.receipts.tool_rules import UNKNOWN_FORM, Pattern, Section, ToolRules

_MAX_REMINDERS = 32
_LISTING_ENTRIES = re.compile(r"(?:\n?\n- [^\n]*+|\n[\w.:-]++(?=\n|\Z))*+")
_COMMAND_ARGUMENTS = {"command", "commands", "cmd", "script"}
# The non-text parts of a result that carry no status, in any dialect.
_ATTACHMENT_TYPES = (
    *("image", "document", "search_result", "tool_reference"),
    *("image_url", "input_audio", "file", "input_image", "input_file"),
)


class HarnessMatcher(Section):
    """One way to recognise a harness. Every condition that is set must hold."""

    headers: dict[str, str] = Field(default_factory=dict)
    tools: tuple[str, ...] = ()
    other_tools: bool = True
    opening: str | None = None

    @model_validator(mode="after")
    def _require_condition(self) -> Self:
        if not (self.headers or self.tools or self.opening):
            raise ValueError("give headers, tools or opening")
        return self

    def matches(self, headers: Mapping[str, str], tools: Mapping[str, Tool], opening: Callable[[], str]) -> bool:
        if not self.other_tools and len(tools) > len(self.tools):
            return False
        for name, prefix in self.headers.items():
            value = headers.get(name.lower())
            if value is None or not value.startswith(prefix):
                return False
        return all(name in tools for name in self.tools) and (self.opening is None or self.opening in opening())


class Reminders(Section):
    """Distinguishes the messages that a harness inserts by itself from a user's messages."""

    harmless: tuple[Pattern, ...] = ()
    listings: tuple[Pattern, ...] = ()
    """Headings of lists of tools, agents or skills. They end no plan, but the model needs them, so none is trimmed."""
    tag: str | None = None
    """The element in which the harness wraps reminders, and appends them to a result's own text."""
    interruptions: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _require_literal_ends(self) -> Self:
        if not all(pattern.literals[0] and pattern.literals[-1] for pattern in self.harmless + self.listings):
            raise ValueError("a pattern in harmless or listings must begin and end with literal text")
        return self

    def is_reminder_text(self, text: str, allow_listings: bool = True) -> bool:
        """Whether `text` is one or more listed reminders and nothing else."""
        if self._has_interruption_text(text):
            return False
        segments = text.replace(f"</{self.tag}>", f"<{self.tag}>").split(f"<{self.tag}>") if self.tag else [text]
        segments = [segment for segment in segments if segment.strip()]
        return 0 < len(segments) <= _MAX_REMINDERS and all(self._matches(each, allow_listings) for each in segments)

    def has_message(self, result: str, allow_listings: bool) -> bool:
        """Whether `result` contains anything but the tool's output and listed reminders."""
        start = result.find(f"<{self.tag}>") if self.tag else -1
        has_unlisted_text = start >= 0 and not self.is_reminder_text(result[start:], allow_listings)
        return has_unlisted_text or self._has_interruption_text(result)

    def strip_trailing_reminders(self, result: str) -> str:
        """Returns `result` without the reminders at its end."""
        for _ in range(_MAX_REMINDERS if self.tag else 0):
            output, opening_tag, reminder = result.rpartition(f"<{self.tag}>")
            _, closing_tag, suffix = reminder.partition(f"</{self.tag}>")
            if not (opening_tag and closing_tag) or suffix.strip():
                break
            result = output.removesuffix("\n").removesuffix("\n")
        return result

    def _has_interruption_text(self, text: str) -> bool:
        return any(interruption in text for interruption in self.interruptions)

    def _matches(self, text: str, allow_listings: bool) -> bool:
        for _ in range(_MAX_REMINDERS):
            text = text.lstrip()
            remainders = [rest for pattern in self.harmless if (rest := pattern.strip_prefix(text)) is not None]
            for heading in self.listings if allow_listings else ():
                if (rest := heading.strip_prefix(text)) is not None and (entries := _LISTING_ENTRIES.match(rest)):
                    remainders.append(rest[entries.end() :])
            if not remainders:
                break
            text = min(remainders, key=len)
        return not text.strip()


class Setup(Section):
    """What `foregone setup` prints."""

    steps: str = ""
    start: str = ""
    limits: tuple[str, ...] = ()


class Profile(Section):
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$")
    title: str = ""
    usage: Literal["zero", "none", "context"] = "zero"
    read_before_edit: bool = False
    shell_options: frozenset[shell.ShellOption] = frozenset()
    """The options that the harness's shell obeys when a command sets them."""
    code_mode_tools: tuple[str, ...] = ()
    recognise: tuple[HarnessMatcher, ...] = ()
    tools: tuple[ToolRules, ...] = Field(min_length=1)
    reminders: Reminders = Reminders.model_construct()
    setup: Setup = Setup.model_construct()

    @cached_property
    def planning_tools(self) -> tuple[str, ...] | None:
        """The shell, edit and write tools. None means every function tool."""
        planning = [rules for rules in self.tools if rules.kind != "other"]
        if not all(rules.names for rules in planning):
            return None
        return tuple(name for rules in planning for name in rules.names)

    def matches_request(
        self, headers: Mapping[str, str], tools: Mapping[str, Tool], opening: Callable[[], str]
    ) -> bool:
        return any(matcher.matches(headers, tools, opening) for matcher in self.recognise)

    def is_code_mode(self, tools: Mapping[str, Tool]) -> bool:
        return any(name in tools and tools[name].schema is None for name in self.code_mode_tools)

    def has_same_arguments(self, tool: str, sent: Arguments, echoed: Arguments) -> bool:
        rules = self._find_rules(tool, sent)
        if rules and isinstance(sent, dict) and isinstance(echoed, dict):
            return rules.rewrites.matches(sent, echoed)
        return exact_json.is_equal(sent, echoed)

    def is_reminder(self, message: Message) -> bool:
        texts = [part for part in message.parts if isinstance(part, str)]
        # The blank line keeps a later part from matching as an entry of a listing.
        return len(texts) == len(message.parts) and self.reminders.is_reminder_text("\n\n".join(texts))

    def is_interrupted(self, result: Result) -> bool:
        return self.reminders.has_message(result.text, allow_listings=True)

    def can_trim(self, result: Result) -> bool:
        """False if `result` contains a user's message or a listing, which a stub would drop."""
        return not self.reminders.has_message(result.text, allow_listings=False)

    def read(self, call: Call, result: Result, tool: Tool | None, key: SigningKey | None = None) -> Receipt:
        """The receipt that a decision uses. `tool` is None if the request does not offer it."""
        receipt, arguments = apply_result_status(self.read_reported(call, result, key), result), call.arguments
        if tool is None or tool.validate_arguments(arguments):
            return replace(mark_unknown(receipt, "invalid-call"), looks_failed=True)
        rules = self._find_rules(call.tool, arguments)
        if rules and rules.kind == "shell":
            commands = rules.get_commands(arguments)
            if not (commands and all(shell.preserves_exit_status(each, self.shell_options) for each in commands)):
                receipt = mark_unknown(receipt, "masked-status")
        if receipt.outcome is Outcome.UNKNOWN and _is_command(rules, arguments):
            return replace(receipt, looks_failed=True)
        return receipt

    def read_reported(self, call: Call, result: Result, key: SigningKey | None = None) -> Receipt:
        """What the result's text and error flag report, before the rules on status fields, schemas and masking.

        Stubs quote this receipt to the provider, so it must not change for a given result.
        """
        arguments = call.arguments
        rules = self._find_rules(call.tool, arguments)
        text = extract_output(self.reminders.strip_trailing_reminders(result.text))
        if rules is None:
            return replace(UNKNOWN_FORM, stdout=text, doubt="no-status", looks_failed=bool(result.is_error))
        receipt = rules.read(arguments, text, result.is_error)
        if rules.signed and receipt.outcome is Outcome.UNKNOWN:
            receipt = _apply_signed_line(receipt, rules.get_commands(arguments), result, key)
        if result.is_error and receipt.outcome in (Outcome.OK, Outcome.UNKNOWN):
            receipt = Receipt(Outcome.FAILED, None, receipt.stdout, receipt.stderr, receipt.complete)
        if rules.kind == "shell" and receipt.outcome is Outcome.OK:
            receipt = replace(receipt, exit_code=0)
        return rules.apply_argument_flags(arguments, receipt)

    def _find_rules(self, tool: str, arguments: Arguments) -> ToolRules | None:
        return next((rules for rules in self.tools if rules.applies_to(tool, arguments)), None)


def apply_result_status(receipt: Receipt, result: Result) -> Receipt:
    """Overrides `receipt` with the dialect's status field. An unknown status or part type is never a success."""
    if result.status == "failed":
        exit_code = receipt.exit_code if receipt.outcome is Outcome.FAILED else None
        receipt = Receipt(Outcome.FAILED, exit_code, receipt.stdout, receipt.stderr, receipt.complete, receipt.source)
    elif result.status in ("running", "in_progress"):
        return Receipt(Outcome.RUNNING, None, receipt.stdout, receipt.stderr, complete=False)
    elif result.status not in (None, "completed"):
        return replace(receipt, outcome=Outcome.UNKNOWN, exit_code=None, doubt="unknown-status", looks_failed=True)
    if not all(map(_is_known_part, result.parts)):
        return replace(mark_unknown(receipt, "unknown-form"), looks_failed=True)
    return receipt


def _is_known_part(part: Part) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and part.get("type") in _ATTACHMENT_TYPES)


def _is_command(rules: ToolRules | None, arguments: Arguments) -> bool:
    """A tool that the profile does not list is recognised by the names of its arguments."""
    if rules:
        return rules.kind == "shell" or rules.reports_command
    return isinstance(arguments, dict) and not _COMMAND_ARGUMENTS.isdisjoint(arguments)


def _apply_signed_line(receipt: Receipt, commands: list[str], result: Result, key: SigningKey | None) -> Receipt:
    exit_code = key.verify_exit_code(commands[0], result) if key and len(commands) == 1 else None
    if exit_code is None:
        # Under `exec`, a command without its line was refused, killed or truncated.
        return replace(receipt, doubt="unsigned", looks_failed=key is not None)
    outcome = Outcome.FAILED if exit_code else Outcome.OK
    return replace(receipt, outcome=outcome, exit_code=exit_code, source="signed", doubt=None)
