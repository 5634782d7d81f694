"""The recurrent back ends against the rule itself, token by token, on states in scattered pages."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from engine.kernels.attention import Shape
from engine.kernels.recurrence import Convolution, Rule, Runs, StatePool
from engine.kernels.reference.recurrence import TorchRecurrence
from engine.kernels.staging import Staging
from engine.protocol.spec import STATE_ROW, matrix_rows, tail_rows
from engine.protocol.steps import NO_STATE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FIRST_ROW = 3
STATES = 9
SHORT = 9
# Each run of a step: its source, and its stops as (tokens before it, state). The second step has a
# decode, a draft, a start from a snapshot, and snapshots one token in and at a run's very end.
STEPS = [
    [(NO_STATE, [(2, 0)]), (NO_STATE, [(5, 1)]), (NO_STATE, [(70, 2), (135, 3)])],
    [
        (0, [(1, 0)]),
        (1, [(2, 1), (6, NO_STATE)]),
        (2, [(3, 4)]),
        (3, [(1, 5), (20, 6), (20, 3)]),
        (2, [(11, 7), (14, NO_STATE)]),
    ],
    [(state, [(1, state)]) for state in range(8)],
]
SMALL = {"heads": 4, "key_heads": 2, "key_dim": 12, "value_dim": 40}
QWEN = {"heads": 32, "key_heads": 16, "key_dim": 128, "value_dim": 128}
NEMOTRON = {"heads": 64, "key_heads": 8, "key_dim": 128, "value_dim": 64}


class Layer:
    def __init__(self, device, dtype, is_delta, heads, key_heads, key_dim, value_dim, dilation=1):
        self.device, self.dtype, self.is_delta = device, dtype, is_delta
        self.generator = torch.Generator(device).manual_seed(0)
        self.channels = 2 * key_heads * key_dim + heads * value_dim
        bias = None if is_delta else self.draw(self.channels)
        self.convolution = Convolution(self.draw(self.channels, 1, 4) / 2, bias, dilation)
        self.rule = Rule(
            key_heads=key_heads, key_dim=key_dim, value_dim=value_dim,
            log_rates=2 * self.draw(heads).float() - 3, step_bias=3 * self.draw(heads).float(),
        )  # fmt: skip
        if not is_delta:
            self.rule = replace(self.rule, skip=self.draw(heads).float(), step_limits=(0.001, 2.0))
        self.tail_rows = tail_rows(self.channels, self.convolution.reach)
        self.rows = FIRST_ROW + self.tail_rows + matrix_rows(heads, value_dim, key_dim)

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.dtype)

    def pool(self):
        """Full of NaN, as pages that held something else may be."""
        planes, together = 2, 3
        size = -(-self.rows // (planes * together))
        pages = torch.randperm(STATES * size, generator=self.generator, device=self.device)
        rows = torch.full((planes, len(pages), together, STATE_ROW), torch.nan, device=self.device)
        return StatePool(rows, pages.view(STATES, size).int())

    def run(self, backend, step, inputs):
        """`inputs` has a token's channels, steps and strengths. The batch is padded."""
        counts = np.array([stops[-1][0] for _, stops in step])
        offsets, states = np.array([stop for _, stops in step for stop in stops]).T
        first_stops = np.cumsum([0, *(len(stops) for _, stops in step)])
        sources = np.array([source for source, _ in step])
        is_short = counts <= SHORT
        runs = Runs(np.cumsum(counts) - counts, sources, is_short, first_stops, offsets, states)
        staging = Staging(1 << 16, torch.device(self.device))
        shape = Shape(len(inputs) + 3, int(counts[is_short].sum()), 2 * int((~is_short).sum()))
        backend.plan(shape, runs, staging)
        staging.upload()
        padded = functional.pad(inputs, (0, 0, 0, 3), value=torch.nan)
        x, steps, strengths = padded.split([self.channels, *[self.rule.heads] * 2], dim=1)
        qkv = backend.convolve(FIRST_ROW, x, self.convolution)
        strengths = strengths if self.is_delta else None
        return backend.recur(FIRST_ROW + self.tail_rows, qkv, steps, strengths, self.rule)[:-3]

    def expected(self, inputs):
        """For a whole sequence, in float64."""
        rule, (taps, bias, dilation) = self.rule, self.convolution
        x, steps, strengths = inputs.double().split([self.channels, *[rule.heads] * 2], dim=1)
        x = functional.pad(x.T, (self.convolution.reach, 0))
        bias = None if bias is None else bias.double()
        x = functional.conv1d(x, taps.double(), bias, dilation=dilation, groups=self.channels)
        width = rule.key_heads * rule.key_dim
        *both, values = functional.silu(x.T).tensor_split([width, 2 * width], dim=1)
        both = torch.stack(both).unflatten(2, (rule.key_heads, -1))
        queries, keys = both.repeat_interleave(rule.heads // rule.key_heads, dim=2)
        if self.is_delta:
            queries = functional.normalize(queries, dim=-1) * rule.key_dim**-0.5
            keys = functional.normalize(keys, dim=-1)
        steps = functional.softplus(steps + rule.step_bias).clamp(*rule.step_limits)
        matrix = x.new_zeros(rule.heads, rule.value_dim, rule.key_dim)
        outputs = []
        for at, value in enumerate(values.unflatten(1, (rule.heads, -1))):
            matrix = matrix * (-rule.log_rates.exp() * steps[at]).exp()[:, None, None]
            written = value * steps[at, :, None]
            if self.is_delta:
                error = value - (matrix * keys[at, :, None]).sum(-1)
                written = error * strengths[at, :, None].sigmoid()
            matrix = matrix + written[..., None] * keys[at, :, None]
            output = (matrix * queries[at, :, None]).sum(-1)
            outputs.append(output if rule.skip is None else output + rule.skip[:, None] * value)
        return torch.stack(outputs).flatten(1)

    def worst_error(self, backend, steps=STEPS, *, repeats=False):
        """Relative to each token's output. With `repeats`, a run is one token over and over."""
        backend.pool = self.pool()
        pasts, errors = {NO_STATE: self.draw(0, self.channels + 2 * self.rule.heads)}, []
        for step in steps:
            inputs = [self.draw(stops[-1][0], pasts[NO_STATE].shape[1]) for _, stops in step]
            inputs = [own[:1].expand_as(own) if repeats else own for own in inputs]
            outputs = self.run(backend, step, torch.cat(inputs)).split([*map(len, inputs)])
            before = dict(pasts)
            for (source, stops), own, output in zip(step, inputs, outputs, strict=True):
                whole = torch.cat([before[source], own])
                expected = self.expected(whole)[-len(own) :]
                errors.append((output - expected).norm(dim=1) / expected.norm(dim=1))
                known = len(before[source])
                pasts |= {state: whole[: known + at] for at, state in stops if state != NO_STATE}
        return torch.cat(errors).nan_to_num(torch.inf).max().item()


def backend_for(way, device):
    if way == "torch":
        return TorchRecurrence(torch.device(device))
    from engine.kernels.gpu.triton_recurrence import TritonRecurrence

    return TritonRecurrence(torch.device(device), uses_chunks=way == "chunks")


@pytest.mark.parametrize("way", ["torch", "chunks"])
@pytest.mark.parametrize("is_delta", [True, False], ids=["delta", "mamba"])
def test_every_kind_of_run_follows_the_rule(kernel_device, way, is_delta):
    layer = Layer(kernel_device, torch.float32, is_delta, **SMALL, dilation=1 if is_delta else 3)
    assert layer.worst_error(backend_for(way, kernel_device)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("way", ["tokens", "chunks"])
@pytest.mark.parametrize("sizes", [QWEN, NEMOTRON], ids=["qwen", "nemotron"])
def test_real_sizes_are_within_bfloat16_error_even_if_keys_repeat(sizes, way, repeats):
    layer = Layer("cuda", torch.bfloat16, sizes is QWEN, **sizes)
    assert layer.worst_error(backend_for(way, "cuda"), repeats=repeats) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [QWEN, NEMOTRON], ids=["qwen", "nemotron"])
def test_without_chunks_the_bits_do_not_depend_on_how_a_sequence_is_cut(sizes):
    layer = Layer("cuda", torch.bfloat16, sizes is QWEN, **sizes)
    backend = backend_for("tokens", "cuda")
    backend.pool = layer.pool()
    inputs = layer.draw(300, layer.channels + 2 * layer.rule.heads)
    whole = layer.run(backend, [(NO_STATE, [(300, 0)])], inputs)
    parts = [
        layer.run(backend, [(1 if index else NO_STATE, [(len(part), 1)])], part)
        for index, part in enumerate(inputs.split([1, 2, 150, 1, 7, 139]))
    ]
    assert torch.equal(torch.cat(parts), whole)
