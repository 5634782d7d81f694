"""Checked access to the values of a `config.json`, with RoPE in its old and new spellings."""

import math
from dataclasses import replace
from typing import Any

from engine.errors import StartupError
from engine.protocol.spec import Rope

ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", ORIGINAL}
SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate"}
    | {"mscale", "mscale_all_dim", "finetuned"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


class Settings(dict[str, Any]):
    """A JSON object. As in transformers, a null is not the same as a missing key."""

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(defaults | self)

    def size(self, key: str, fallback: int | None = None) -> int:
        """A positive whole number; `fallback` stands in for a null or missing one."""
        value = fallback if self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise StartupError(f"config.json: {key} must be a positive whole number; got {value!r}")
        return value

    def number(self, key: str, fallback: float | None = None) -> float:
        """A positive number; `fallback` stands in for a null or missing one."""
        value = fallback if self.get(key) is None else self[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise StartupError(f"config.json: {key} must be a positive number; got {value!r}")
        return float(value)

    def choice(self, key: str, choices: dict[str, Any]) -> Any:
        """What `choices` maps the value to."""
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            raise StartupError(
                f"config.json: {key} {value!r} is not supported; Quire has {', '.join(choices)}"
            )
        return choices[value]

    def refuse(self, *keys: str) -> None:
        """Stop at a switch that is on and that the decoder doesn't implement."""
        for key in keys:
            if self.get(key):
                raise StartupError(f"config.json: {key}={self[key]!r} is not supported")

    def rope_parameters(self) -> "Settings":
        """The new spelling, gathered from either."""
        given = Settings(self.get("rope_scaling") or self.get("rope_parameters") or {})
        parameters = given.with_defaults(
            rope_type=given.get("type", "default"),
            rope_theta=self.get("rope_theta"),
            partial_rotary_factor=self.get("partial_rotary_factor"),
        )
        if self.get(ORIGINAL) is not None:
            parameters[ORIGINAL] = self[ORIGINAL]
        return parameters


def read_rope(given: Settings, head_dim: int, max_positions: int, partial: bool = False) -> Rope:
    """Read `rope_parameters`. Only a `partial` family may leave part of a head unrotated."""
    known = ROPE_KEYS | given.choice("rope_type", SCALING_KEYS)
    given.refuse(*sorted(given.keys() - known))
    kind, share = given["rope_type"], given.number("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        given.refuse("partial_rotary_factor")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise StartupError(
            f"config.json: head_dim {head_dim} and partial_rotary_factor {share} "
            "must leave an even number of dimensions to rotate"
        )
    rope = Rope(dim=dim, theta=given.number("rope_theta"), kind=kind)
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=given.number("factor"))

    original = given.size(ORIGINAL, max_positions)
    factor = given.number("factor", None if kind == "llama3" else max_positions / original)
    rope = replace(rope, factor=factor, original_max_positions=original)
    if kind == "llama3":
        low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
        return replace(rope, low_freq_factor=low, high_freq_factor=high)

    growth = math.log(max(factor, 1))
    if kind == "yarn":
        above, below = given.get("mscale"), given.get("mscale_all_dim")
        above, below = (above, below) if above and below else (1, 0)
        scale = (1 + 0.1 * above * growth) / (1 + 0.1 * below * growth)
        return replace(
            rope,
            scale=given.number("attention_factor", scale),
            beta_fast=given.number("beta_fast", 32),
            beta_slow=given.number("beta_slow", 1),
            truncate=bool(given.get("truncate", True)),
        )

    for key in ("short_factor", "long_factor"):
        if not isinstance(given.get(key), list) or len(given[key]) != dim // 2:
            raise StartupError(f"config.json: {key} must be a list of {dim // 2} numbers")
    scale = given.number("attention_factor", math.sqrt(1 + growth / math.log(original)))
    short, long = (tuple(map(float, given[key])) for key in ("short_factor", "long_factor"))
    return replace(rope, short_factor=short, long_factor=long, scale=scale, long_scale=scale)


def is_fp8(config: Settings) -> bool:
    """Whether the checkpoint is FP8, scaled by tensor or by row. Other quantization is refused."""
    if not config.get("quantization_config"):
        return False
    given = Settings(config["quantization_config"])
    given.choice("quant_method", dict.fromkeys(["fp8", "compressed-tensors"]))
    if given.get("weight_block_size"):
        raise StartupError("config.json: block-wise FP8 (weight_block_size) is not supported")
    given.refuse("kv_cache_scheme", "sparsity_config", "transform_config")
    if given["quant_method"] == "fp8":
        return True
    given.choice("format", {"float-quantized": None})
    for group in given.get("config_groups", {}).values():
        Settings(group).refuse("output_activations")
        for part, other in [("weights", "channel"), ("input_activations", "token")]:
            scheme = Settings(group.get(part) or {})
            if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
                raise StartupError(f"config.json: a quantized model's {part} must be 8-bit floats")
            scheme.choice("strategy", dict.fromkeys(["tensor", other]))
    return True
