"""Checkpoints calibrated and exported by NVIDIA's Model Optimizer."""

import copy

import modelopt.torch.quantization as mtq
import plain
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

PRESETS = {
    "modelopt-fp8": mtq.FP8_DEFAULT_CFG,
    "modelopt-fp8-row": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "modelopt-fp8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "modelopt-nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "modelopt-mixed": mtq.NVFP4_MLP_ONLY_CFG,
}


def recipe(name):
    config = copy.deepcopy(PRESETS[name])
    if name == "modelopt-fp8":
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    if name == "modelopt-mixed":
        config["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": {"num_bits": (4, 3)}}
            for kind in ["weight", "input"]
        ]
    return config


def write(name, folder):
    model = plain.build(torch.bfloat16, **plain.RAGGED if name == "modelopt-fp8-block" else {})
    original = plain.weights_of(model)
    mtq.quantize(model, recipe(name), lambda model: model(plain.TOKENS[None]))
    export_hf_checkpoint(model, export_dir=folder)
    return original


def dequantize(layer, tensors, config):
    weight, scale = tensors["weight"], tensors["weight_scale"]
    if weight.dtype == torch.uint8:
        shape = torch.Size([weight.shape[0], 2 * weight.shape[1]])
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
        )
    packed = FP8QTensor(weight.shape, torch.float32, weight)
    if scale.ndim == 4:
        return packed.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return packed.dequantize(scale=scale.reshape(-1, 1))
