"""A checkpoint rounded and packed by AutoAWQ, without its search for activation-aware scales."""

import importlib.util
import sys
import types

import plain
import torch

# AutoAWQ's package imports every model it supports, and a data set loader that is unused here.
# Registering its packages without running them leaves the quantizer importable.
for package in ["awq", "awq.models"]:
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
sys.modules["awq.utils.calib_data"] = types.SimpleNamespace(get_calib_dataset=None)


def write(name, folder):
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer

    model = plain.build(torch.float16)
    original = plain.weights_of(model)
    config = AwqConfig(w_bit=4, q_group_size=plain.GROUP, zero_point=True, version="gemm")
    quantizer = AwqQuantizer.__new__(AwqQuantizer)  # Its constructor would start calibrating.
    quantizer.w_bit, quantizer.group_size = config.w_bit, config.q_group_size
    quantizer.zero_point, quantizer.version = config.zero_point, config.version
    quantizer._apply_quant(model, plain.projections(model))
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(folder)
    return original


def dequantize(layer, tensors, config):
    from awq.utils.packing_utils import dequantize_gemm

    packed = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
    return dequantize_gemm(*packed, config["bits"], config["group_size"]).T
