"""The Triton soft cap against its torch twin."""

import pytest
import torch

from engine.kernels.reference import cap as twin


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_soft_cap_equals_its_twin_and_keeps_to_its_columns(kernel_device):
    from engine.kernels.gpu.cap import soft_cap

    logits = torch.randn(3, 2500, generator=torch.Generator().manual_seed(0)).to(kernel_device) * 40
    logits[0, :5] = torch.tensor([1e9, -1e9, 0, -torch.inf, torch.nan])
    expected = logits.clone()
    soft_cap(logits[:, :2401], 30.0)
    twin.soft_cap(expected[:, :2401], 30.0)
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0, equal_nan=True)
