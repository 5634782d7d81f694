"""The Triton kernels of residual streams and of n-grams against their torch twins."""

import pytest
import torch

from engine.kernels.ngrams import NgramTable
from engine.kernels.packed import FP8, Rounding
from engine.kernels.reference import ngrams as twin_ngrams
from engine.kernels.reference import streams as twin_streams
from engine.kernels.slot_table import History
from engine.models.formats.base import Wanted
from engine.models.formats.host_table import HostTable
from engine.protocol.quantization import Scheme

pytest.importorskip("triton")
from engine.kernels.gpu import ngrams, streams

COUNT, HIDDEN = 3, 1280
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("has_branch", [False, True])
def test_a_branch_joins_the_streams_and_they_are_normed_as_by_the_twin(random, has_branch):
    ours = random(2, COUNT * HIDDEN)
    theirs = ours.clone()
    branch = (random(2, HIDDEN), random(2, 16)[:, 5:8]) if has_branch else ()
    arguments = random(COUNT * HIDDEN), 1e-6, COUNT, *branch
    expected = twin_streams.norm_streams(theirs, *arguments)
    torch.testing.assert_close(streams.norm_streams(ours, *arguments), expected, **CLOSE)
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_streams_are_mixed_and_rounded_as_by_the_twin(random):
    arguments = random(2, COUNT * HIDDEN), random(2, COUNT * HIDDEN), COUNT
    expected = twin_streams.mix_streams(*arguments)
    torch.testing.assert_close(streams.mix_streams(*arguments), expected, **CLOSE)
    rounded = streams.mix_streams(*arguments, Rounding(128, keeps_wide=True))
    peaks = expected.unflatten(1, (-1, 128)).abs().amax(-1)
    torch.testing.assert_close(rounded.wide, expected, **CLOSE)
    torch.testing.assert_close(rounded.scales[:, :2].T * 448, peaks, **CLOSE)


def test_ngrams_join_the_streams_as_by_the_twin(random):
    ours = random(2, COUNT * HIDDEN)
    theirs = ours.clone()
    keys, values = random(2, (COUNT + 1) * HIDDEN).split(COUNT * HIDDEN, dim=1)
    norms = random(COUNT * HIDDEN), random(COUNT * HIDDEN)
    arguments = random(2, COUNT * HIDDEN) / COUNT, keys, values, norms, 1e-6
    expected = twin_ngrams.add_ngrams(theirs, *arguments)
    torch.testing.assert_close(ngrams.add_ngrams(ours, *arguments), expected, **CLOSE)
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("kind", ["plain", "fp8"])
def test_ngrams_are_read_from_host_memory_as_by_the_twin(kernel_device, kind):
    def on_device(values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=kernel_device)

    device = torch.device(kernel_device)
    held = HostTable.allocate(
        Wanted("", (311, 160), Scheme(kind), device, torch.float32, (90, 200))
    )
    torch.manual_seed(0)
    spread = torch.logspace(-3, 2, 160)  # Down to FP8's subnormals.
    held.rows.copy_(torch.randn(311, 160).clamp(-4, 4) * spread)
    if held.rows.dtype == FP8:
        held.scales.copy_(on_device([0.5, 3.0, 0.125], torch.float32))
    if kernel_device == "cuda":
        held.pin()
    multipliers = on_device([23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071, 77_001])
    heads = on_device([[2, 3, 4], [101, 103, 107], [0, 101, 204]])
    starts = on_device(held.scale_starts)
    table = NgramTable(held.rows, held.scales, starts, multipliers, heads, 1, torch.float32)
    tokens = [[9] * 9, [248_319, 7, 200_000, 4, 1, 5, 6, 8, -1]]
    columns = tokens, [1] * 9 + [0], [*range(9), 0]
    history = History(*(on_device(column, torch.int32) for column in columns))
    expected = twin_ngrams.look_up_ngrams(table, history)
    assert held.rows.is_cpu
    assert torch.equal(ngrams.look_up_ngrams(table, history), expected)
