"""`hf_overrides` means what the same values in config.json would."""

import json

import pytest
import torch
import transformers

from engine import LLM, EngineConfig, SamplingParams, StartupError
from engine.frontend.model_info import ModelInfo
from engine.models.families import read_spec
from tests.tiny import COMMON, FAMILIES, save_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}
NEW = {"rope_parameters": LINEAR | {"rope_theta": 50.0}}
OLD = {"rope_scaling": LINEAR, "rope_theta": 50.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("overrides"))


def test_scores_equal_those_of_transformers_also_after_new_weights(folder):
    overrides = {"rope_parameters": YARN | {"rope_theta": 100.0}, "rms_norm_eps": 0.01}
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, **overrides)
    prompt = [5 + place % 200 for place in range(600)]  # Past the file's 512 positions.
    scores = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    expected = scores[range(599), prompt[1:]].tolist()
    with LLM(folder, device="cpu", hf_overrides=overrides, num_gpu_blocks_override=64) as llm:
        assert llm.update_weights(folder) == 1
        (output,) = llm.generate(prompt, SamplingParams(prompt_logprobs=0), use_tqdm=False)
    entries = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
    assert [entry[id].logprob for id, entry in entries] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("stored", [NEW, OLD])
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": YARN}, ("yarn", 50)),
        ({"rope_parameters": YARN}, ("yarn", 50)),
        ({"rope_scaling": None}, ("default", 50)),
        ({"rope_theta": 7}, ("linear", 7)),
    ],
)
def test_either_spelling_of_rope_overrides_either(folder, tmp_path, stored, overrides, rope):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | stored))
    found = read_spec(tmp_path, overrides=overrides).layers[0].mixer.rope
    assert (found.kind, found.theta) == rope


def test_a_text_config_is_merged(tmp_path):
    inner = json.loads((save_tiny(tmp_path, "gemma3_text") / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": inner})
    )
    spec = read_spec(tmp_path, overrides={"text_config": {"max_position_embeddings": 99}})
    assert (spec.max_positions, spec.hidden_size) == (99, 64)


def with_tower(folder, inner, outer):
    text = COMMON | FAMILIES["qwen3_5_text"] | inner
    config = {"model_type": "qwen3_5", "text_config": text} | outer
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("outer", "overrides", "expected"),
    [
        ({}, {}, {40}),
        ({"eos_token_id": [41]}, {}, {40, 41}),
        ({}, {"text_config": {"eos_token_id": 42}}, {42}),
        ({}, {"text_config": {"rms_norm_eps": 0.1}}, {40}),
    ],
)
def test_a_text_configs_eos_ids_count(tmp_path, outer, overrides, expected, caplog):
    folder = with_tower(tmp_path, {"eos_token_id": 40}, outer)
    settings = {"device": "cpu", "skip_tokenizer_init": True, "hf_overrides": overrides}
    assert ModelInfo.load(EngineConfig(model=folder, **settings)).eos_ids == expected
    assert caplog.messages == []


@pytest.mark.parametrize("outer", [None, False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_the_outer_config_decides_whether_the_head_is_tied(tmp_path, inner, outer):
    folder = with_tower(tmp_path, {"tie_word_embeddings": inner}, {})
    overrides = {} if outer is None else {"tie_word_embeddings": outer}
    assert read_spec(folder, overrides=overrides).tied_head == (inner if outer is None else outer)


def test_eos_ids_are_overridden_and_an_idle_key_is_named(folder, caplog):
    overrides = '{"eos_token_id": 7, "rope_thetta": 1, "rope_theta": 5}'
    info = ModelInfo.load(EngineConfig(model=folder, device="cpu", hf_overrides=overrides))
    assert 7 in info.eos_ids
    assert caplog.messages == ["hf_overrides: 'rope_thetta' changes nothing in this model"]
    with pytest.raises(StartupError, match="hf_overrides must be a JSON object"):
        EngineConfig(model=folder, hf_overrides=print)
