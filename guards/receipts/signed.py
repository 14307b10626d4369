"""Signed receipts: the line that the shell wrapper appends to a command's output."""

import hmac
import re

from guards.history.entries import Result

MARK = b"HARNESSMM_RECEIPT"

_NAME = MARK.decode()
# A harness may have escaped the output as XML, or as JSON once or twice.
_LINE_BREAKS = ("\r\n", "\n", r"\\r\\n", r"\\n", r"\r\n", r"\n", "&#10;", "&#xA;")
_FIELDS = r"(?P<code>[0-9]{1,3}) (?P<time>[0-9]{1,12}) (?P<nonce>[0-9a-f]{24}) (?P<signature>[0-9a-f]{64})"
_LINE = re.compile(
    rf"(?P<less><|&lt;|\\\\?u003[cC]){_NAME}(?P<greater>>|&gt;|\\\\?u003[eE]){_FIELDS}"
    rf"(?P=less)\\{{0,3}}/{_NAME}(?P=greater)(?: (?P<break>{'|'.join(map(re.escape, _LINE_BREAKS))}))?"
)


def extract_output(text: str) -> str:
    """Returns `text` without each wrapper line and the line breaks that the wrapper wrote around it."""
    segments, position = [], 0
    for line in _find_lines(text):
        before = text[position : line.start()]
        segments.append(before.removesuffix(line["break"]) if line["break"] else _trim_line_breaks(before))
        position = line.end()
    return "".join([*segments, text[position:]])


def _trim_line_breaks(output: str) -> str:
    """The harness trimmed the wrapper's last line break, so it would have trimmed the command's too."""
    line_break = next(filter(output.endswith, _LINE_BREAKS), "")
    return output.removesuffix(line_break).removesuffix(line_break)


def strip_receipt_lines(text: str) -> str:
    """The text that is sent upstream. Some providers refuse an empty text, so it is replaced by a placeholder."""
    return extract_output(text) or (text and "(no output)")


class SigningKey:
    """The key of one `foregone exec`, and the call in whose result each nonce first occurred."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._call_ids_by_nonce: dict[str, str] = {}

    def register_nonces(self, result: Result) -> None:
        """Assigns each nonce in `result` to its call, unless an earlier call has it."""
        for line in _find_lines(result.text):
            self._call_ids_by_nonce.setdefault(line["nonce"], result.call_id)

    def verify_exit_code(self, command: str, result: Result) -> int | None:
        """None unless `result` contains exactly one line that is signed for `command` and has no other call's nonce."""
        self.register_nonces(result)
        digest = hmac.new(self._key, command.encode(errors="replace") + b"\0", "sha256")
        own_lines = [
            line for line in _find_lines(result.text) if self._call_ids_by_nonce[line["nonce"]] == result.call_id
        ]
        codes = [int(line["code"]) for line in own_lines if _is_signed(line, digest.copy())]
        return codes[0] if len(codes) == 1 else None


def _find_lines(text: str) -> list[re.Match[str]]:
    return list(_LINE.finditer(text)) if _NAME in text else []


def _is_signed(line: re.Match[str], digest: hmac.HMAC) -> bool:
    digest.update(" ".join(line.group("code", "time", "nonce")).encode())
    return hmac.compare_digest(digest.hexdigest(), line["signature"])
