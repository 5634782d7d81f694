"""What a config says of its quantization, before any weight is fetched."""

import json

import pytest
import torch

from benchmarks.shapes import SHAPES
from engine.errors import StartupError
from engine.kernels.ops import Ops
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.parallel import Group
from engine.protocol.quantization import FP8_BY_ROW, PLAIN, NameRule
from tests.models.packing import EIGHT_BITS, LAYOUTS, compressed, compressed_int4

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
BLOCKS, _ = LAYOUTS["fp8 by block"]
QUERIES = "model.layers.3.self_attn.q_proj"
DOWN = "model.layers.3.mlp.down_proj"


def spec_with(folder, quantization, setting="auto", **changes):
    config = SHAPES["8b"] | {"quantization_config": quantization} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder, setting)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        (GPTQ | {"bits": 8}, "bits=8"),
        (GPTQ | {"group_size": 24}, "group_size 24"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "bits=3"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (BLOCKS | {"weight_block_size": [128, 100]}, r"weight_block_size \[128, 100\]"),
        (compressed("int-quantized", type="int", num_bits=8), "format 'int-quantized'"),
        (compressed_int4(num_bits=8), "got 8-bit ints"),
        (compressed_int4(strategy="tensor"), "strategy 'tensor'"),
        (compressed_int4(inputs=EIGHT_BITS), "input_activations"),
        (compressed("float-quantized", strategy="group", **EIGHT_BITS), "strategy 'group'"),
        (compressed("float-quantized", symmetric=False, **EIGHT_BITS), "symmetric=False"),
        (compressed_int4() | {"transform_config": {"config_groups": 1}}, "transform_config"),
        (compressed_int4() | {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme"),
        (compressed_int4() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "groups of 16"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo 'NVFP4'"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (AWQ | {"modules_to_not_convert": "lm_head"}, "modules_to_not_convert must be a list"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(tmp_path, config, named):
    with pytest.raises(StartupError, match=named):
        spec_with(tmp_path, config)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ('{"quantization": {"quant_algo": "INT8"}}', "quant_algo 'INT8'"),
        ("[", "not a readable"),
        ('{"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {}}}', "quant_algo None"),
    ],
)
def test_a_fault_in_modelopts_own_file_names_that_file(tmp_path, content, named):
    (tmp_path / "hf_quant_config.json").write_text(content)
    with pytest.raises(StartupError, match=f"hf_quant_config.json.* {named}"):
        spec_with(tmp_path, None)


def test_gptq_changes_or_skips_the_modules_that_it_names(tmp_path):
    dynamic = {r"-:.*\.3\.self_attn.*": {}, r"+:.*down_proj": {"group_size": 32}}
    found = spec_with(tmp_path, GPTQ | {"dynamic": dynamic, "lm_head": True}).quantization
    assert found.scheme_of(QUERIES) == PLAIN
    assert found.scheme_of(DOWN).block == (1, 32)
    assert found.scheme_if_named("lm_head").block == (1, 128)
    listed = {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}
    found = spec_with(tmp_path, GPTQ | listed).quantization
    assert [found.scheme_of(name).format for name in (QUERIES, DOWN)] == ["int4", "plain"]


@pytest.mark.parametrize(
    "entry", [r"re:model\.language_model\.layers\.3\.mlp.*", "re:language_model.model.layers.3.mlp"]
)
def test_a_regex_may_spell_out_the_wrapper_of_a_multimodal_model(tmp_path, entry):
    found = spec_with(tmp_path, compressed_int4() | {"ignore": [entry]}).quantization
    assert [found.scheme_of(name).format for name in (QUERIES, DOWN)] == ["int4", "plain"]


@pytest.mark.parametrize(
    ("config", "entry"),
    [
        (AWQ, "model.layers.3.mlp."),
        (AWQ, "mlp.down"),
        (BLOCKS, r".*layers\.3\.mlp"),
        (GPTQ, "3.mlp."),
        (GPTQ, "down_proj"),
    ],
)
def test_a_list_of_unquantized_modules_is_read_as_its_writer_reads_it(tmp_path, config, entry):
    found = spec_with(tmp_path, config | {"modules_to_not_convert": [entry]}).quantization
    assert found.scheme_of(DOWN) == PLAIN != found.scheme_of(QUERIES)


def test_a_name_beats_a_regex_of_an_earlier_group_and_a_broad_one_spares_the_head(tmp_path):
    group = compressed_int4()["config_groups"]["group_0"]
    groups = {
        "broad": group | {"targets": ["re:.*language_model.*_proj$", "re:.*head"]},
        "named": compressed_int4(group_size=64)["config_groups"]["group_0"] | {"targets": [DOWN]},
    }
    config = compressed_int4() | {"config_groups": groups, "ignore": []}
    found = spec_with(tmp_path, config).quantization
    assert [found.scheme_of(name).block for name in (QUERIES, DOWN)] == [(1, 32), (1, 64)]
    assert found.scheme_if_named("lm_head") == PLAIN


def test_a_list_of_every_expert_becomes_one_set_of_names(tmp_path):
    """ModelOpt lists 41,000 modules for Nemotron-3-Super. A regex would try all for each."""
    experts = [f"layers.{n // 500}.mixer.experts.{n % 500}.up_proj" for n in range(20_000)]
    layers = {f"backbone.{name}": {"quant_algo": "NVFP4"} for name in experts}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    found = spec_with(tmp_path, config).quantization
    assert [type(rule) for rule in found.rules] == [NameRule]
    assert {found.scheme_of(f"model.{name}").format for name in experts} == {"nvfp4"}
    assert found.scheme_of("model.layers.1.mixer.experts.500.up_proj") == PLAIN


def test_an_older_compressed_tensors_config_is_read(tmp_path):
    older = compressed_int4() | {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}
    assert spec_with(tmp_path, None, compression_config=older).quantization.default.format == "int4"


def test_the_fp8_setting_keeps_fp8_blocks_and_refuses_four_bits(tmp_path):
    assert spec_with(tmp_path, None, "fp8").quantization.scheme_of(DOWN) == FP8_BY_ROW
    assert spec_with(tmp_path, BLOCKS, "fp8").quantization.scheme_of(DOWN).block == (128, 128)
    with pytest.raises(StartupError, match="can't convert a checkpoint in int4"):
        spec_with(tmp_path, AWQ, "fp8")


def test_a_70b_shape_in_int4_takes_half_of_an_80_gb_card(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    spec = spec_with(tmp_path, AWQ, num_hidden_layers=80, **sizes)
    shard = Decoder(spec, Ops(), Group(), "meta", torch.bfloat16, 128).shard
    assert 39e9 < sum(tensor.nbytes for tensor in shard.tensors) < 41e9
