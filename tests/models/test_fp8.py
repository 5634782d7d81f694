"""FP8 weights: made while loading or read from a checkpoint."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from engine import LLM, SamplingParams
from engine.errors import RequestError, StartupError
from engine.models.checkpoint import weights
from engine.models.checkpoint.weights import update_weights
from engine.models.families import read_spec
from engine.models.parallel import Group
from tests.models.harness import (
    TOKENS,
    decoder_logits,
    edit_config,
    load_decoder,
    load_reference,
    reference_logits,
)
from tests.tiny import save_tiny

FP8 = torch.float8_e4m3fn
DOWN = "model.layers.1.mlp.down_proj.weight"
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}


def compressed_tensors(weights=(), inputs=(), **more):
    scheme = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": scheme | {"strategy": "channel"} | dict(weights),
        "input_activations": scheme | {"strategy": "token", "dynamic": True} | dict(inputs),
    }
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


def split(tensor, dim):
    """FP8 values and their scales: one along `dim`, or one in all for None."""
    scales = tensor.abs().amax(dim, keepdim=dim is not None) / 448
    return (tensor / scales).to(FP8), scales


def rounded(tensor, dim):
    values, scales = split(tensor, dim)
    return values.float() * scales


def emulated_logits(folder, per_tensor=False):
    """transformers, with the weights and the inputs of each layer's products rounded to FP8."""
    model = load_reference(folder)
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            dim = None if per_tensor else int(isinstance(module, torch.nn.Linear))
            module.weight.data = rounded(module.weight.data, dim)
            module.register_forward_pre_hook(lambda module, args: rounded(args[0], -1))
    return reference_logits(model)


def assert_emulates(decoder, expected, unquantized):
    """Float32 noise can tip a rounding, so the bound is a share of what quantizing changes."""
    logits = decoder_logits(decoder)
    assert (logits - expected).abs().mean() < 0.2 * (unquantized - expected).abs().mean()


def convert(folder, config, per_tensor=False, keep=()):
    """Rewrite a checkpoint in FP8."""
    tensors = {k: tensor.clone() for k, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("proj.weight") and name not in keep]:
        tensors[name], tensors[f"{name}_scale"] = split(tensors[name], None if per_tensor else 1)
        if per_tensor:
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.1)
    save_file(tensors, folder / "model.safetensors")
    return edit_config(folder, quantization_config=config)


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path / "model", tokenizer=False)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_ELEMENTS", 750)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "phi", "phi3", "gpt2"])
def test_weights_are_quantized_while_loading(tmp_path, family):
    plain = reference_logits(load_reference(save_tiny(tmp_path, family, tokenizer=False)))
    assert_emulates(load_decoder(tmp_path, quantization="fp8"), emulated_logits(tmp_path), plain)


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
@pytest.mark.parametrize("config", [PER_TENSOR, compressed_tensors()], ids=["tensor", "channel"])
def test_fp8_checkpoints_load_with_their_own_scales(tmp_path, family, config):
    plain = reference_logits(load_reference(save_tiny(tmp_path, family, tokenizer=False)))
    expected = emulated_logits(tmp_path, config is PER_TENSOR)
    assert_emulates(load_decoder(convert(tmp_path, config, config is PER_TENSOR)), expected, plain)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_rank_gets_the_scales_of_its_own_rows(tmp_path, from_checkpoint):
    def matrices(layer):
        products = [layer.mixer.qkv, layer.mixer.output, layer.mlp.up, layer.mlp.down]
        return [product.matrix for product in products]

    plain = load_decoder(save_tiny(tmp_path, "phi3", tokenizer=False), Group(1, 2))
    if from_checkpoint:
        convert(tmp_path, compressed_tensors())
    small = load_decoder(tmp_path, Group(1, 2), quantization="fp8")
    for ours, exact in zip(matrices(small.layers[1]), matrices(plain.layers[1]), strict=True):
        torch.testing.assert_close(ours.dequantize(), exact.weight, rtol=2**-4, atol=1e-6)


def test_dummy_weights_are_the_same_draw_quantized(folder):
    plain = load_decoder(folder, load_format="dummy").layers[1].mixer.qkv.matrix
    small = load_decoder(folder, load_format="dummy", quantization="fp8").layers[1].mixer.qkv.matrix
    assert small.name == "fp8"
    assert torch.equal(small.dequantize(), rounded(plain.weight, 1))


