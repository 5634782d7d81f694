"""A Hub name means one commit from when it is first read, and a busy Hub fails no start."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler

import pytest

from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.frontend.model_info import ModelInfo
from engine.frontend.new_weights import read_new_weights
from engine.models.checkpoint.source import checkpoint_name, find_weights, list_weights, pin_commits
from tests.hub import local_hub
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [save_tiny(tmp_path_factory.mktemp("version"), seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def shared_hub():
    with local_hub() as hub:
        yield hub


@pytest.fixture
def hub(shared_hub):
    yield shared_hub
    shared_hub.is_busy = lambda path: False


@pytest.fixture(scope="module")
def call(shared_hub, tmp_path_factory):
    """Calls in a process of its own, since the Hub's client reads its address at import."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", shared_hub.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield lambda function, *arguments: pool.submit(function, *arguments).result()


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


def loaded_by_a_rank(call, model, revision=None):
    (file,) = call(find_weights, model, revision)
    return file.read_bytes()


def start(call, name, **settings):
    """The settings that an engine gives its ranks, and those that replace them."""
    return call(ModelInfo.load, EngineConfig(model=name, device="cpu", **settings)).setup.config


def test_ranks_load_what_the_engine_started_with_whatever_is_pushed(hub, call, versions):
    hub.push("org/pushed", versions[0])
    first = start(call, "org/pushed")
    hub.push("org/pushed", versions[1])
    assert loaded_by_a_rank(call, first.model, first.revision) == weights_in(versions[0])
    assert call(pin_commits, first) == first
    second = start(call, "org/pushed")
    assert loaded_by_a_rank(call, second.model, second.revision) == weights_in(versions[1])


def test_a_tokenizer_of_another_repository_is_pinned_too(hub, call, versions, tmp_path):
    hub.push("org/tokenizer", versions[0])
    config = start(call, str(versions[0]), tokenizer="org/tokenizer")
    hub.push("org/tokenizer", save_tiny(tmp_path, tokenizer=False))
    assert call(ModelInfo.load, config).tokenizer.size > 256
    with pytest.raises(StartupError, match="can't load a tokenizer from org/tokenizer"):
        start(call, str(versions[0]), tokenizer="org/tokenizer")


def test_a_drafter_is_pinned_to_its_own_revision_also_in_the_models_repository(hub, call, versions):
    def drafts_with(**drafter):
        drafter["method"] = "draft_model"
        config = EngineConfig(model="org/big", device="cpu", speculative_config=drafter)
        draft = call(ModelInfo.load, config).setup.draft
        return loaded_by_a_rank(call, draft.model, draft.revision)

    older = hub.push("org/big", versions[0])
    hub.push("org/big", versions[1])
    hub.push("org/small", versions[0])
    assert drafts_with(model="org/big") == weights_in(versions[1])
    assert drafts_with(model="org/big", revision=older) == weights_in(versions[0])
    assert drafts_with(model="org/small") == weights_in(versions[0])


def test_a_pin_leaves_the_names_that_clients_and_batches_use(hub, call, versions):
    commit = hub.push("org/named", versions[0])
    stored = {None: "org/named", "main": "org/named at main", commit: f"org/named at {commit}"}
    for revision, name in stored.items():
        pinned = call(pin_commits, EngineConfig(model="org/named", revision=revision))
        assert commit in pinned.revision
        assert (pinned.name, checkpoint_name(pinned)) == ("org/named", name)


def test_an_update_means_the_commit_that_was_newest_when_it_was_asked_for(hub, call, versions):
    hub.push("org/trained", versions[0])
    first = call(read_new_weights, "org/trained")
    hub.push("org/trained", versions[1])
    assert loaded_by_a_rank(call, first) == weights_in(versions[0])
    assert loaded_by_a_rank(call, call(read_new_weights, "org/trained")) == weights_in(versions[1])


def test_a_start_survives_a_429_for_everything_that_it_asks(hub, call, versions):
    asked = Counter()

    def first_time(path):
        asked[path] += 1
        return asked[path] == 1

    hub.push("org/popular", versions[0])
    hub.is_busy = first_time
    config = start(call, "org/popular")
    assert loaded_by_a_rank(call, config.model, config.revision) == weights_in(versions[0])


def test_the_cache_serves_a_start_but_no_update_while_the_hub_is_busy(hub, call, versions):
    hub.push("org/cached", versions[0])
    config = start(call, "org/cached")
    loaded_by_a_rank(call, config.model, config.revision)
    hub.is_busy = lambda path: True
    assert start(call, "org/cached") == config
    assert loaded_by_a_rank(call, config.model, config.revision) == weights_in(versions[0])
    with pytest.raises(RequestError, match="too busy"):
        call(read_new_weights, "org/cached")
    with pytest.raises(StartupError, match="429"):
        start(call, "org/never-seen")


def test_a_wrong_name_or_revision_is_named(hub, call, versions):
    hub.push("org/real", versions[0])
    with pytest.raises(StartupError, match="neither a folder nor a model"):
        start(call, "org/unreal")
    with pytest.raises(StartupError, match="no revision 'next'"):
        start(call, "org/real", revision="next")


def names_and_warnings(model):
    from huggingface_hub.utils import logging as hub_logging

    kept = BufferingHandler(capacity=100)
    hub_logging.get_logger().addHandler(kept)
    return list_weights(model, None, "auto"), [record.getMessage() for record in kept.buffer]


def test_looking_for_an_index_that_is_not_there_warns_of_nothing(hub, call, versions):
    hub.push("a/whole", versions[0])
    names, warnings = call(names_and_warnings, "a/whole")
    assert "model.norm.weight" in names
    assert warnings == []
