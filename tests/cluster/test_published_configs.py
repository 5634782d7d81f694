"""Every published config beside the checkout builds, with no memory behind it."""

import shutil

import pytest

from engine import EngineConfig
from engine.errors import StartupError
from engine.frontend.model_info import ModelInfo
from engine.models.decoder import Decoder
from engine.runtime.estimate import estimate
from tests.outside import SHARED

FOLDER = SHARED / "models"
COMPANION = ".hf_quant_config.json"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json") if not path.name.endswith(COMPANION))
DRAFTS = [name for name in NAMES if name.startswith("draft-")]
TIB = 1 << 40


def setup_of(name, folder):
    shutil.copy(FOLDER / f"{name}.json", folder / "config.json")
    if (companion := FOLDER / f"{name}{COMPANION}").exists():
        shutil.copy(companion, folder / "hf_quant_config.json")
    return ModelInfo.load(EngineConfig(model=folder, skip_tokenizer_init=True), "cuda").setup


@pytest.mark.parametrize("name", [name for name in NAMES if name not in DRAFTS])
def test_a_model_builds_and_a_large_card_holds_its_whole_context(tmp_path, monkeypatch, name):
    built = []

    def build(*arguments):
        built.append(Decoder(*arguments))
        return built[-1]

    monkeypatch.setattr("engine.runtime.estimate.Decoder", build)
    setup = setup_of(name, tmp_path)
    found = estimate(setup, room=4 * TIB)
    assert found.longest_sequence == setup.spec.max_positions
    assert {tensor.device.type for tensor in built[0].shard.tensors} == {"meta"}


@pytest.mark.parametrize("name", DRAFTS)
def test_a_head_for_speculation_is_refused(tmp_path, name):
    with pytest.raises(StartupError, match="a draft head alone"):
        setup_of(name, tmp_path)
