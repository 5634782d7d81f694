"""Reads a config's `rope_parameters`, for each way of scaling RoPE."""

import math
from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.config_json import ORIGINAL, ConfigJson
from engine.protocol.spec import Rope

ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", ORIGINAL}
SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate"}
    | {"mscale", "mscale_all_dim", "finetuned"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


def read_rope(
    given: ConfigJson, head_dim: int, max_positions: int, *, partial: bool = False
) -> Rope:
    """Read `rope_parameters`. Only a `partial` family may leave part of a head unrotated."""
    known = ROPE_KEYS | given.choice("rope_type", SCALING_KEYS)
    given.refuse(*sorted(given.keys() - known))
    kind = given["rope_type"]
    share = given.number("partial_rotary_factor", 1.0)
    if share != 1 and not partial and kind != "proportional":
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
    if kind == "proportional":
        return replace(rope, factor=given.number("factor", 1.0), spread_over=head_dim)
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
