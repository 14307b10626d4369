"""Parses a shell script into a flat list of simple commands and operators, and rejects any other syntax."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Language, Node


class Command(NamedTuple):
    words: tuple[str, ...]
    """As written, with their quotes. Assignments and redirections are omitted."""
    has_redirect: bool = False
    has_inline_input: bool = False
    """Standard input is a here-document, a here-string or a pipe."""


Token = Command | str
"""A command, or one of `&&`, `|` and `;`."""

MAX_SCRIPT_BYTES = 256 * 1024
_MAX_PARSER_STEPS = 20_000
_STEPS_PER_PROGRESS_CALL = 100
_CHUNK_BYTES = 256
_STEPS_PER_CHUNK = 4

_OPERATORS = {"&&", "|", ";"}
_GROUPS = {"list", "pipeline"}
_COMMANDS = {"command", "declaration_command", "unset_command", "test_command"}
_ASSIGNMENTS = {"variable_assignment", "variable_assignments"}
_REDIRECT_TOKENS = {"file_redirect": ">", "herestring_redirect": "<<"}
_REDIRECTS = set(_REDIRECT_TOKENS)
# Under sh, `a &> file` runs `a` in the background.
_STATUS_DISCARDING_NODES = {"command_substitution", "process_substitution", "subshell", "&>", "&>>"}
_QUOTED = {"string", "raw_string", "ansi_c_string"}

# The grammar's scanner looks characters up in a table of 256, and a high code point crashes the process.
_TO_ASCII = bytes(range(128)) + b"?" * 128
_BLANKS = re.compile(rb"(?:[ \t]++(?:\\\n)*+)*+")
_CONTROL_BYTES = re.compile(rb"[\x00\r\x0b\x0c]")
_PLAIN_WORD = re.compile(rb"(?:[^\s;&|()`'\"\\]|\\[^\n])*+")
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_DELIMITER = re.compile(rb"(['\"]?)([\w.-]+)\1|\\([\w.-]+)")


class UnsupportedSyntaxError(Exception):
    """The script holds more than simple commands, `&&`, `|` and `;`, or bash might read it differently."""


class ScriptParser:
    """The grammar can take quadratic time, so a script and its nested scripts share one budget of parser steps."""

    def __init__(self) -> None:
        self._remaining_steps = _MAX_PARSER_STEPS

    def tokenize(self, script: str) -> list[Token]:
        source = script.encode(errors="replace") + b"\n"
        if len(source) > MAX_SCRIPT_BYTES or _CONTROL_BYTES.search(source):
            raise UnsupportedSyntaxError
        try:
            statements = self._parse(source).children
            return _attach_redirects(token for node in statements for token in (*_flatten(node, source), ";"))
        except RecursionError, ValueError:  # Too deep, cancelled, or a node ends at an unexpected offset.
            raise UnsupportedSyntaxError from None

    def _parse(self, source: bytes) -> Node:
        from tree_sitter import Parser

        source = source.translate(_TO_ASCII)

        def read(offset: int, _point: object) -> bytes:
            return b"" if self._consume_steps(_STEPS_PER_CHUNK) else source[offset : offset + _CHUNK_BYTES]

        def should_stop(_offset: int, has_error: bool) -> bool:
            return has_error or self._consume_steps(_STEPS_PER_PROGRESS_CALL)

        root = Parser(_load_grammar()).parse(read, progress_callback=should_stop).root_node
        # Count the steps since the last progress callback too.
        if root.has_error or self._consume_steps(_STEPS_PER_PROGRESS_CALL):
            raise UnsupportedSyntaxError
        return root

    def _consume_steps(self, steps: int) -> bool:
        """Returns True once the budget is exhausted."""
        self._remaining_steps -= steps
        return self._remaining_steps < 0


@cache
def _load_grammar() -> Language:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())


def _attach_redirects(tokens: Iterable[Token]) -> list[Token]:
    """Replaces each `>` and `<<` token with a flag on the command that precedes it."""
    attached: list[Token] = []
    for token in tokens:
        previous = attached[-1] if attached else None
        if isinstance(token, Command):
            attached.append(token._replace(has_inline_input=previous == "|"))
        elif token in _OPERATORS:
            attached.append(token)
        elif isinstance(previous, Command):
            attached[-1] = Command(previous.words, True, previous.has_inline_input or token == "<<")
        else:
            raise UnsupportedSyntaxError
    return attached


def _flatten(node: Node, source: bytes) -> Iterator[Token]:
    if node.type in _OPERATORS:
        yield node.type
    elif node.type in _GROUPS:
        for child in node.children:
            yield from _flatten(child, source)
    elif node.type == "redirected_statement":
        _check_gaps(node, source)
        yield from _flatten(node.children[0], source)
        for child in node.children[1:]:
            yield from _flatten_redirect(child, source)
    elif node.type in _COMMANDS | _ASSIGNMENTS:
        _check_words(node, source)
        yield Command(() if node.type in _ASSIGNMENTS else _get_words(node, source))
        yield from (_REDIRECT_TOKENS[child.type] for child in node.children if child.type in _REDIRECTS)
    elif node.type != "comment" or source[max(node.start_byte - 1, 0) : node.start_byte].strip():
        raise UnsupportedSyntaxError


def _get_words(command: Node, source: bytes) -> tuple[str, ...]:
    """The grammar splits some words in two, such as `'a'\\;b` and `$A/$B/c`."""
    words: list[bytes] = []
    previous = None
    for node in command.children:
        if previous and previous.end_byte == node.start_byte and node.type not in _REDIRECTS:
            if {previous.type, node.type} & (_ASSIGNMENTS | _REDIRECTS):
                raise UnsupportedSyntaxError
            words[-1] += _get_text(node, source)
        elif node.type not in _ASSIGNMENTS | _REDIRECTS:
            words.append(_get_text(node, source))
        previous = node
    return tuple(word.decode() for word in words)


def _flatten_redirect(node: Node, source: bytes) -> Iterator[Token]:
    if node.type in _REDIRECTS:
        _check_words(node, source)
        yield _REDIRECT_TOKENS[node.type]
    elif node.type == "heredoc_redirect":
        yield "<<"
        yield from _flatten_heredoc(node, source)
    else:
        yield from _flatten(node, source)


def _check_gaps(node: Node, source: bytes) -> None:
    """The grammar sometimes continues past a line break, and parses two commands as one."""
    for left, right in pairwise(node.children):
        gap = source[left.end_byte : right.start_byte]
        # The grammar omits the `-` of `python - <<E`. It only selects standard input.
        if not (_BLANKS.fullmatch(gap) or (gap == b" - " and right.type == "heredoc_redirect")):
            raise UnsupportedSyntaxError


def _check_words(node: Node, source: bytes, quoted: bool = False) -> None:
    if node.type in _STATUS_DISCARDING_NODES or (node.type == "file_redirect" and _includes_arguments(node)):
        raise UnsupportedSyntaxError
    if not node.children and node.type not in _QUOTED:
        text = _get_text(node, source)
        if _has_substitution(text) or (node.is_named and not quoted and not _PLAIN_WORD.fullmatch(text)):
            raise UnsupportedSyntaxError
    quoted = quoted or node.type in _QUOTED
    if not quoted:
        _check_gaps(node, source)
    for child in node.children:
        _check_words(child, source, quoted)


def _includes_arguments(redirect: Node) -> bool:
    """In `a > f b`, the grammar parses `b` as a second file."""
    closes = any(child.type in (">&-", "<&-") for child in redirect.children)
    return len(redirect.children_by_field_name("destination")) > (0 if closes else 1)


def _flatten_heredoc(node: Node, source: bytes) -> Iterator[Token]:
    """The grammar makes the rest of the line, as in `cat <<E | tail`, a child of the here-document."""
    parts = {child.type: child for child in node.children}
    if not {"heredoc_start", "heredoc_end"} <= parts.keys():
        raise UnsupportedSyntaxError
    _check_heredoc(parts["heredoc_start"], parts["heredoc_end"], "<<-" in parts, source)
    line_end = source.index(b"\n", parts["heredoc_start"].end_byte)
    for child in node.children:
        if child.type not in ("<<", "<<-", "heredoc_start", "heredoc_body", "heredoc_end"):
            if child.end_byte > line_end:
                raise UnsupportedSyntaxError
            yield from _flatten_redirect(child, source)


def _check_heredoc(start: Node, end: Node, strips_tabs: bool, source: bytes) -> None:
    """Bash must end the document where the grammar did, and run nothing inside it."""
    delimiter = _DELIMITER.fullmatch(_get_text(start, source))
    body = source[source.index(b"\n", start.end_byte) + 1 : source.index(b"\n", end.start_byte)]
    *lines, last = [line.lstrip(b"\t") if strips_tabs else line for line in body.split(b"\n")]
    if delimiter is None or last != (delimiter[2] or delimiter[3]) or last in lines:
        raise UnsupportedSyntaxError
    if delimiter[0] == last and (_has_substitution(body) or b"\\\n" in body):
        raise UnsupportedSyntaxError


def _has_substitution(text: bytes) -> bool:
    unescaped = _ESCAPE.sub(b"", text)
    return b"`" in unescaped or b"$(" in unescaped.replace(b"$((", b"")


def _get_text(node: Node, source: bytes) -> bytes:
    return source[node.start_byte : node.end_byte]