def test_updates_take_wide_or_fp8_weights(folder, tmp_path):
    other = save_tiny(tmp_path / "other", seed=1, tokenizer=False)
    decoder = load_decoder(folder, quantization="fp8")
    before = decoder_logits(decoder)
    update_weights(decoder, load_reference(other).state_dict())
    after = decoder_logits(decoder)
    assert torch.equal(after, decoder_logits(load_decoder(other, quantization="fp8")))
    values = torch.ones(64, 96, dtype=FP8)
    for bad, named in [
        ({DOWN: values}, "lacks .*weight_scale"),
        ({f"{DOWN}_scale": torch.ones(64)}, "no use for .*weight_scale"),
        ({DOWN: values, f"{DOWN}_scale_inv": torch.ones(2, 3)}, r"shape \(2, 3\), not"),
        ({"lm_head.weight": torch.ones(301, 64, dtype=FP8)}, r"lacks lm_head\.weight_scale"),
    ]:
        with pytest.raises(RequestError, match=named):
            update_weights(decoder, bad)
    assert torch.equal(decoder_logits(decoder), after)
    update_weights(decoder, convert(folder, compressed_tensors()))
    assert torch.equal(decoder_logits(decoder), before)


def test_layers_that_a_checkpoint_leaves_wide_are_converted_only_on_request(folder):
    expected = decoder_logits(load_decoder(folder, quantization="fp8"))
    convert(folder, compressed_tensors(), keep=[DOWN])
    with pytest.raises(StartupError, match=f"leaves {DOWN} out of FP8"):
        load_decoder(folder)
    assert torch.equal(decoder_logits(load_decoder(folder, quantization="fp8")), expected)


@pytest.mark.parametrize(
    "config",
    [
        compressed_tensors(ignore=["lm_head", DOWN.removesuffix(".weight")]),
        compressed_tensors(ignore=[r"re:.*layers\.1\..*down_proj$"]),
        PER_TENSOR | {"ignored_layers": [DOWN.removesuffix(".weight")]},
        PER_TENSOR | {"ignored_layers": ["language_model.model.layers.1.*.down_proj"]},
        PER_TENSOR | {"modules_to_not_convert": ["1.mlp.down_proj"]},
    ],
    ids=["name", "regex", "ignored_layers", "wrapped glob", "suffix"],
)
def test_a_module_that_the_checkpoint_lists_as_unquantized_stays_plain(folder, config):
    wide = load_file(folder / "model.safetensors")[DOWN].clone()
    decoder = load_decoder(convert(folder, config, keep=[DOWN]))
    first, second = (layer.mlp.down.matrix for layer in decoder.layers)
    assert first.name == "fp8"
    assert torch.equal(second.weight, wide)
    assert load_decoder(folder, quantization="fp8").layers[1].mlp.down.matrix.name == "fp8"


def test_a_listed_module_and_its_product_are_plain_even_if_the_file_has_them_in_fp8(folder):
    queries = load_file(folder / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    expected = rounded(queries, 1)
    decoder = load_decoder(convert(folder, compressed_tensors(ignore=["re:.*k_proj"])))
    assert torch.equal(decoder.layers[0].mixer.qkv.matrix.weight[:64], expected)
    with pytest.raises(StartupError, match="not a regex"):
        read_spec(edit_config(folder, quantization_config=compressed_tensors(ignore=["re:("])))


def test_a_matrix_dequantizes_to_the_checkpoints_rounded_values(folder):
    expected = rounded(load_file(folder / "model.safetensors")[DOWN], 1)
    decoder = load_decoder(convert(folder, compressed_tensors()))
    assert torch.equal(decoder.layers[1].mlp.down.matrix.dequantize(), expected)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (compressed_tensors(weights={"type": "int"}), "weights must be 8-bit floats"),
        (compressed_tensors(inputs={"num_bits": 16}), "input_activations"),
        (compressed_tensors(format="pack-quantized"), "pack-quantized"),
        (compressed_tensors(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
    ],
)
def test_other_quantized_layouts_are_refused_by_name(folder, config, named):
    with pytest.raises(StartupError, match=named):
        read_spec(edit_config(folder, quantization_config=config))


def test_a_size_that_fp8_cannot_hold_is_refused_by_name(tmp_path):
    save_tiny(tmp_path, tokenizer=False, intermediate_size=100)
    with pytest.raises(StartupError, match=r"multiples of 16.*gate_proj is 200 by 64"):
        LLM(tmp_path, device="cpu", skip_tokenizer_init=True, quantization="fp8")


def test_the_setting_and_an_fp8_checkpoint_both_reach_the_worker(folder):
    def score(**settings):
        with LLM(folder, device="cpu", skip_tokenizer_init=True, **settings) as llm:
            params = SamplingParams(temperature=0, logprobs=0, max_tokens=4)
            return llm.generate([TOKENS], params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    plain, quantized = score(), score(quantization="fp8")
    convert(folder, compressed_tensors())
    assert score() == quantized != plain
