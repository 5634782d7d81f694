"""The recurrent mixers, Gated DeltaNet and Mamba-2. A rank has some of the heads."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.kernels.packed import Activations, GroupNorm, also_wide
from engine.kernels.recurrence import Convolution, LayerState, Rule
from engine.models.parts import Part, Piece, by_head, in_a_row, side_by_side
from engine.models.shard import Shard
from engine.protocol.spec import DeltaNetSpec, MambaSpec, RecurrenceSpec, tail_rows

PRODUCT_ROWS = 16  # An FP8 product has a multiple of so many outputs.


class Recurrence:
    """What both have: the convolution over queries, keys and values, and the rule."""

    def __init__(
        self, shard: Shard, name: str, channels: list[Part], rule: Rule, taps: int, *, bias: bool
    ) -> None:
        self.rule = rule
        self.channels = sum(part.kept_size for part in channels)
        self.convolution = Convolution(
            shard.some_rows(f"{name}.conv1d.weight", channels, 1, taps),
            shard.some_rows(f"{name}.conv1d.bias", channels) if bias else None,
        )

    def __call__(
        self, qkv: Tensor, steps: Tensor, strengths: Tensor | None, state: LayerState
    ) -> Tensor:
        backend, row = state
        qkv = backend.convolve(row, qkv, self.convolution)
        row += tail_rows(self.channels, self.convolution.reach)
        return backend.recur(row, qkv, steps, strengths, self.rule)


class DeltaNet:
    def __init__(self, shard: Shard, prefix: str, spec: DeltaNetSpec) -> None:
        name = prefix + spec.name
        keys, values, heads = _parts(shard, spec)
        if spec.by_key_head:
            group = spec.heads // spec.key_heads
            sizes = [spec.key_dim] * 2 + [group * spec.value_dim] * 2
            kept = shard.group.share(spec.key_heads)
            wide = by_head(f"{name}.in_proj_qkvz", sizes, spec.key_heads, kept)
            narrow = by_head(f"{name}.in_proj_ba", [group, group], spec.key_heads, kept)
            inputs = [piece for pieces in wide for piece in pieces]
            controls = [piece for pieces in narrow for piece in pieces]
        else:
            inputs = in_a_row([f"{name}.in_proj_qkv"], [keys, keys, values])
            inputs.append(Piece(f"{name}.in_proj_z", values))
            controls = in_a_row([f"{name}.in_proj_b", f"{name}.in_proj_a"], [heads, heads])

        self.ops = shard.ops
        self.inputs = shard.by_outputs(inputs, bias=False)
        self.controls = shard.by_outputs(controls, bias=False, is_plain=True)
        rule = _rule(shard, name, spec)
        channels = side_by_side([keys, keys, values])
        self.recurrence = Recurrence(shard, name, channels, rule, spec.taps, bias=False)
        weight = shard.whole(f"{name}.norm.weight", spec.value_dim)
        self.norm = GroupNorm(weight, spec.value_dim, shard.spec.norm_eps, after_gate=False)
        self.gate_activation = spec.gate_activation
        self.output = shard.by_inputs(f"{name}.out_proj", spec.value_width, bias=False)
        self.rounding = also_wide(self.inputs.rounding)

    def forward(self, x: Activations, rope_rows: Tensor, state: LayerState) -> Tensor:
        strengths, steps = self.controls(x).chunk(2, dim=1)
        qkv, gates = self.inputs(x).tensor_split([self.recurrence.channels], dim=1)
        mixed = self.recurrence(qkv, steps, strengths, state)
        gated = self.ops.gate(mixed, gates, self.gate_activation, self.norm, self.output.rounding)
        return self.output(gated)


class Mamba:
    def __init__(self, shard: Shard, prefix: str, spec: MambaSpec) -> None:
        name = prefix + spec.name
        keys, values, heads = _parts(shard, spec)
        # The checkpoint has values, keys and queries in that order, and the kernels the reverse.
        gates, *vkq, steps = in_a_row([f"{name}.in_proj"], [values, values, keys, keys, heads])
        channels = side_by_side([values, keys, keys])[::-1]
        pieces = [*vkq[::-1], gates, steps]
        if spare := -sum(part.kept_size for _, part in pieces) % PRODUCT_ROWS:  # Never read.
            pieces.append(Piece(steps.module, Part(steps.part.size, slice(0, spare))))

        self.ops = shard.ops
        self.inputs = shard.by_outputs(pieces, bias=spec.bias)
        skip = shard.some_rows(f"{name}.D", [heads], dtype=torch.float32)
        rule = replace(_rule(shard, name, spec), skip=skip, step_limits=spec.step_limits)
        self.recurrence = Recurrence(shard, name, channels, rule, spec.taps, bias=spec.conv_bias)
        self.widths = [self.recurrence.channels, values.kept_size, heads.kept_size, spare]
        weight = shard.some_rows(f"{name}.norm.weight", [values])
        group_size = spec.value_width // spec.key_heads
        self.norm = GroupNorm(weight, group_size, shard.spec.norm_eps, after_gate=True)
        self.output = shard.by_inputs(f"{name}.out_proj", spec.value_width, bias=spec.bias)
        self.rounding = self.inputs.rounding

    def forward(self, x: Activations, rope_rows: Tensor, state: LayerState) -> Tensor:
        qkv, gates, steps, _ = self.inputs(x).split(self.widths, dim=1)
        mixed = self.recurrence(qkv, steps, None, state)
        return self.output(self.ops.gate(mixed, gates, "silu", self.norm, self.output.rounding))


def _parts(shard: Shard, spec: RecurrenceSpec) -> list[Part]:
    """This rank's keys (or queries), values and heads."""
    sizes = spec.key_width, spec.value_width, spec.heads
    return [Part(size, shard.group.share(size)) for size in sizes]


def _rule(shard: Shard, name: str, spec: RecurrenceSpec) -> Rule:
    *_, heads = _parts(shard, spec)
    return Rule(
        key_heads=spec.key_heads // shard.group.size,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        log_rates=shard.some_rows(f"{name}.A_log", [heads], dtype=torch.float32),
        step_bias=shard.some_rows(f"{name}.dt_bias", [heads], dtype=torch.float32),
    )
