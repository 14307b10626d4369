"""The files that operators copy, against the schemas that Docker and Kubernetes publish."""

import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from proxy.state.settings import Settings

CONFIG = Path(__file__).parents[3] / "config"


def is_valid_compose(path):
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec", path]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_compose_matches_its_schema(tmp_path):
    misspelt = tmp_path / "compose.yaml"
    misspelt.write_text((CONFIG / "compose.yaml").read_text().replace("read_only", "readonly"))

    assert is_valid_compose(CONFIG / "compose.yaml")
    assert not is_valid_compose(misspelt)


def validate_manifests(manifests):
    for manifest in yaml.safe_load_all(manifests):
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_the_sidecar_matches_its_schema():
    manifests = (CONFIG / "kubernetes.yaml").read_text()

    validate_manifests(manifests)
    with pytest.raises(kubernetes_validate.ValidationError):
        validate_manifests(manifests.replace("startupProbe:", "startProbe:"))


def test_the_sidecar_uses_real_settings_and_shares_no_volume_with_the_agent():
    _, deployment = yaml.safe_load_all((CONFIG / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (sidecar,), (agent,) = pod["initContainers"], pod["containers"]

    settings = Settings(
        **{variable["name"].removeprefix("FOREGONE_").lower(): variable["value"] for variable in sidecar["env"]}
    )

    assert agent["env"] == [{"name": "OPENAI_BASE_URL", "value": f"http://{settings.host}:{settings.port}/v1"}]
    assert sidecar["restartPolicy"] == "Always" and "volumeMounts" not in agent
    assert str(settings.secret_file.parent) in [mount["mountPath"] for mount in sidecar["volumeMounts"]]
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout
