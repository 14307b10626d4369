"""The values of the `{task}` placeholder."""

from collections.abc import Sequence

from proxy.runs.rules.gate import Reason, format_paths, get_candidate_mark
from proxy.runs.rules.spec import RunSpec

_MAX_APPENDED_CHARACTERS = 12_000


def build_work_prompt(spec: RunSpec, reasons: Sequence[Reason], has_previous_changes: bool) -> str:
    parts = [spec.task, *_format_requirements(spec)]
    if has_previous_changes:
        parts.append("An earlier attempt worked on this. Its changes inside the allowed paths are already in place.")
    if reasons:
        reason_list = "\n".join(f"- {reason.code}: {reason.detail}" for reason in reasons)
        parts.append(f"The last result was refused for these reasons:\n{reason_list[:_MAX_APPENDED_CHARACTERS]}")
    return "\n\n".join(parts)


def build_review_prompt(spec: RunSpec, candidate_digest: str, changed_paths: Sequence[str]) -> str:
    parts = [
        "Review the work in this directory. Do not change any file. The task was:",
        spec.task,
        *_format_requirements(spec),
        f"Changed files: {format_paths(changed_paths)[:_MAX_APPENDED_CHARACTERS] or 'none'}",
        "End your reply with one line for each requirement, where N is its number and WORD is pass or fail:\n"
        f"VERDICT {get_candidate_mark(candidate_digest)} N WORD: the reason",
    ]
    return "\n\n".join(parts)


def _format_requirements(spec: RunSpec) -> list[str]:
    lines = [f"{number}. {text}" for number, text in enumerate(spec.requirements, 1)]
    return ["\n".join(["Requirements:", *lines])] if lines else []
