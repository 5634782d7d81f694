"""Fixtures that the kernels' tests share."""

import pytest
import torch


@pytest.fixture
def random(kernel_device):
    """Draws seeded normal values of a shape, on the kernels' device."""
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=kernel_device)
