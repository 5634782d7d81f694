"""Tables of RoPE's cosines and sines.

Frequencies are worked out in float32 and in transformers' order of operations: a position
multiplies any difference in their last bit.
"""

import math

import torch
from torch import Tensor

from engine.kernels.heads import Rotation
from engine.protocol.spec import Rope


def rotation(rope: Rope, length: int, device: torch.device) -> Rotation:
    query_scales = None
    if rope.query_growth:
        spans = torch.arange(length, device=device) // rope.original_max_positions
        query_scales = 1 + rope.query_growth * spans.float().log1p()
    apart = (rope.spread_over or rope.dim) // 2
    return Rotation(rope_table(rope, length, device), apart, query_scales)


def rope_table(rope: Rope, length: int, device: torch.device) -> Tensor:
    """[rows, rope.dim]: cosines, then sines. LongRoPE's long rows follow its short ones."""
    dimensions = torch.arange(0, rope.dim, 2, device="cpu").float()
    slowness = rope.theta ** (dimensions / (rope.spread_over or rope.dim))

    def rows(frequencies: Tensor, count: int, scale: float) -> Tensor:
        angles = torch.arange(count, device=device).float()[:, None] * frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    if rope.kind != "longrope":
        return rows(_frequencies(rope, slowness), length, rope.scale)
    short, long = 1 / (slowness.new_tensor([rope.short_factor, rope.long_factor]) * slowness)
    short_rows = rows(short, rope.original_max_positions, rope.scale)
    return torch.cat([short_rows, rows(long, length, rope.long_scale)])


def _frequencies(rope: Rope, slowness: Tensor) -> Tensor:
    """Scalings slow the low frequencies by `factor`, and differ in how many they keep."""
    plain = 1 / slowness
    if rope.kind == "llama3":
        turns = rope.original_max_positions / (2 * math.pi / plain)
        span = rope.high_freq_factor - rope.low_freq_factor
        kept = ((turns - rope.low_freq_factor) / span).clamp(0, 1)
        return (1 - kept) * plain / rope.factor + kept * plain
    if rope.kind == "yarn":
        low, high = (_pair_that_turns(rope, turns) for turns in (rope.beta_fast, rope.beta_slow))
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rope.dim - 1)
        pairs = torch.arange(len(plain), device="cpu").float()
        kept = 1 - ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
        return 1 / (rope.factor * slowness) * (1 - kept) + plain * kept
    return plain / rope.factor


def _pair_that_turns(rope: Rope, turns: float) -> float:
    """The index of the frequency that makes so many turns over the original context."""
    slowness = rope.original_max_positions / (turns * 2 * math.pi)
    return rope.dim * math.log(slowness) / (2 * math.log(rope.theta))
