"""The Dockerfile, built by buildah on a base from debootstrap, and run as its own user on a read-only root.

It needs root and micromamba, but no daemon or registry. TEST_IMAGE_ROOT may name a root file system with Python
that an earlier run made.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.image, pytest.mark.timeout(1200)]

PROJECT = Path(__file__).parents[3]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
CHROOT_SCRIPT = """
root=$1 state=$2 user=$3; shift 3
mount --bind -o ro "$root" "$root"; mount --bind "$state" "$root/state"; mount --rbind /dev "$root/dev"
exec /usr/sbin/chroot --userspec="$user" "$root" "$@"
"""


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


def build_base_root(directory):
    """Build a Debian root file system with the Dockerfile's Python version, which is newer than Debian's."""
    run_command("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", directory)
    version = re.search(r"python:([\d.]+)", (PROJECT / "Dockerfile").read_text())[1]
    prefix_options = [f"--prefix={directory}/opt/python", "--relocate-prefix=/opt/python", "--always-copy"]
    run_command(
        "micromamba",
        "create",
        "--yes",
        *prefix_options,
        "--override-channels",
        "--channel=conda-forge",
        f"python={version}",
    )
    return directory


@pytest.fixture
def image(tmp_path):
    """The image's root file system and configuration."""

    def run_buildah(*arguments):
        storage = [f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run", "--storage-driver=vfs"]
        return run_command("buildah", *storage, *arguments, env=os.environ | {"BUILDAH_ISOLATION": "chroot"})

    base = run_buildah("from", "scratch")
    run_buildah("copy", base, os.environ.get("TEST_IMAGE_ROOT") or build_base_root(tmp_path / "debian"), "/")
    # So that pip trusts any TLS proxy in front of the package index.
    run_buildah("copy", base, CERTIFICATES, CERTIFICATES)
    run_buildah("config", f"--env=PIP_CERT={CERTIFICATES}", "--env=PATH=/opt/python/bin:/usr/sbin:/usr/bin", base)
    run_buildah("commit", "--rm", base, "base")
    run_buildah(
        "build", "--format=docker", "--pull-never", "--build-arg=BASE=localhost/base", "--tag=foregone", PROJECT
    )
    config = json.loads(run_buildah("inspect", "--type=image", "foregone"))["Docker"]["config"]
    yield Path(run_buildah("mount", run_buildah("from", "--pull-never", "foregone"))), config
    for name in ("storage", "debian"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)


async def test_the_image_serves_a_plan_given_only_an_upstream(image, deployment, tmp_path):
    root, config = image
    volume = tmp_path / "volume"
    run_command("cp", "--archive", root / "state", volume)
    env = dict(pair.split("=", 1) for pair in config["Env"])
    chroot_command = ["unshare", "--mount", "sh", "-ec", CHROOT_SCRIPT, "sh", root, volume, config["User"]]
    assert (env["FOREGONE_HOST"], list(config["Volumes"])) == ("0.0.0.0", [env["FOREGONE_STATE_DIR"]])

    await deployment.start_provider()
    # The container shares the host's network, so it must use free loopback ports.
    overrides = {"host": "127.0.0.1", "admin_host": "127.0.0.1", "upstream": None, "state_dir": None}
    command = [*chroot_command, *config["Entrypoint"], "--upstream", deployment.upstream]
    serve = await deployment.serve(command=command, env=env, **overrides)
    turns = await deployment.create_agent(serve).finish()

    assert sum(bool(turn.step) for turn in turns) == 2
    assert (volume / "ledger.sqlite3").stat().st_uid == 10001
    assert "Read-only" in run_command(*chroot_command, "sh", "-c", "! touch /tmp/x 2>&1")
    run_command(*chroot_command, *config["Healthcheck"]["Test"][1:], env=serve.env)
    run_command(*chroot_command, "python", "-c", "import psycopg, tempfile; tempfile.TemporaryFile()", env=serve.env)
    assert serve.stop() == 0
    assert "2 derived again" in run_command(*chroot_command, "foregone", "verify", env=serve.env)
