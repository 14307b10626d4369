"""Installing from a wheel or a Git URL gives a working command outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.packaging


def build_wheel(directory):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_an_installed_foregone_runs_the_demo_and_has_its_data(tmp_path, source):
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", source(tmp_path)], check=True)

    def run_foregone(*arguments):
        return subprocess.check_output([tmp_path / "env/bin/foregone", *arguments], cwd=tmp_path, text=True)

    assert "7 direct, 4 through Foregone" in run_foregone("demo")
    assert "claude-code" in run_foregone("profile", "list")
    assert "serve" in run_foregone("--help")
    assert list(tmp_path.glob("env/lib/*/site-packages/proxy/admin/static/app.js"))
