"""Reading `config.json`: both spellings of RoPE, transformers' defaults, and refusals by name."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from engine.errors import StartupError
from engine.models import families
from engine.models.checkpoint.source import find_model
from engine.models.families import read_spec
from engine.models.rope import rope_table
from tests.models.harness import TOLERANCE, distance_from_transformers, edit_config, long_rope
from tests.tiny import FAMILIES, save_tiny

ORIGINAL = "original_max_position_embeddings"
SIZES = {
    "vocab_size": 100,
    "hidden_size": 1024,
    "intermediate_size": 96,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}
GPT2_SIZES = {"vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {key: long_rope(8)["rope_parameters"][key] for key in ("short_factor", "long_factor")}
SCALINGS = [
    ("llama", "linear", {"factor": 4.0}),
    ("llama", "llama3", LLAMA3 | {ORIGINAL: 64}),
    ("qwen2", "yarn", {"factor": 4.0, ORIGINAL: 128}),
    ("llama", "yarn", {"factor": 4.0, "beta_fast": 8, "beta_slow": 2, "truncate": False}),
    ("llama", "yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}),
    ("llama", "yarn", {"factor": 4.0, "attention_factor": 1.5}),
    ("llama", "longrope", FACTORS | {ORIGINAL: 32, "factor": 4.0}),
    ("llama", "longrope", FACTORS | {ORIGINAL: 32, "factor": 1.0}),
    ("llama", "longrope", FACTORS | {ORIGINAL: 32, "attention_factor": 1.5}),
]


def spec_of(folder, family, **config):
    sizes = GPT2_SIZES if family == "gpt2" else SIZES
    (folder / "config.json").write_text(json.dumps({"model_type": family} | sizes | config))
    return read_spec(folder)


def ropes_of(spec):
    return [layer.mixer.rope for layer in spec.layers]


def windows_of(spec):
    return {layer.mixer.window for layer in spec.layers}


@pytest.mark.parametrize(("family", "kind", "scaling"), SCALINGS)
def test_rope_scalings_equal_transformers_in_both_spellings(tmp_path, family, kind, scaling):
    new = scaling | {"rope_type": kind, "rope_theta": 500.0}
    spec = read_spec(save_tiny(tmp_path, family, tokenizer=False, rope_parameters=new))
    old = scaling | {"type": kind}
    edit_config(tmp_path, drop=["rope_parameters"], rope_scaling=old, rope_theta=500.0)
    assert read_spec(tmp_path) == spec
    assert distance_from_transformers(tmp_path) < TOLERANCE


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "llama3", ORIGINAL: 8192} | LLAMA3,
        {"rope_type": "yarn", ORIGINAL: 8192, "factor": 16.0},
    ],
)
def test_rope_still_equals_transformers_at_far_positions(tmp_path, scaling):
    rope = scaling | {"rope_theta": 5e5}
    spec = spec_of(tmp_path, "llama", max_position_embeddings=2**17, rope_parameters=rope)
    rotary = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path))
    positions = torch.arange(0, 2**17, 4099)
    cos, sin = (half[0, :, :16] for half in rotary(torch.zeros(1), positions[None]))
    table = rope_table(ropes_of(spec)[0], 2**17, torch.device("cpu"))
    torch.testing.assert_close(table[positions], torch.cat([cos, sin], 1), atol=1e-6, rtol=0)


@pytest.mark.parametrize("old_name", ["su", "yarn", "longrope"])
def test_old_phi3_configs_mean_longrope(tmp_path, old_name):
    spec = read_spec(save_tiny(tmp_path, "phi3", tokenizer=False, **long_rope(8)))
    edit_config(tmp_path, drop=["rope_parameters"], rope_scaling=FACTORS | {"type": old_name})
    assert read_spec(tmp_path) == spec
    assert spec.long_rope_after == 32


def test_gemma3_scales_only_its_full_layers_in_the_old_spelling(tmp_path):
    edit_config(
        save_tiny(tmp_path, "gemma3_text", tokenizer=False),
        drop=["rope_parameters", "layer_types", "_sliding_window_pattern"],
        sliding_window_pattern=2,
        rope_theta=900.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    assert [(r.theta, r.factor) for r in ropes_of(read_spec(tmp_path))] == [(50, 1), (900, 8)]
    assert distance_from_transformers(tmp_path) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_transformers_defaults(tmp_path, family):
    switches = {"use_sliding_window": True} if "qwen" in family else {}
    switches |= {
        "gemma4_text": {"vocab_size": 262144},
        "deepseek_v2": {"num_experts_per_tok": 6},
        "muse_glimmer": {"text_config": SIZES},
    }.get(family, {})
    terse = spec_of(tmp_path, family, **switches)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert replace(read_spec(tmp_path), checkpoint_dtype=None) == terse


def test_a_window_that_covers_the_context_is_no_window(tmp_path):
    assert windows_of(spec_of(tmp_path, "phi3", sliding_window=262144)) == {None}
    assert windows_of(spec_of(tmp_path, "phi3", sliding_window=2047)) == {2047}


def test_olmo3s_one_rope_of_older_files_is_that_of_its_full_layers(tmp_path):
    flat = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 900.0, ORIGINAL: 256}
    ropes = ropes_of(spec_of(tmp_path, "olmo3", rope_parameters=flat))
    assert [(rope.kind, rope.theta) for rope in ropes[2:4]] == [("default", 900), ("yarn", 900)]


def test_yarn_extends_the_context(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}
    assert spec_of(tmp_path, "qwen2", rope_scaling=scaling).max_positions == 131072


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("opt", {"architectures": ["OPTForCausalLM"]}, "OPTForCausalLM.*llama, mistral"),
        ("mamba", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*selective scan"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ("llama", {"rope_scaling": "linear"}, "config.json"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("llama", {"hidden_size": "big"}, "hidden_size"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 3]}}, "mrope_section"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen3", {"layer_types": ["linear_attention"] * 30}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 27}, "layer 5 has no layer like it"),
        ("gemma4_text", {"per_layer_config": {"3": {"sliding_window": 4}}}, "sliding_window"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 33}, "topk_group 1"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("muse_glimmer_text", {"layer_rope_theta": [5.0] * 30}, "layer_rope_theta"),
        ("phi3small", {"rope_position_scale": 0.5}, "rope_position_scale"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("phi3", {"rope_scaling": FACTORS | {"type": "longrope"}}, "short_factor.*16"),
        ("phimoe", long_rope(16), "short_mscale"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("nemotron_h", {"time_step_limit": [1, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"time_step_limit": "none"}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "MM"}, "without any attention"),
        ("nemotron_h", {"ssm_state_size": 256}, "128 at most"),
        ("nemotron_h", {"n_group": 3}, "topk_group"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "must divide its 24 heads"),
        ("qwen4_exp_text", {"ple_layer_ids": "2"}, "ple_layer_ids"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name_in_one_line(tmp_path, family, config, named):
    with pytest.raises(StartupError, match=named) as refusal:
        spec_of(tmp_path, family, **config)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("text", ["", "{", "[1]", "null"])
def test_a_damaged_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=r"config\.json"):
        read_spec(tmp_path)


def test_a_wrong_model_name_gets_one_line(tmp_path):
    for name in (str(tmp_path), str(tmp_path / "absent"), "no such model"):
        with pytest.raises(StartupError, match=name) as refusal:
            find_model(name)
        assert "\n" not in str(refusal.value)


def test_a_split_that_cannot_work_lists_the_sizes_that_can(tmp_path):
    spec = spec_of(tmp_path, "llama", num_attention_heads=12, num_key_value_heads=3, head_dim=8)
    spec.check_split(6)
    assert spec.layers[0].mixer.local_heads(6) == (2, 1)
    with pytest.raises(StartupError, match=r"use one of 1, 3, 6, 12$"):
        spec.check_split(2)
    with pytest.raises(StartupError, match=r"use one of 1, 2$"):
        spec_of(tmp_path, "qwen3_moe", moe_intermediate_size=6).check_split(4)


def test_the_front_end_reads_a_spec_without_torch_and_workers_need_no_transformers():
    script = """
import sys, engine.models.families, engine.models.checkpoint.source
assert "torch" not in sys.modules
import engine.models.checkpoint.weights
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_manuals_example_adds_a_working_family(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, scope := dict(vars(families)))
    monkeypatch.setitem(families.FAMILIES, "gemma", scope["gemma"])
    monkeypatch.setitem(FAMILIES, "gemma", FAMILIES["qwen3"])
    assert distance_from_transformers(save_tiny(tmp_path, "gemma", tokenizer=False)) < TOLERANCE
