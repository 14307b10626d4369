"""Permission errors, tested with an unprivileged effective UID."""

import os
import tempfile
from pathlib import Path

import pytest

from proxy.attempts.trees import build_manifest, check_project
from proxy.runs.rules.changes import diff_manifests
from proxy.runs.write_back import WriteBack
from proxy.state.settings import Settings
from proxy.state.stores import require_secret, require_store
from proxy.system.errors import UsageError
from tests.support.runs import read_files, write_files

UNPRIVILEGED_UID = 65534


@pytest.fixture
def project():
    original_uid = os.geteuid()
    os.seteuid(original_uid or UNPRIVILEGED_UID)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:
            yield write_files(Path(directory, "project"), {"app/src/a": "old"})
    finally:
        os.seteuid(original_uid)


@pytest.mark.parametrize("path", ["app/src", "app/src/a"])
def test_an_unreadable_path_is_reported_before_a_run_starts(project, path):
    (project / path).chmod(0)
    with pytest.raises(UsageError, match=f"read {project}/{path}$"):
        check_project(project)


def test_an_unwritable_path_is_reported(project):
    files = write_files(project.parent / "files", {"app/src/a": "new"})
    (project / "app/src").chmod(0o555)
    write_back = WriteBack(project, project.parent / "write-back")
    with pytest.raises(PermissionError, match=f"{project}/app/src/a"):
        write_back.write_changes(files, diff_manifests(build_manifest(project), build_manifest(files)))
    write_back.roll_back()
    assert read_files(project) == {"app/src/a": "old"}


def test_an_unreadable_journal_is_not_treated_as_empty(project):
    files, directory = write_files(project.parent / "files", {"app/src/a": "new"}), project.parent / "write-back"
    write_back = WriteBack(project, directory)
    write_back.write_changes(files, diff_manifests(build_manifest(project), build_manifest(files)))
    directory.chmod(0)
    with pytest.raises(PermissionError):
        write_back.find_late_edits()


@pytest.mark.parametrize("require", [require_store, require_secret])
def test_an_unreadable_state_directory_is_not_reported_as_empty(project, require):
    project.chmod(0)
    with pytest.raises(UsageError, match=f"state directory {project}: Permission denied"):
        require(Settings(state_dir=project))


def test_an_inaccessible_project_is_not_reported_as_missing(project):
    project.chmod(0)
    with pytest.raises(UsageError, match=f"cannot read {project}/app: Permission denied"):
        check_project(project / "app")
