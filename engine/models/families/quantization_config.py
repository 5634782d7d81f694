"""Reads a config's `quantization_config`: the checkpoint's format, and what it leaves plain."""

import re

from engine.errors import StartupError
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import Quantization, unwrapped

UNQUANTIZED_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert")  # Each writer's own.


def read_quantization(config: ConfigJson) -> Quantization:
    """FP8 that is scaled by tensor or by row. Other quantization is refused."""
    if not config.get("quantization_config"):
        return Quantization()
    given = ConfigJson(config["quantization_config"])
    given.choice("quant_method", dict.fromkeys(["fp8", "compressed-tensors"]))
    if given.get("weight_block_size"):
        raise StartupError("config.json: block-wise FP8 (weight_block_size) is not supported")
    given.refuse("kv_cache_scheme", "sparsity_config", "transform_config")
    if given["quant_method"] == "compressed-tensors":
        _check_compressed_tensors(given)
    listed = [module for key in UNQUANTIZED_KEYS for module in given.get(key) or ()]
    return Quantization("fp8", tuple(map(_pattern, listed)))


def _check_compressed_tensors(given: ConfigJson) -> None:
    given.choice("format", {"float-quantized": None})
    for group in given.get("config_groups", {}).values():
        ConfigJson(group).refuse("output_activations")
        for part, finest in [("weights", "channel"), ("input_activations", "token")]:
            scheme = ConfigJson(group.get(part) or {})
            if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
                raise StartupError(f"config.json: a quantized model's {part} must be 8-bit floats")
            scheme.choice("strategy", dict.fromkeys(["tensor", finest]))


def _pattern(entry: str) -> str:
    """An entry is a regex behind "re:", or else a module's name or its end, perhaps with stars."""
    if not entry.startswith("re:"):
        name = ".*".join(map(re.escape, unwrapped(entry).split("*")))
        return rf"(.*\.)?{name}(\.|$)"
    try:
        return re.compile(entry.removeprefix("re:")).pattern
    except re.error as error:
        raise StartupError(f"config.json: {entry!r} is not a regex: {error}") from None
