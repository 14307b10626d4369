import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from proxy.profiles import load_profiles
from proxy.profiles.setup import format_script, render_setup
from proxy.system.errors import UsageError

PROFILES = load_profiles([])
MANUAL = (Path(__file__).parents[2] / "docs" / "profiles.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"```(\w*)\n(.*?)```", MANUAL, re.DOTALL))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme.toml").write_text(EXAMPLES["toml"])
    (tmp_path / "samples.jsonl").write_text(EXAMPLES["json"])
    return tmp_path


def run_foregone(*arguments):
    return subprocess.run([sys.executable, "-m", "proxy", *arguments], capture_output=True, text=True)


def test_the_manuals_example_also_with_bom_and_crlf(directory):
    for path in directory.glob("*.*"):
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    command, table = EXAMPLES["console"].split("\n", 1)
    process = run_foregone(*command.split()[2:])
    assert (process.returncode, process.stdout) == (0, table)


def test_a_false_success_fails_the_trial(directory):
    (directory / "samples.jsonl").write_text(EXAMPLES["json"].replace("Disk full", "Saved nothing"))
    process = run_foregone("profile", "try", "acme.toml", "samples.jsonl", "--json")
    assert (process.returncode, [row["line"] for row in json.loads(process.stdout) if row["wrong"]]) == (1, [4])


@pytest.mark.parametrize("row", ["{", "[]", '{"tool": "run"}', '{"tool": "run", "arguments": {}, "result": {}}'])
def test_an_invalid_sample_names_its_line(directory, row):
    (directory / "samples.jsonl").write_text(f"\n{row}")
    process = run_foregone("profile", "try", "pi", "samples.jsonl")
    assert process.returncode == 2
    assert "samples.jsonl:2" in process.stderr
    assert ("(JSON Lines)" in process.stderr) == (row == "{")


def test_own_profiles_come_first_and_replace_built_ins(directory):
    (directory / "acme.toml").write_text(EXAMPLES["toml"].replace('"acme"', '"pi"'))
    (directory / "foregone.toml").write_text('profiles = ["acme.toml"]')
    rows = json.loads(run_foregone("profile", "list", "--json", "--config", "foregone.toml").stdout)
    assert (len(rows), rows[0]["name"], rows[0]["tools"]) == (len(PROFILES), "pi", ["run", "save"])


@pytest.mark.parametrize(
    ("valid", "invalid", "cause"),
    [
        ("kind", "sort", "tools.0.sort: unknown key"),
        ("{code}", "{status}", "tools.0.results.1.text: {status} is not one of"),
        (', outcome = "ok"', "", "give either an outcome"),
        ('headers = { user-agent = "acme/" }', "", "give headers"),
        ('["pipefail"]', '["nounset"]', "shell_options.0"),
        ("[[tools]]", "[[tools", "is not UTF-8 TOML"),
        ("recognise", 'reminders.harmless = ["Note: {text}"]\nrecognise', "end with literal text"),
    ],
)
def test_an_invalid_profile_names_the_cause(directory, valid, invalid, cause):
    (directory / "acme.toml").write_text(EXAMPLES["toml"].replace(valid, invalid))
    with pytest.raises(UsageError, match=rf"acme\.toml.*{re.escape(cause)}"):
        load_profiles([Path("acme.toml")])


@pytest.mark.parametrize("name", PROFILES)
def test_every_profile_has_a_setup(name):
    script = format_script(render_setup(PROFILES[name], "http://proxy:1/v1/"))
    assert "# Limits:" in script
    assert "http://proxy:1" in script or "foregone exec" in script
    assert "/v1/v1" not in script


def test_a_pasted_setup_never_overwrites_a_configuration(tmp_path):
    models = tmp_path / ".pi" / "agent" / "models.json"
    for port in (1, 2):
        script = run_foregone("setup", "pi", "--url", f"http://proxy:{port}").stdout
        subprocess.run(["bash", "-ec", script], env={"HOME": str(tmp_path), "MODEL": "m"}, check=True)
    assert json.loads(models.read_text())["providers"]["foregone"]["baseUrl"] == "http://proxy:1"


@pytest.mark.parametrize(("arguments", "cause"), [(["vim"], "choose from"), (["pi", "--url", "http://a;b"], "--url")])
def test_setup_refuses_invalid_input(arguments, cause):
    process = run_foregone("setup", *arguments)
    assert process.returncode == 2
    assert cause in process.stderr
