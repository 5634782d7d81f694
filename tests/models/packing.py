"""Rewrites any checkpoint in a writer's layout, and saves a plain twin with the same weights.

`test_written.py` checks the same layouts on files from the writers' own libraries.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.mxfp4 import FP4_VALUES

FP8 = torch.float8_e4m3fn
MATRICES = ("proj", "fc1", "fc2", "dense", "c_attn", "c_fc", "w1", "w2", "w3")


def fp8(weight, block, name="weight_scale"):
    rows, columns = weight.shape
    height, width = block[0] or rows, block[1] or columns
    padded = functional.pad(weight, (0, -columns % width, 0, -rows % height))
    scales = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).abs().amax((1, 3))
    scales = scales.clamp(min=1e-9) / 448
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    codes = (weight / spread).to(FP8)
    return {"weight": codes, name: scales}, codes.float() * spread


def int4(weight, layout, group=32, symmetric=False, shuffled=False):
    columns = weight.shape[1]
    group = group or columns
    groups = torch.arange(columns) // group
    if shuffled:  # By the width alone, so that matrices with one input agree.
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    members = [weight[:, groups == index] for index in range(int(groups.max()) + 1)]
    high = torch.stack([part.amax(1).clamp(min=0) for part in members], 1)
    low = torch.stack([part.amin(1).clamp(max=0) for part in members], 1)
    if symmetric:
        high = high.maximum(-low)
        low = -high
    scales = ((high - low) / 15).clamp(min=1e-4).bfloat16().float()  # Any model type holds them.
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    restored = (codes - zeros[:, groups]) * scales[:, groups]
    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
        return tensors | {"scales": scales.T}, restored
    if layout == "gptq":
        tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T) - 0x11111111}
        return tensors | {"scales": scales.T, "g_idx": groups.int()}, restored
    tensors = {"weight_packed": words(codes), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T).T
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, restored


def words(codes, order=range(8)):
    eights = functional.pad(codes.long(), (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[..., code] << 4 * place for place, code in enumerate(order)).int()


def fp4(weight, group):
    groups = weight.unflatten(1, (-1, group))
    exact = groups.abs().amax(2).clamp(min=1e-9) / 6
    if group == 32:
        exponents = exact.log2().ceil()
        tensors, scales = {"weight_scale": (exponents + 127).byte()}, exponents.exp2()
    else:
        overall = exact.max() / 448
        narrow = (exact / overall).clamp(2**-6, 448).to(FP8)
        tensors = {"weight_scale": narrow, "weight_scale_2": overall}
        scales = narrow.float() * overall
    table = torch.tensor(FP4_VALUES)
    codes = ((groups / scales[..., None])[..., None] - table).abs().argmin(-1)
    pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).byte()
    tensors["weight_packed" if group == 32 else "weight"] = pairs
    return tensors, (table[codes] * scales[..., None]).flatten(1)


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def compressed_int4(**options):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    return compressed("pack-quantized", **weights | options)


EIGHT_BITS = {"type": "float", "num_bits": 8}
# By name: the config, and what packs a matrix.
LAYOUTS = {
    "fp8 by row": (
        compressed("float-quantized", EIGHT_BITS, strategy="channel", **EIGHT_BITS),
        partial(fp8, block=(1, None)),
    ),
    "fp8 by tensor": ({"quant_algo": "FP8"}, partial(fp8, block=(None, None))),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
    ),
    "int4": (compressed_int4(group_size=128), partial(int4, layout="", group=128, symmetric=True)),
    "int4 by row": (
        compressed_int4(strategy="channel", symmetric=False),
        partial(int4, layout="", group=None),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64},
        partial(int4, layout="awq", group=64),
    ),
    "gptq desc_act": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
        partial(int4, layout="gptq", shuffled=True),
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", type="float", num_bits=4), partial(fp4, group=32)),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(fp4, group=16)),
}


def pack(folder, layout, *, only=MATRICES, config=None):
    """Quantize the modules whose names end in `only`. Returns the plain twin's folder."""
    usual_config, packer = LAYOUTS[layout]
    twin = folder.with_name(f"{folder.name} twin")
    if not twin.exists():
        shutil.copytree(folder, twin)
    tensors, plain = (read(place) for place in (folder, twin))
    for name in list(tensors):
        module = name.removesuffix(".weight")
        if module.endswith(only):
            is_transposed = ".c_" in name  # GPT-2's, which only FP8 stores as they are.
            weight = tensors.pop(name).float()
            pieces, restored = packer(weight.T if is_transposed else weight)
            if is_transposed and layout.startswith("fp8"):
                pieces["weight"] = pieces["weight"].T
            tensors |= {f"{module}.{suffix}": piece for suffix, piece in pieces.items()}
            plain[name] = restored.T if is_transposed else restored
    write(folder, tensors)
    write(twin, plain)
    path = folder / "config.json"
    declared = {"quantization_config": config or usual_config}
    path.write_text(json.dumps(json.loads(path.read_text()) | declared))
    return twin


def read(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def write(folder, tensors):
    whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(whole, folder / "model.safetensors", {"format": "pt"})
