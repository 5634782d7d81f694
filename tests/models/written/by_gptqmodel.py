"""Checkpoints packed by GPTQModel, rounded to nearest without GPTQ's error correction."""

import plain
import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)

OPTIONS = {
    "gptq": {"format": "gptq", "sym": True, "desc_act": False},
    "gptq-desc-act": {"format": "gptq", "sym": False, "desc_act": True},
    "gptq-v2": {"format": "gptq_v2", "sym": False, "desc_act": False},
}


def empty_layer(config, rows, columns):
    options = {key: config[key] for key in ["bits", "group_size", "sym", "desc_act"]}
    return TorchLinear(in_features=columns, out_features=rows, **options)


def pack(name, linear, config):
    rows, columns = linear.weight.shape
    if config.desc_act:
        groups = plain.shuffled_groups(name, columns)
    else:
        groups = torch.arange(columns, dtype=torch.int32) // plain.GROUP
    quantizer = Quantizer(config)
    quantizer.configure(perchannel=True)
    scales, zeros = [], []
    for group in range(columns // plain.GROUP):
        quantizer.find_params(linear.weight[:, groups == group].float(), weight=True)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    packed = empty_layer(config.to_dict(), rows, columns)
    packed.pack_original(linear, torch.cat(scales, 1), torch.cat(zeros, 1), groups)
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    return packed


def write(name, folder):
    model = plain.build(torch.float16)
    original = plain.weights_of(model)
    config = QuantizeConfig(bits=4, group_size=plain.GROUP, offload_to_disk=False, **OPTIONS[name])
    for layer, linear in plain.projections(model).items():
        model.set_submodule(layer, pack(layer, linear, config))
    model.config.quantization_config = config.to_dict()
    model.save_pretrained(folder)
    return original


def dequantize(layer, tensors, config):
    packed = empty_layer(config, tensors["scales"].shape[1], len(tensors["g_idx"]))
    packed.load_state_dict(tensors)
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(packed, config["bits"], torch.int32)
    packed.scales = packed.scales.float()
    return packed.dequantize_weight().T
