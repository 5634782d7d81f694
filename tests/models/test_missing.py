"""A family that the decoder can't run is refused with the mechanism that it would need."""

import json

import pytest
import transformers

from engine.errors import StartupError
from engine.models.families import FAMILIES, read_spec
from engine.models.families.missing import MECHANISMS


@pytest.mark.parametrize(
    ("model_type", "mechanism"),
    [
        ("deepseek_v32", "sparse indexer"),
        ("glm_moe_dsa", "sparse indexer"),
        ("kimi_linear", "Kimi Delta Attention"),
        ("llama4", "fixed chunks"),
        ("gemma3n_text", "AltUp"),
        ("lfm2_vl", "short convolution"),
        ("t5", "cross-attention"),
    ],
)
def test_transformers_own_configs_are_refused_by_mechanism(tmp_path, model_type, mechanism):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"Quire lacks .*{mechanism}"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("config", "mechanism"),
    [
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3n_text"}}, "AltUp"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}, "draft head"),
        ({"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}, "draft head"),
    ],
)
def test_a_known_model_type_hides_no_missing_mechanism(tmp_path, config, mechanism):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"Quire lacks .*{mechanism}"):
        read_spec(tmp_path)


def test_no_family_is_both_served_and_missing():
    assert not {name.removesuffix("_text") for name in FAMILIES} & MECHANISMS.keys()
