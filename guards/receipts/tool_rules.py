"""A profile's rules for one tool: the forms of its results, and how the harness rewrites its arguments."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from guards import exact_json
from guards.exact_json import Json
from guards.history.entries import Arguments
from guards.receipts import shell
from guards.receipts.receipt import Outcome, Receipt, mark_unknown
from guards.receipts.template import Captures, Template

_LEADING_CD = re.compile(r"cd /[\w./@+-]*+ && ")


class Section(BaseModel):
    """A table of a profile's TOML file."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def _parse_field_pattern(source: object) -> Template | bool:
    return source if isinstance(source, bool) else Template.parse(source)


Pattern = Annotated[Template, PlainValidator(Template.parse)]
FieldPattern = Annotated[Template | bool, PlainValidator(_parse_field_pattern)]

UNKNOWN_FORM = Receipt(Outcome.UNKNOWN, doubt="unknown-form", complete=False)


class ResultForm(Section):
    """One format of a result. Every condition that is set must hold."""

    text: Pattern | None = None
    fields: dict[str, FieldPattern] | None = None
    is_error: bool | None = None
    outcome: Outcome | None = None
    """If omitted, it is derived from `{code}`."""
    cut: bool = False

    @model_validator(mode="after")
    def _validate_outcome(self) -> Self:
        if self.text and self.fields:
            raise ValueError("give text or fields, not both")
        patterns = [self.text, *(self.fields or {}).values()]
        has_code = any(isinstance(pattern, Template) and "code" in pattern.placeholders for pattern in patterns)
        if has_code == (self.outcome is not None):
            raise ValueError("give either an outcome or a pattern with {code}")
        return self

    def read(self, text: str, decoded: Any, is_error: bool | None, command: str) -> Receipt | None:
        if self.is_error is not None and self.is_error is not is_error:
            return None
        matched = self._match(text, decoded, command)
        if matched is None:
            return None
        code = int(matched["code"]) if "code" in matched else None
        outcome = self.outcome or (Outcome.OK if code == 0 else Outcome.FAILED)
        return Receipt(
            outcome,
            exit_code=code,
            stdout=matched.get("output", text),
            stderr=matched.get("stderr"),
            complete=not self.cut,
            doubt="no-status" if outcome is Outcome.UNKNOWN else None,
        )

    def _match(self, text: str, decoded: Any, command: str) -> Captures | None:
        if self.fields is None:
            return self.text.match(text, command) if self.text else {}
        if not isinstance(decoded, dict):
            return None
        captures: Captures = {}
        for name, expected in self.fields.items():
            matched = _match_field(expected, decoded.get(name), command)
            if matched is None:
                return None
            captures |= matched
        return captures


def _match_field(expected: Template | bool, value: Any, command: str) -> Captures | None:
    if isinstance(expected, bool):
        return {} if value is expected else None
    if expected.placeholders == ("text",) and not any(expected.literals):
        return None if value is None else {}
    return expected.match(str(value), command) if type(value) in (str, int) else None


def _read_entries(
    forms: tuple[ResultForm, ...], text: str, is_error: bool | None, commands: list[str]
) -> list[Receipt]:
    """One receipt, or one for each entry where the result is a JSON list."""
    decoded = _decode_json(text) if any(form.fields for form in forms) else None
    is_batch = isinstance(decoded, list) and len(commands) in (0, len(decoded))
    entries = decoded if is_batch and decoded else [decoded]
    if len(commands) > len(entries):
        entries = [None]
    command = commands[0] if len(commands) == 1 else ""
    return [_read_first_match(forms, text if len(entries) == 1 else "", entry, is_error, command) for entry in entries]


def _read_first_match(
    forms: tuple[ResultForm, ...], text: str, decoded: Any, is_error: bool | None, command: str
) -> Receipt:
    receipts = (form.read(text, decoded, is_error, command) for form in forms)
    return next(filter(None, receipts), None) or replace(UNKNOWN_FORM, stdout=text)


def _decode_json(text: str) -> Any:
    try:
        return exact_json.loads(text)
    except exact_json.InvalidJson:
        return None


def _combine_receipts(receipts: list[Receipt]) -> Receipt:
    """A batch is ok only if every entry is. A failed batch has no single exit code."""
    if len(receipts) == 1:
        return receipts[0]
    least_successful = max(receipts, key=lambda receipt: (receipt.blocks_siblings, receipt.outcome is not Outcome.OK))
    errors = [receipt.stderr for receipt in receipts if receipt.stderr is not None]
    return replace(
        least_successful,
        exit_code=least_successful.exit_code if least_successful.outcome is Outcome.OK else None,
        stdout="".join(receipt.stdout for receipt in receipts),
        stderr="".join(errors) if len(errors) == len(receipts) else None,
        complete=all(receipt.complete for receipt in receipts),
    )


