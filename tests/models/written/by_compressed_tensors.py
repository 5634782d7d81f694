"""Checkpoints saved by compressed-tensors, through the calls that llm-compressor makes.

llm-compressor's observers are replaced by plain minima and maxima, which the library turns into
scales and zero points.
"""

import re

import compressed_tensors
import plain
import torch
from compressed_tensors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization import dequantize as apply_scales
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": plain.GROUP}
PRESETS = {
    "ct-fp8-row": "FP8_DYNAMIC",
    "ct-fp8-tensor": "FP8",
    "ct-fp8-block": "FP8_BLOCK",
    "ct-nvfp4": "NVFP4",
    "ct-mxfp4": "MXFP4A16",
}
WEIGHTS_ONLY = {
    "ct-fp8-naive": FP8 | {"strategy": "channel"},
    "ct-int4": INT4,
    "ct-int4-zeros": INT4 | {"symmetric": False},
    "ct-int4-actorder": INT4 | {"actorder": "group"},
    "ct-int4-experts": INT4,
}


def recipe(name):
    if name in PRESETS:
        schemes = [preset_name_to_scheme(PRESETS[name], ["Linear"])]
    elif name in WEIGHTS_ONLY:
        schemes = [QuantizationScheme(targets=["Linear"], weights=WEIGHTS_ONLY[name])]
    else:
        schemes = [
            preset_name_to_scheme("FP8_DYNAMIC", [r"re:.*self_attn\.[qkvo]_proj$"]),
            QuantizationScheme(targets=[r"re:.*mlp\.(gate|up|down)_proj$"], weights=INT4),
        ]
    return QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes)},
        ignore=["lm_head", "re:.*mlp.gate$"],
        kv_cache_scheme=FP8 if name == "ct-fp8-tensor" else None,
    )


def with_linear_experts():
    """Qwen3-MoE with a Linear for each expert's projections. It can be saved but not run."""
    model = plain.build(
        torch.bfloat16,
        "qwen3_moe",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    )
    experts = torch.nn.ModuleList(Qwen3MoeMLP(model.config, 64) for _ in range(4))
    model.model.layers[0].mlp.experts = experts.to(torch.bfloat16)
    plain.fill(model)
    return model


def observe(model):
    """Each projection's input, and the cached keys and values."""
    inputs = {}
    hooks = [
        layer.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0]}))
        for name, layer in plain.projections(model).items()
    ]
    cache = model(plain.TOKENS[None], use_cache=True).past_key_values.layers[0]
    for hook in hooks:
        hook.remove()
    return inputs, {"k_scale": cache.keys, "v_scale": cache.values}


def by_scale(layer, args):
    """The weight, with the values that share a scale along its last axis."""
    weight = layer.weight
    if args.strategy == "tensor":
        return weight.reshape(1, -1)
    if args.strategy == "channel":
        return weight[:, None]
    if args.strategy == "block":
        rows, columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        return padded.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
    if args.actorder == "group":
        weight = weight[:, layer.weight_g_idx.argsort()]
    return weight.unflatten(1, (-1, args.group_size))


def calibrate(name, layers, inputs):
    layer = layers[name]
    args = layer.quantization_scheme.weights
    if args.actorder == "group":
        layer.weight_g_idx.copy_(plain.shuffled_groups(name, layer.in_features))
    global_scale = None
    if args.strategy == "tensor_group":
        # Projections that a server fuses share a global scale, as in llm-compressor.
        fused = [v.weight for k, v in layers.items() if plain.input_of(k) == plain.input_of(name)]
        global_scale = generate_gparam(*torch.cat(fused).aminmax())
        layer.weight_global_scale.copy_(global_scale)
    scale, zero = calculate_qparams(*by_scale(layer, args).aminmax(dim=-1), args, global_scale)
    layer.weight_scale.copy_(scale)
    if not args.symmetric:
        layer.weight_zero_point.copy_(zero)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.copy_(generate_gparam(*inputs[name].aminmax()))
    if hasattr(layer, "input_scale"):
        args = layer.quantization_scheme.input_activations
        layer.input_scale.copy_(calculate_qparams(*inputs[name].aminmax(), args)[0])


def write(name, folder):
    if name == "ct-int4-experts":
        model, inputs, cached = with_linear_experts(), {}, {}
    else:
        model = plain.build(torch.bfloat16, **plain.RAGGED if name == "ct-fp8-block" else {})
        inputs, cached = observe(model)
    original = plain.weights_of(model)

    config = recipe(name)
    apply_quantization_config(model, config)
    layers = plain.projections(model)
    for layer in layers:
        calibrate(layer, layers, inputs)
    if config.kv_cache_scheme:
        for key, states in cached.items():
            scale, _ = calculate_qparams(*states.aminmax(), config.kv_cache_scheme)
            getattr(model.model.layers[0].self_attn, key).copy_(scale)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
    compressor.update_config(folder)
    return original


def dequantize(layer, tensors, config):
    groups = list(config["config_groups"].values())
    if len(groups) > 1:
        groups = [g for g in groups if re.match(g["targets"][0].removeprefix("re:"), layer)]
    (group,) = groups
    scheme = QuantizationScheme.model_validate(group)
    if tensors["weight_scale"].dtype == torch.bfloat16:
        tensors["weight_scale"] = tensors["weight_scale"].float()
    if compressed_tensors.__version__.startswith("0.13."):
        compressor = BaseCompressor.load_from_registry(group["format"])
        return compressor.decompress_weight(tensors, scheme.weights)

    compressor = BaseCompressor.get_value_from_registry(group["format"])
    restored = compressor.decompress(tensors, scheme)
    if "fp4" not in group["format"]:
        return restored["weight"]

    # decompress() gives FP4 weights in bfloat16, so its last step is repeated in float32. The
    # block scales that it decoded are exact in bfloat16.
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    shape = restored["weight"].shape
    weight = apply_scales(
        unpack_fp4_from_uint8(tensors["weight_packed"], *shape, dtype=torch.float32),
        restored["weight_scale"].float(),
        args=scheme.weights,
        global_scale=tensors.get("weight_global_scale"),
    )
    assert torch.equal(weight.bfloat16(), restored["weight"])
    return weight
