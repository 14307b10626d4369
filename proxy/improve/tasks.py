"""Task files (JSON Lines of `{id, task, project, accept}`): reading, validation and conversion from HumanEval."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from guards import fast_json
from ledger.keys import Keys
from proxy.attempts.credentials import check_no_secrets
from proxy.attempts.models import AgentSpec, Argument, Argv
from proxy.attempts.processes import check_program
from proxy.attempts.trees import check_project
from proxy.improve.rules.candidates import MAX_PROPOSAL
from proxy.improve.spec import RelativePath, StrictSpecModel
from proxy.state.settings import Settings, format_validation_error
from proxy.system.errors import UsageError
from proxy.system.paths import JSON_LINES_HINT, open_text, require_directory

MAX_TASKS = 10_000
MAX_LINE_LENGTH = 16 << 20
_MAX_ARGUMENT_BYTES = 100_000
# The tests call helpers of the prompt, so they run in the solution's namespace. SystemExit counts as a failure.
_HUMANEVAL_CHECK = """import runpy
import sys

try:
    names = runpy.run_path("solution.py")
    exec(compile({test!r}, "tests", "exec"), names)
    names["check"](names[{entry_point!r}])
except SystemExit:
    sys.exit("the solution exited before the tests had ended")
"""


def _validate_argument_size(text: str) -> str:
    if not text.strip() or len(text.encode()) > _MAX_ARGUMENT_BYTES:
        raise ValueError(f"must contain 1 to {_MAX_ARGUMENT_BYTES:,} bytes of text")
    return text


class Task(StrictSpecModel):
    id: str = Field(min_length=1, max_length=200, coerce_numbers_to_str=True)
    task: Annotated[Argument, AfterValidator(_validate_argument_size)]
    project: RelativePath
    accept: list[Argv] = Field(min_length=1)
    hidden: RelativePath | None = None
    """A directory whose files are added to the project copy only after the agent has exited."""

    def compute_digest(self, keys: Keys) -> str:
        """Hash only `id` and `task`, so that changing paths or checks does not reset the task's part or use count."""
        return keys.compute_digest("task", f"{self.id}\0{self.task}".encode())


def iter_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while line := file.readline(MAX_LINE_LENGTH):
            if len(line) == MAX_LINE_LENGTH:
                raise UsageError(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters")
            yield line


def read_candidate_file(path: Path) -> str:
    """Read at most one character more than MAX_PROPOSAL, so that the parser rejects an oversized file."""
    with open_text(path) as file:
        return file.read(MAX_PROPOSAL + 1)


def read_rows[M: BaseModel](path: Path, model: type[M], key: str) -> list[M]:
    """Parse one `model` per line. The field `key` must be unique."""
    rows: dict[str, M] = {}
    for line_number, line in enumerate(iter_lines(path), 1):
        if not line.strip():
            continue
        try:
            row = model.model_validate_json(line.rstrip(), context=path)
        except ValidationError as error:
            is_not_object = error.errors()[0]["type"] in ("json_invalid", "model_type")
            hint = f"{JSON_LINES_HINT}. " if is_not_object else ""
            raise UsageError(f"{path}, line {line_number}: {hint}{format_validation_error(error)}") from None
        if rows.setdefault(getattr(row, key), row) is not row:
            raise UsageError(f"{path}, line {line_number}: the {key} {getattr(row, key)!r} is used twice")
        if len(rows) > MAX_TASKS:
            raise UsageError(f"{path} has over {MAX_TASKS:,} tasks")
    if not rows:
        raise UsageError(f"{path} contains no tasks")
    return list(rows.values())


def read_tasks(path: Path, agents: Sequence[AgentSpec], settings: Settings) -> list[Task]:
    """Read and validate the tasks, so that one that cannot run is rejected before any attempt."""
    tasks, checked_projects = read_rows(path, Task, "id"), set()
    projects = {task.project for task in tasks}
    for task in tasks:
        try:
            if task.project not in checked_projects:
                checked_projects.add(task.project)
                check_project(task.project, settings.state_dir)
                check_no_secrets(task.project, settings)
            _check_task(task, agents, projects)
        except UsageError as error:
            raise UsageError(f"{path}, task {task.id!r}: {error}") from None
    return tasks


def _check_task(task: Task, agents: Sequence[AgentSpec], projects: set[Path]) -> None:
    if task.hidden:
        require_directory("hidden", task.hidden)
    if task.hidden and (enclosing := projects & {task.hidden, *task.hidden.parents}):
        raise UsageError(
            f"hidden: {task.hidden} is inside the project {min(enclosing)}; move it out of the agent's view"
        )
    for spec in agents:
        check_program(spec.agent, task.project, spec)
    # Skip relative paths: the program may be a hidden file, or one that the agent must create.
    for command in (command for command in task.accept if "/" not in command[0] or command[0].startswith("/")):
        check_program(command, task.project, agents[0])


class HumanEvalProblem(BaseModel):
    task_id: str = Field(min_length=1, max_length=200, coerce_numbers_to_str=True)
    prompt: str
    entry_point: str = Field(pattern=r"^\w+$")
    test: str


def convert_humaneval(source: Path, directory: Path) -> tuple[Path, int]:
    """Write one project and one hidden test per problem, without solutions. Return the task file and task count."""
    problems, task_file = read_rows(source, HumanEvalProblem, "task_id"), directory / "tasks.jsonl"
    try:
        if directory.exists() and any(directory.iterdir()):
            raise UsageError(f"{directory} is not empty")
        lines = [
            fast_json.dumps(_write_problem(problem, directory, f"{index:04}")) + b"\n"
            for index, problem in enumerate(problems)
        ]
        task_file.write_bytes(b"".join(lines))
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    return task_file, len(problems)


def _write_problem(problem: HumanEvalProblem, directory: Path, name: str) -> dict[str, object]:
    check = _HUMANEVAL_CHECK.format(test=problem.test, entry_point=problem.entry_point)
    for path, text in {f"projects/{name}/solution.py": problem.prompt, f"hidden/{name}/check.py": check}.items():
        (directory / path).parent.mkdir(parents=True)
        (directory / path).write_text(text, encoding="utf-8")
    return {
        "id": problem.task_id,
        "task": f"Complete the function `{problem.entry_point}` in solution.py as its docstring describes.",
        "project": f"projects/{name}",
        "hidden": f"hidden/{name}",
        "accept": [["python3", "-I", "check.py"]],
    }
