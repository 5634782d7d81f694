"""A program written against a release keeps working. Anything may be added, and nothing taken."""

import json
from pathlib import Path

import pytest
import yaml

from cluster.settings import load_settings
from tests.released import surface
from tests.servers import EngineThread
from tests.tiny import save_tiny

RELEASES = {
    path.parent.name: json.loads(path.read_bytes())
    for path in sorted(Path(__file__).parent.glob("*/surface.json"))
}
CALLS = [(commit, name) for commit, release in RELEASES.items() for name in release["signatures"]]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# Defaults that have changed on purpose. Each still takes every value that it took.
NEW_DEFAULTS = {"max_num_seqs": "None"}


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.mark.parametrize(("commit", "name"), CALLS)
def test_a_released_call_still_binds_as_it_did(commit, name):
    old, new = RELEASES[commit]["signatures"][name], surface.signatures()[name]
    old = [[*each[:2], NEW_DEFAULTS[each[0]]] if each[0] in NEW_DEFAULTS else each for each in old]
    by_place = [parameter for parameter in old if parameter[1] in POSITIONAL]
    assert new[: len(by_place)] == by_place
    assert [parameter for parameter in old if parameter not in new] == []
    required = [each for each in new if len(each) == 2 and each[1] not in VARIADIC]
    assert [parameter for parameter in required if parameter not in old] == []


def test_results_keep_their_attributes_and_errors_their_bases(release):
    current = surface.attributes()
    for name, released in release["attributes"].items():
        assert set(released) <= set(current[name]), name


def test_every_released_flag_is_still_taken(release):
    current = surface.flags()
    for command, released in release["flags"].items():
        assert released.items() <= current[command].items(), command


def test_a_file_that_sets_every_released_key_loads_with_its_values(tmp_path, release):
    path = tmp_path / "quire.yaml"
    path.write_text(yaml.safe_dump(release["yaml keys"] | {"models": [{"model": "m"}]}))
    settings = load_settings({"config": str(path)})
    (model,) = settings.models
    loaded = vars(settings.server) | vars(model.engine) | vars(model.replicas)
    assert release["yaml keys"].items() <= loaded.items()


def test_a_server_keeps_its_routes_fields_and_metrics(tmp_path, release):
    with (
        EngineThread(save_tiny(tmp_path / "model")) as thread,
        thread.serve(batch_dir=tmp_path / "batches") as server,
    ):
        current = surface.http(server.http)
    for part, released in release["http"].items():
        assert set(released) <= set(current[part]), part
