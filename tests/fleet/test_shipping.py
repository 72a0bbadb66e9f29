"""The shipped and the exported files, each checked by its own tool. No container is built or run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from deployer.exports import Export
from deployer.installs.conda import CondaEnvironment
from search_space.candidate import Candidate
from search_space.engines import ENGINES
from search_space.engines.base import Placement
from store.settings import Settings
from tests.conftest import CACHE
from tests.support.models import DENSE, target_for

ROOT = Path(__file__).parents[2]
WEIGHTS = "/models/it's 100% $HOME"


def compose(path: Path, **variables) -> dict:
    prefix = CondaEnvironment("compose", ("docker-compose 5.*",)).ensure(CACHE, print)
    program = next(own for own in prefix.rglob("docker-compose") if own.is_file())
    command = [program, "--file", path, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def check_kubernetes(text: str) -> list[dict]:
    documents = list(yaml.safe_load_all(text))
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)
    return documents


def test_the_dockerfile():
    subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"], check=True)


def test_the_compose_file_and_the_job_name_real_settings():
    secrets = dict.fromkeys(["POSTGRES_PASSWORD", "TRIMTAB_API_KEY", "TRIMTAB_GATEWAY_KEY"], "secret")
    services = compose(ROOT / "shipping" / "compose.yaml", **secrets)["services"]
    assert services.keys() == {"api", "gateway", "worker", "redis", "postgres"}
    [job] = check_kubernetes((ROOT / "shipping" / "kubernetes-worker.yaml").read_text())
    names = {name for service in services.values() for name in service.get("environment", ())}
    names |= {own["name"] for own in job["spec"]["template"]["spec"]["containers"][0]["env"]}
    assert {name[8:].lower() for name in names if name.startswith("TRIMTAB_")} <= Settings.model_fields.keys()


@pytest.mark.parametrize("name", ENGINES)
def test_exports(name, tmp_path):
    place = Placement(Path(WEIGHTS), None, "9 Chat", 8080, settings_folder=Path("/settings"))
    servers = ENGINES[name].servers(Candidate(engine=name), target_for(name, DENSE, "h100"), place)
    export = Export("9.Chat", name, "1.0", servers, 1, "cuda")
    (tmp_path / "compose.yaml").write_text(export.render("compose"))
    [service] = compose(tmp_path / "compose.yaml")["services"].values()
    assert [volume["source"].replace("$$", "$") for volume in service["volumes"]] == [WEIGHTS]
    assert "0.0.0.0" in str(service["entrypoint"])
    assert [own["kind"] for own in check_kubernetes(export.render("kubernetes"))] == ["Deployment", "Service"]
    assert "100%% $$HOME" in export.render("systemd")
    subprocess.run(["sh", "-n", "-c", export.render("command")], check=True)
