"""The Triton gates against their torch twins."""

import pytest
import torch

from engine.kernels.packed import GroupNorm, Rounding
from engine.kernels.reference import gates as twin

pytest.importorskip("triton")
from engine.kernels.gpu import gates


@pytest.mark.parametrize(
    ("kind", "size", "weights", "after_gate"),
    [("sigmoid", 0, 0, False), ("silu", 128, 128, False), ("silu", 256, 1280, True),
     ("silu", 320, 1280, True)],
)  # fmt: skip
def test_a_gate_with_any_norm_equals_its_twin(random, kind, size, weights, after_gate):
    norm = GroupNorm(random(weights), size, 1e-5, after_gate) if size else None
    arguments = random(3, 1280), random(3, 1400)[:, 120:], kind, norm
    expected = twin.gate(*arguments)
    torch.testing.assert_close(gates.gate(*arguments), expected)
    for group in 128, 1280:
        rounded = gates.gate(*arguments, Rounding(group))
        peaks = expected.unflatten(1, (-1, group)).abs().amax(-1)
        torch.testing.assert_close(rounded.scales[:, :3].T * 448, peaks)


@pytest.mark.parametrize("has_gate", [False, True])
def test_a_shared_experts_term_is_added_as_its_twin_adds_it(random, has_gate):
    total = random(3, 80)
    expected = total.clone()
    arguments = random(3, 80), random(3, 80), random(1, 80) / 8 if has_gate else None
    twin.add_gated(expected, *arguments)
    gates.add_gated(total, *arguments)
    torch.testing.assert_close(total, expected)
