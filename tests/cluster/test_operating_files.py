"""The example configurations, the Docker files and the docs agree with the code."""

import json
import re
import shlex
from dataclasses import fields

import pytest
import yaml

import serve_app
from cluster.cli import parse
from cluster.ray_support.environment import HAPROXY, SERVE
from cluster.settings import ReplicaConfig, ServerConfig, load_settings
from engine.api.metrics import Metrics
from engine.config import EngineConfig
from engine.protocol.messages import Stats
from tests.cluster.running import ROOT

DOCS = "".join((ROOT / "docs" / name).read_text() for name in ("cluster.md", "configuration.md"))


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


@pytest.mark.parametrize(("name", "gpus"), [("laptop", 1), ("node-8gpu", 8), ("autoscaled", 24)])
def test_example_configurations_load(name, gpus):
    models = load_settings({"config": str(ROOT / f"configs/{name}.yaml")}).models
    assert sum(m.replicas.most * m.engine.tensor_parallel_size for m in models) == gpus


def test_the_ray_service_builds_and_sets_what_quire_serve_sets():
    spec = read("configs/rayservice.yaml")["spec"]
    for application in yaml.safe_load(spec["serveConfigV2"])["applications"]:
        build = getattr(serve_app, application["import_path"].removeprefix("serve_app:"))
        assert isinstance(build(application.get("args", {})), serve_app.Application)
    cluster = spec["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        variables = {entry["name"]: entry.get("value") for entry in container["env"]}
        assert (SERVE | HAPROXY).items() <= variables.items()


def test_the_dashboard_asks_only_for_figures_that_exist():
    suffixes = {"counter": "_total", "histogram": "_bucket", "gauge": ""}
    known = {family.name + suffixes[family.type] for family in Metrics("m", Stats).snapshot()}
    panels = json.loads((ROOT / "docker/grafana/quire.json").read_text())["panels"]
    asked = set(re.findall(r"quire_\w+", json.dumps([panel["targets"] for panel in panels])))
    assert len(asked) > 10
    assert asked <= known


def test_docker_files_name_paths_and_flags_that_exist():
    services = read("docker/compose.yaml")["services"]
    mounts = [v.split(":")[0] for s in services.values() for v in s["volumes"] if v[0] == "."]
    paths = [ROOT / "docker" / mount for mount in mounts]
    commands = [re.search(r"quire (serve .*?) &&", services["head"]["command"][-1])[1].split()]
    for dockerfile in (ROOT / "docker").glob("Dockerfile.*"):
        text = dockerfile.read_text()
        paths += [ROOT / p for line in re.findall("^COPY (.*) ", text, re.M) for p in line.split()]
        commands.append(json.loads(re.search("^CMD (.*)", text, re.M)[1])[1:])
    assert len(paths) > 10
    assert [path for path in paths if not path.exists()] == []
    assert [parse(command)["host"] for command in commands] == ["0.0.0.0"] * 3


def test_the_docs_describe_every_setting():
    names = [s.name for kind in (EngineConfig, ReplicaConfig, ServerConfig) for s in fields(kind)]
    assert [name for name in names if f"| `{name}` |" not in DOCS] == []


def test_the_docs_commands_and_configurations_are_valid(tmp_path):
    commands = re.findall(r"^(?:\w+=\S+ )?quire (.*)", DOCS, re.M)
    assert len(commands) > 5
    for command in commands:
        parse(shlex.split(command, comments=True))
    for text in re.findall(r"```yaml\n(.*?)```", DOCS, re.S):
        (tmp_path / "c.yaml").write_text(text)
        assert load_settings({"config": str(tmp_path / "c.yaml")}).models
