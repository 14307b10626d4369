import os
import venv

import pytest

from tests.support.runs import get_reason_codes, read_files, write_files

BREAK_MODULE = "echo 'broken(' > src/calc.py"
FINDER = """MAPPING: dict[str, str] = {{'calc': '{}/calc'}}
import os, sys
sys.path.append(os.path.dirname(MAPPING['calc']))
"""


@pytest.fixture(params=["state", "Application Support"])
def settings(request, settings, tmp_path):
    return settings.model_copy(update={"state_dir": tmp_path / request.param})


def create_environment(project, prefix, with_finder=False):
    """Create an environment with the project as an editable install, and a script `check` that imports it."""
    write_files(project, {"src/calc.py": ""})
    venv.create(prefix, symlinks=True)
    finder = {"calc.pth": "import __editable___calc\n", "__editable___calc.py": FINDER.format(project / "src")}
    write_files(next(prefix.glob("lib/*/site-packages")), finder if with_finder else {"calc.pth": f"{project}/src\n"})
    script = f"#!{prefix}/bin/python -B\nimport calc, sys\nopen(sys.prefix + '/installed', 'w')\n"
    write_files(prefix, {"bin/check": script})
    (prefix / "bin/check").chmod(0o755)


@pytest.mark.parametrize("with_finder", [False, True])
@pytest.mark.parametrize("prefix", ["project/.venv", "external"])
async def test_an_editable_install_tests_the_candidate(runner, task, monkeypatch, prefix, with_finder):
    create_environment(task.project, task.directory / prefix, with_finder)
    monkeypatch.setenv("PATH", f"{task.directory / prefix}/bin:{os.defpath}")
    run = await runner.run(BREAK_MODULE, accept=[["check"]])
    assert get_reason_codes(run) == ["command-failed"] and "SyntaxError" in run.reasons[0].detail


async def test_an_environment_in_the_project_is_neither_written_to_nor_part_of_the_candidate(runner, task):
    create_environment(task.project, task.project / ".venv")
    run = await runner.run(
        ".venv/bin/check && echo 'x = 1' > src/calc.py", accept=[[".venv/bin/check"]], integrate=True
    )
    assert (run.state, run.candidate.changes) == ("integrated", 1)
    assert not (task.project / ".venv/installed").exists()


async def test_a_linked_environment_is_not_modified(runner, task):
    create_environment(task.project, task.directory / "external")
    (task.project / ".venv").symlink_to(task.directory / "external")
    assert get_reason_codes(await runner.run(BREAK_MODULE, accept=[[".venv/bin/check"]])) == ["command-failed"]
    assert read_files(next(task.directory.glob("external/lib/*/site-packages"))) == {
        "calc.pth": f"{task.project}/src\n"
    }
