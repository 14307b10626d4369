import os
import subprocess
import sys


def run_foregone(*arguments, **variables):
    command = [sys.executable, "-m", "proxy", *arguments]
    process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def test_the_demo_prints_both_runs_and_removes_its_files(tmp_path):
    output = run_foregone("demo", TMPDIR=str(tmp_path))

    assert "is scripted" in output
    assert "Model calls: 7 direct, 4 through Foregone." in output
    assert "write deferred to the model: guard-failed" in output
    assert output.count("substituted and certified") == 3
    assert output.count("certified, outcome: failed") == 1
    assert "OK: 15 records" in output
    assert list(tmp_path.iterdir()) == []


def test_the_demo_ignores_environment_settings(tmp_path):
    variables = {"FOREGONE_ENABLED": "0", "FOREGONE_HOLDOUT": "1", "FOREGONE_STATE_DIR": str(tmp_path / "own")}

    assert "4 through Foregone" in run_foregone("demo", **variables)
    assert not (tmp_path / "own").exists()


def test_state_dir_keeps_the_ledger_across_runs(tmp_path):
    run_foregone("demo", "--state-dir", tmp_path)
    output = run_foregone("demo", "--state-dir", tmp_path)

    assert output.count("substituted and certified") == 3
    assert "Substitutions: 6 " in run_foregone("verify", "--state-dir", tmp_path)
