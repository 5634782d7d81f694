"""The example configurations, the Docker files and the docs agree with the code."""

import json
import re
import shlex
import subprocess
import tomllib
from dataclasses import fields

import pytest
import yaml
from packaging.requirements import Requirement

import serve_app
from cluster.cli import parse
from cluster.ray_support.environment import HAPROXY, SERVE
from cluster.settings import ReplicaConfig, ServerConfig, load_settings
from engine.api.metrics import Metrics
from engine.config import EngineConfig
from engine.kernels.gpu.flashinfer_modules import VERSION as FLASHINFER
from engine.protocol.messages import Stats
from tests.cluster.running import ROOT

PAGES = ("cluster.md", "configuration.md", "deployment.md")
DOCS = "".join((ROOT / "docs" / name).read_text() for name in PAGES)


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


def test_kuberay_gives_the_pods_a_token_and_sends_traffic_only_to_the_gateway_on_the_head():
    spec = read("configs/rayservice.yaml")["spec"]
    cluster = spec["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"] in requirements()["ray"].specifier
    config = yaml.safe_load(spec["serveConfigV2"])
    routes = {each["route_prefix"]: each["import_path"] for each in config["applications"]}
    assert routes["/"] == "serve_app:gateway"
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    assert {"name": "serve", "containerPort": config["http_options"]["port"]} in head["ports"]
    # KubeRay's Service takes every ready worker, and its own probe passes only beside a proxy.
    assert config["proxy_location"] == "HeadOnly"
    for group in cluster["workerGroupSpecs"]:
        assert "readinessProbe" not in group["template"]["spec"]["containers"][0]


def requirements(extra=None):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return {each.name: each for each in map(Requirement, lines)}


def test_no_install_gets_a_torch_or_a_triton_that_has_not_been_tested():
    torch = requirements()["torch"].specifier
    assert list(torch.filter(["2.11.0", "2.13.0", "2.16.0"])) == ["2.11.0", "2.13.0"]
    in_image = re.search('"(torch.*?)"', (ROOT / "docker/Dockerfile.cpu").read_text())[1]
    assert Requirement(in_image).specifier == torch
    for extra in ("cuda", "dev"):
        triton = requirements(extra)["triton"].specifier
        assert list(triton.filter(["3.6.0", "3.9.0", "3.10.0"])) == ["3.6.0", "3.9.0"]


@pytest.mark.parametrize("installs", [True, False])
def test_make_serve_on_a_gpu_host_runs_whether_or_not_flashinfer_installs(tmp_path, installs):
    programs = {
        "nvidia-smi": "echo 'GPU 0: a card'",
        "python": "",
        "pip": f'echo pip "$@"; case "$*" in *flashinfer*) exit {int(not installs)};; esac',
        "quire": 'echo quire "$@"',
    }
    (folder := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, line in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    command = ["make", "--silent", "-f", ROOT / "Makefile", "serve", "MODEL=m", "PYTHON=python"]
    variables = {"PATH": f"{folder}:/usr/bin:/bin"}
    lines = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).splitlines()
    assert lines[0].endswith(".[dev,cuda]")
    assert lines[1].endswith(f"--no-deps flashinfer-python=={FLASHINFER}")
    assert any("will run on Triton" in line for line in lines) != installs
    assert lines[-1] == "quire serve m"
    assert "flashinfer-python" not in requirements("cuda")


def test_the_cuda_image_leaves_the_choice_of_kernels_to_the_card_it_runs_on():
    text = (ROOT / "docker/Dockerfile.cuda").read_text()
    assert not re.search("^ENV .*ARCH", text, re.M)
    for place in (text, DOCS):
        assert set(re.findall(r"flashinfer-python==([\d.]+)", place)) == {FLASHINFER}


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
