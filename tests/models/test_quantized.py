"""Every format in every kind of layer: parity, mixed formats, updates, KV scales and bad files."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.errors import RequestError, StartupError
from engine.kernels.packed import FP8
from engine.models.checkpoint import weights
from engine.models.checkpoint.weights import update_weights
from engine.models.parallel import Group
from tests.models import packing
from tests.models.harness import (
    TOLERANCE,
    WEIGHT_ONLY,
    decoder_logits,
    distance,
    edit_config,
    load_decoder,
    load_reference,
    reference_logits,
)
from tests.models.packing import LAYOUTS, pack, read, write
from tests.tiny import save_tiny

# No size is a multiple of a block, and some hold several.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "initializer_range": 0.05}
QUERIES = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"


def save(folder, family="llama", **overrides):
    experts = {"moe_intermediate_size": 192} if family == "qwen3_moe" else {}
    return save_tiny(folder, family, tokenizer=False, **SIZES | experts | overrides)


def load(folder, group=None):
    return load_decoder(folder, group, ops=WEIGHT_ONLY)


def error(decoder, twin):
    return distance(decoder_logits(decoder), reference_logits(load_reference(twin)))


def formats(layer):
    products = [layer.mixer.qkv, layer.mixer.output, layer.mlp.up, layer.mlp.down]
    return [product.matrix.name for product in products]


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_ELEMENTS", 9000)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen2", "phi3", "phi", "gpt2", "mixtral", "qwen3_moe"])
def test_logits_equal_transformers_on_the_dequantized_weights(tmp_path, family, layout):
    folder = save(tmp_path / "model", family)
    unquantized = reference_logits(load_reference(folder))
    twin = pack(folder, layout)
    decoder = load(folder)
    assert error(decoder, twin) < TOLERANCE
    assert distance(decoder_logits(decoder), unquantized) > 100 * TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_matrix_dequantizes_to_the_checkpoints_values(folder, layout):
    expected = read(pack(folder, layout))[f"{DOWN}.weight"]
    torch.testing.assert_close(load(folder).layers[1].mlp.down.matrix.dequantize(), expected)


def test_gpt_osss_stacks_of_mxfp4_are_read_as_transformers_reads_them(tmp_path):
    folder = save_tiny(tmp_path, "gpt_oss", tokenizer=False)
    model = load_reference(folder)
    tensors = {name: tensor for name, tensor in read(folder).items() if not name.endswith("_proj")}
    generator = torch.Generator().manual_seed(0)
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            grid = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = torch.randint(256, (*grid, 16), generator=generator).byte()
            scales = torch.randint(119, 123, grid, generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    write(folder, tensors)
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": unquantized}
    decoder = load(edit_config(folder, quantization_config=config))
    assert decoder.layers[0].mlp.experts.down.name == "mxfp4"
    assert distance(decoder_logits(decoder), reference_logits(model)) < TOLERANCE


def test_stacks_of_fp8_experts_are_read_like_single_ones(tmp_path):
    folder = save(tmp_path / "model", "qwen3_moe", moe_intermediate_size=128)
    twin = pack(folder, "fp8 by block")
    singles = read(folder)
    tensors = {name: tensor for name, tensor in singles.items() if ".experts." not in name}
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        for stack, roles in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            for suffix in ("", "_scale_inv"):
                experts = [
                    torch.cat(
                        [singles[f"{prefix}.{e}.{role}_proj.weight{suffix}"] for role in roles]
                    )
                    for e in range(8)
                ]
                tensors[f"{prefix}.{stack}_proj{suffix}"] = torch.stack(experts)
    write(folder, tensors)
    assert error(load(folder), twin) < TOLERANCE


def test_formats_mix_by_layer_and_a_head_that_is_named_stays_packed(folder):
    eight = ["model.layers.0.self_attn", DOWN]
    four = ["lm_head", "model.language_model.layers.0.mlp"]
    layers = {name: {"quant_algo": "FP8"} for name in eight}
    layers |= {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in four}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    pack(folder, "fp8 by tensor", only=(*(f"0.self_attn.{x}_proj" for x in "qkvo"), DOWN))
    narrow = "lm_head", *(f"0.mlp.{role}_proj" for role in ("gate", "up", "down"))
    twin = pack(folder, "nvfp4", only=narrow, config=config)
    decoder = load(folder)
    assert formats(decoder.layers[0]) == ["fp8", "fp8", "nvfp4", "nvfp4"]
    assert formats(decoder.layers[1]) == ["plain", "plain", "plain", "fp8"]
    assert decoder.head.name == "nvfp4"
    assert error(decoder, twin) < TOLERANCE


def test_a_quantized_router_or_embedding_is_widened_with_a_warning(tmp_path, caplog):
    folder = save(tmp_path / "model", "qwen3_moe")
    twin = pack(folder, "gptq desc_act", only=("proj", "mlp.gate", "embed_tokens"))
    assert error(load(folder), twin) < TOLERANCE
    assert "held in torch.float32: model.embed_tokens.weight" in caplog.text


def test_an_experts_two_products_may_differ_in_format(tmp_path):
    folder = save(tmp_path / "model", "mixtral")
    layers = {"w1": "NVFP4", "w3": "NVFP4", "w2": "FP8"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    pack(folder, "nvfp4", only=("w1", "w3"))
    twin = pack(folder, "fp8 by tensor", only=("w2",), config=config)
    experts = (decoder := load(folder)).layers[0].mlp.experts
    assert (experts.up.name, experts.down.name) == ("nvfp4", "fp8")
    assert error(decoder, twin) < TOLERANCE


@pytest.mark.parametrize("layout", ["fp8 by row", "fp8 by block"])
@pytest.mark.parametrize("family", ["phi", "qwen3_moe"])
def test_fp8_inputs_are_rounded_by_token_or_by_group(tmp_path, family, layout):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    folder = save(tmp_path / "model", family, **sizes)
    model = load_reference(pack(folder, layout))
    weight_only = reference_logits(model)
    routers = {id(weight) for name, weight in model.named_parameters() if ".gate." in name}
    block = 1, 128 if "block" in layout else None

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_product = function is torch.nn.functional.linear
            if is_product and id(args[1]) not in {*routers, id(model.lm_head.weight)}:
                x = args[0]
                args = packing.fp8(x.flatten(0, -2), block)[1].view_as(x), *args[1:]
            return function(*args, **kwargs or {})

    with Rounding():
        expected = reference_logits(model)
    # Float32 noise can tip a rounding, so the bound is a share of what rounding changes.
    ours = decoder_logits(load_decoder(folder))
    assert (ours - expected).abs().median() < 0.2 * (weight_only - expected).abs().median()


@pytest.mark.parametrize(
    ("layout", "width", "held"),
    [
        ("fp8 by block", 256, (8, 256, 192)),
        ("fp8 by block", 384, (4, 768, 192)),
        ("int4", 128, (4, 256, 192)),
        ("nvfp4", 96, (4, 192, 192)),
        ("awq", 128, (8, 128, 192)),
        ("gptq desc_act", 128, (4, 256, 192)),
    ],
)
def test_a_split_that_would_cut_a_block_places_whole_experts(tmp_path, layout, width, held):
    pack(folder := save(tmp_path / "model", "qwen3_moe", moe_intermediate_size=width), layout)
    assert load(folder, Group(1, 2)).layers[0].mlp.experts.up.shape == held


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_update_takes_packed_or_wide_weights_and_keeps_every_address(tmp_path, layout):
    first, second = (save(tmp_path / f"{seed}", "qwen3_moe", seed=seed) for seed in (0, 1))
    wide = load_reference(first).state_dict()
    twins = pack(first, layout), pack(second, layout)
    decoder = load(first)
    addresses = [tensor.data_ptr() for tensor in decoder.shard.tensors]
    update_weights(decoder, second)
    assert error(decoder, twins[1]) < TOLERANCE
    update_weights(decoder, read(first))
    assert error(decoder, twins[0]) < TOLERANCE

    def rounding_error():
        held = decoder.layers[1].mlp.experts.up.dequantize()
        return (held - wide["model.layers.1.mlp.experts.gate_up_proj"]).norm()

    writers = rounding_error()
    update_weights(decoder, second)
    update_weights(decoder, wide)
    assert rounding_error() < 1.05 * writers
    assert [tensor.data_ptr() for tensor in decoder.shard.tensors] == addresses


@pytest.mark.parametrize(
    ("held", "given", "named"),
    [
        ("int4", "nvfp4", "is nvfp4, and the model holds it in int4"),
        ("int4", "awq", "has zero points"),
        ("awq", "gptq desc_act", "groups out of order"),
        ("fp8 by row", "fp8 by block", r"blocks of \(128, 128\)"),
    ],
)
def test_an_update_is_never_rounded_a_second_time(folder, tmp_path, held, given, named):
    twin = pack(folder, held)
    pack(other := save(tmp_path / "other", seed=1), given)
    decoder = load(folder)
    with pytest.raises(RequestError, match=named):
        update_weights(decoder, other)
    assert error(decoder, twin) < TOLERANCE


def test_fused_matrices_must_share_their_order(folder):
    twin = pack(folder, "gptq desc_act")
    decoder = load(folder)
    tensors = read(folder)
    queries = {name: tensor for name, tensor in tensors.items() if name.startswith(QUERIES)}
    update_weights(decoder, queries)
    queries[f"{QUERIES}.g_idx"] = queries[f"{QUERIES}.g_idx"].flip(0)
    with pytest.raises(RequestError, match=r"q_proj.*same g_idx"):
        update_weights(decoder, queries)
    assert error(decoder, twin) < TOLERANCE
    write(folder, tensors | queries)
    with pytest.raises(StartupError, match="same g_idx"):
        load(folder)


@pytest.mark.parametrize(
    ("suffix", "tensor", "named"),
    [
        ("g_idx", torch.zeros(320, dtype=torch.int32), "g_idx must put 32 columns"),
        ("g_idx", None, f"lacks {DOWN}.g_idx"),
        ("scales", torch.ones(5, 192), r"scales has shape \(5, 192\), not \(10, 192\)"),
        ("qzeros", torch.ones(10, 24), "qzeros is torch.float32, not torch.int32"),
        ("qweight", None, f"lacks {DOWN}.weight"),
        ("bias", torch.ones(192), f"no use for {DOWN}.bias"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, suffix, tensor, named):
    pack(folder, "gptq desc_act")
    changed = read(folder) | {f"{DOWN}.{suffix}": tensor}
    write(folder, {name: kept for name, kept in changed.items() if kept is not None})
    with pytest.raises(StartupError, match=named):
        load(folder)


def test_the_zero_biases_that_old_gptq_files_hold_are_left_out(folder):
    twin = pack(folder, "gptq desc_act")
    write(folder, read(folder) | {f"{DOWN}.bias": torch.zeros(192)})
    assert error(load(folder), twin) < TOLERANCE


def test_a_truncated_file_names_the_tensor_that_it_ends_in(folder):
    pack(folder, "awq")
    path = folder / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: data.index(read(folder)[f"{DOWN}.qweight"].numpy().tobytes()) + 9])
    with pytest.raises(StartupError, match=f"ends inside {DOWN}.qweight"):
        load(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dummy_weights_are_the_same_draw_in_any_format(folder, layout):
    plain = load_decoder(folder, load_format="dummy").layers[1].mlp.down.matrix.dequantize()
    edit_config(folder, quantization_config=LAYOUTS[layout][0])
    small = load_decoder(folder, load_format="dummy").layers[1].mlp.down.matrix.dequantize()
    assert 0 < (small - plain).norm() < 0.15 * plain.norm()


@pytest.mark.parametrize(
    "names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",)]
)
def test_kv_scales_keep_large_keys_and_values_from_saturating_an_fp8_cache(folder, names):
    tensors = read(folder)
    for name, tensor in tensors.items():
        tensor *= 1e3 ** (
            ("k_proj" in name or "v_proj" in name) - ("q_proj" in name or "o_proj" in name)
        )
    write(folder, tensors)
    exact = reference_logits(load_reference(pack(folder, "awq")))

    def cache_error():
        return (decoder_logits(load(folder), cache_type=FP8) - exact).abs().mean()

    unscaled = cache_error()
    scales = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor([10.0 + layer, 30.0 + index])
        for layer in (0, 1)
        for index, name in enumerate(names)
    }
    write(folder, read(folder) | scales)
    assert cache_error() < 0.2 * unscaled
    assert distance(decoder_logits(load(folder)), exact) < 10 * TOLERANCE
    assert load(folder, Group(1, 2)).layers[1].mixer.kv_scales[0].tolist() == [30.0]


def test_kv_scales_come_with_an_update_and_outlast_one_that_has_none(folder, tmp_path):
    decoder = load_decoder(folder, quantization="fp8")
    twin = pack(folder, "fp8 by row")
    scales = {f"model.layers.{n}.self_attn.kv_scale": torch.tensor(0.25) for n in (0, 1)}
    write(folder, read(folder) | scales)
    for update in (folder, twin):
        update_weights(decoder, update)
        assert decoder.layers[1].mixer.kv_scales.eq(0.25).all()


def test_fp8_tensors_that_no_config_declares_load_and_update_under_the_setting(folder):
    twin = pack(folder, "fp8 by row")
    edit_config(folder, drop=["quantization_config"])
    decoder = load_decoder(folder, ops=WEIGHT_ONLY, quantization="fp8")
    update_weights(decoder, folder)
    assert error(decoder, twin) < TOLERANCE


@pytest.mark.parametrize(
    ("scale", "named"),
    [(0.5, "lacks model.layers.0.self_attn.v_scale"), (0.0, "k_scale must be a positive")],
)
def test_kv_scales_come_all_or_none_and_positive(folder, scale, named):
    pack(folder, "fp8 by row")
    write(folder, read(folder) | {"model.layers.0.self_attn.k_scale": torch.tensor(scale)})
    with pytest.raises(StartupError, match=named):
        load(folder)
