"""Injects a crash or a user's edit before each system call of a write-back."""

import os
import shutil
import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest

from proxy.attempts.trees import build_manifest
from proxy.runs.rules.changes import diff_manifests
from proxy.runs.write_back import WriteBack
from tests.support.runs import read_files, write_files

BEFORE = {"changed": "old", "gone/file": "old", "becomes-directory": "old", "becomes-file/file": "old"}
AFTER = {"changed": "new", "added/file": "new", "becomes-directory/file": "new", "becomes-file": "new"}
_SKIPPED_CALLS = ("fspath", "close", "geteuid", "fstat", "open", "read", "fsync")


class WriteBackFixture:
    def __init__(self, directory, before=BEFORE, after=AFTER):
        shutil.rmtree(directory, ignore_errors=True)
        self.project, self.files = write_files(directory / "project", before), write_files(directory / "files", after)
        self.changes = diff_manifests(build_manifest(self.project), build_manifest(self.files))
        self.write_back = WriteBack(self.project, directory / "run/write-back-1")

    def write(self):
        return self.write_back.write_changes(self.files, self.changes) or self.write_back.find_late_edits()

    def write_and_roll_back(self):
        self.write()
        self.write_back.roll_back()


@contextmanager
def inject_before_call(call_index, action, skipped=_SKIPPED_CALLS):
    calls, results = count(), []

    def handle_profile_event(frame, event, function):
        is_posix = event == "c_call" and function.__module__ == "posix" and function.__name__ not in skipped
        if (is_posix or (event == "call" and frame.f_code.co_name == "_rename_entry")) and next(calls) == call_index:
            results.append(action())

    sys.setprofile(handle_profile_event)
    try:
        yield results
    finally:
        sys.setprofile(None)


def is_killed(function, *injection):
    if (child := os.fork()) == 0:
        try:
            with inject_before_call(*injection):
                function()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def save_by_overwriting(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")


def save_by_renaming(path):
    save_by_overwriting(path.with_name("swap"))
    path.with_name("swap").replace(path)


def test_files_and_directories_replace_each_other(tmp_path):
    fixture = WriteBackFixture(tmp_path)
    assert (fixture.write(), read_files(fixture.project)) == ([], AFTER)
    assert not (fixture.project / "gone").exists()


def test_files_excluded_from_the_copy_are_never_deleted(tmp_path):
    fixture = WriteBackFixture(tmp_path, BEFORE | {"gone/.env": "1", "becomes-file/.env": "2"})
    assert fixture.write() == ["becomes-file"]
    fixture.write_back.roll_back()
    assert read_files(fixture.project) == BEFORE | {"gone/.env": "1", "becomes-file/.env": "2"}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigkill_at_any_system_call_of_a_write_or_rollback_loses_no_data(tmp_path):
    for call_index in count():
        fixture = WriteBackFixture(tmp_path)
        if not is_killed(
            fixture.write_and_roll_back,
            call_index,
            kill_process,
            (*_SKIPPED_CALLS, "stat", "utime", "fchmod", "fchown"),
        ):
            break
        assert read_files(fixture.project)["changed"] in ("old", "new")
        edits = {"changed": "mine"} if call_index % 2 else {}
        write_files(fixture.project, edits)
        fixture.write_back.roll_back()
        assert read_files(fixture.project) == BEFORE | edits, call_index
    assert call_index > 50


@pytest.mark.parametrize("save", [save_by_overwriting, save_by_renaming])
@pytest.mark.parametrize("path", ["changed", "gone/file", "added/file"])
def test_an_edit_at_any_system_call_of_a_write_or_rollback_is_kept(tmp_path, save, path):
    before, after = ({name: files[name] for name in files.keys() & {path}} | {"other": ""} for files in (BEFORE, AFTER))
    for call_index in count():
        fixture = WriteBackFixture(tmp_path, before, after)
        with inject_before_call(call_index, lambda fixture=fixture: save(fixture.project / path)) as results:
            fixture.write_and_roll_back()
        if not results:
            break
        assert read_files(fixture.project) == before | {path: "mine"}, call_index
    assert call_index > 15


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("save", [save_by_overwriting, save_by_renaming])
def test_an_edit_that_is_displaced_just_before_a_crash_is_restored(tmp_path, save):
    def edit_then_kill(fixture, delay):
        save(fixture.project / "a")
        calls = count()
        sys.addaudithook(lambda event, _: event == "open" and next(calls) == delay and kill_process())

    for call_index, delay in [(call_index, delay) for call_index in range(25) for delay in range(3)]:
        fixture = WriteBackFixture(tmp_path, {"a": "old"}, {"a": "new"})
        if is_killed(fixture.write, call_index, lambda fixture=fixture, delay=delay: edit_then_kill(fixture, delay)):
            fixture.write_back.roll_back()
            assert read_files(fixture.project) == {"a": "mine"}, (call_index, delay)


def test_a_write_through_an_open_descriptor_is_detected_and_kept(tmp_path):
    fixture = WriteBackFixture(tmp_path)
    with (fixture.project / "changed").open("a") as editor:
        assert fixture.write() == []
        editor.write(" and mine")
    assert fixture.write_back.find_late_edits() == ["changed"]
    fixture.write_back.roll_back()
    assert read_files(fixture.project) == BEFORE | {"changed": "old and mine"}
