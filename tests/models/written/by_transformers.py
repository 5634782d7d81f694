"""A checkpoint in transformers' own fine-grained FP8, the layout of DeepSeek-V3 and Qwen3-FP8."""

import types

import plain
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def write(name, folder):
    model = plain.build(torch.bfloat16, **plain.WHOLE_BLOCKS)
    original = plain.weights_of(model)
    # Fp8Quantize takes whole blocks only, and the attention's matrices are smaller than one.
    attention = [layer for layer in plain.projections(model) if "self_attn" in layer]
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", *attention])
    quantize = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    packed = quantize.convert({key: value for key, value in original.items() if ".mlp." in key})
    save_file(original | packed, folder / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    return original


def dequantize(layer, tensors, config):
    packed = tensors["weight"], tensors["weight_scale_inv"]
    return Fp8Dequantize(None)._dequantize_one(*packed, torch.float32)