class Rewrites(Section):
    """Changes that a harness makes to a call before it echoes it. Each works in one direction only."""

    defaults: dict[str, Any] = Field(default_factory=dict)
    trims_lines: tuple[str, ...] = ()
    strips_cd: tuple[str, ...] = ()

    def matches(self, sent: Json, echoed: Json) -> bool:
        sent, echoed = self.defaults | sent, self.defaults | echoed
        return sent.keys() == echoed.keys() and all(
            self._matches_argument(name, sent[name], echoed[name]) for name in sent
        )

    def _matches_argument(self, name: str, sent: Any, echoed: Any) -> bool:
        if exact_json.is_equal(sent, echoed):
            return True
        if not isinstance(sent, str):
            return False
        if name in self.strips_cd and (cd := _LEADING_CD.match(sent)):
            return bool(echoed == sent[cd.end() :])
        return name in self.trims_lines and echoed == "\n".join(map(_trim_line, sent.split("\n")))


def _trim_line(line: str) -> str:
    return line.rstrip() + "\r" if line.endswith("\r") else line.rstrip()


class ToolRules(Section):
    names: tuple[str, ...] = ()
    """If empty, the rules cover any tool, or for a shell any tool that has its `command` argument."""
    kind: Literal["shell", "edit", "other"]
    command: str = "command"
    background: tuple[str, ...] = ()
    continues: tuple[str, ...] = ()
    """Arguments that address an earlier command, whose status may be masked."""
    reports_command: bool = False
    """The tool is not a shell, but returns the status of a command, such as that of a background job."""
    signed: bool = False
    results: tuple[ResultForm, ...] = ()
    empty: tuple[str, ...] = ()
    cut_marks: tuple[str, ...] = ()
    stderr_mark: str | None = None
    hides_failure_of: tuple[str, ...] = ()
    rewrites: Rewrites = Rewrites.model_construct()

    @model_validator(mode="after")
    def _validate_results(self) -> Self:
        if self.signed and self.kind != "shell":
            raise ValueError("only a shell can be signed")
        if not (self.results or self.signed):
            raise ValueError("give results, or signed = true")
        return self

    def applies_to(self, tool: str, arguments: Arguments) -> bool:
        if self.names:
            return tool in self.names
        return self.kind != "shell" or (isinstance(arguments, dict) and self.command in arguments)

    def get_commands(self, arguments: Arguments) -> list[str]:
        """The scripts that a shell call runs; none if its argument holds anything else."""
        if self.kind != "shell":
            return []
        value = arguments.get(self.command) if isinstance(arguments, dict) else arguments
        scripts = value if isinstance(value, list) and self.names else [value]
        texts = [script for script in scripts if isinstance(script, str)]
        return texts if texts == scripts else []

    def read(self, arguments: Arguments, text: str, is_error: bool | None) -> Receipt:
        """The receipt according to the first result form that matches."""
        commands = self.get_commands(arguments)
        receipt = _combine_receipts(
            [self._normalize_output(entry) for entry in _read_entries(self.results, text, is_error, commands)]
        )
        if receipt.outcome is Outcome.UNKNOWN and self.kind != "other" and not self.signed:
            return replace(receipt, looks_failed=True)
        if receipt.outcome is Outcome.OK and any(
            shell.may_end_with(command, self.hides_failure_of) for command in commands
        ):
            return mark_unknown(receipt, "hidden-status")
        return receipt

    def apply_argument_flags(self, arguments: Arguments, receipt: Receipt) -> Receipt:
        """Some arguments mean that the status is not that of the command."""
        flags = {name for name, value in arguments.items() if value} if isinstance(arguments, dict) else set()
        if flags.intersection(self.background) and not receipt.blocks_siblings:
            return replace(receipt, outcome=Outcome.RUNNING, exit_code=None, doubt=None)
        return mark_unknown(receipt, "masked-status") if flags.intersection(self.continues) else receipt

    def _normalize_output(self, receipt: Receipt) -> Receipt:
        output = "" if receipt.stdout in self.empty else receipt.stdout
        complete = receipt.complete and not any(mark in receipt.stdout for mark in self.cut_marks)
        if self.stderr_mark is None:
            return replace(receipt, stdout=output, complete=complete)
        # Output can print the mark too, so only what precedes it is certainly stdout, which may be incomplete.
        stdout, mark, _ = output.partition(self.stderr_mark)
        return replace(receipt, stdout=stdout, stderr=None if mark else "", complete=complete and not mark)
