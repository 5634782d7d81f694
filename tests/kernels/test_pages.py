"""The kernel that copies pages to and from host memory, against its twin."""

import pytest
import torch

from engine.kernels.reference import pages as twin


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize(("words", "dtype"), [(3000, torch.int32), (7, torch.uint8)])
def test_the_listed_pages_move_and_no_other(kernel_device, to_host, words, dtype):
    from engine.kernels.gpu.pages import copy_pages

    torch.manual_seed(0)
    pool = torch.randint(256, (6, 13, words), dtype=dtype)
    host = torch.randint(256, (17, 6, words), dtype=dtype)
    pairs = torch.stack([torch.randperm(13)[:11], torch.randperm(17)[:11]], dim=1).int()
    pinned = torch.Tensor.pin_memory if kernel_device == "cuda" else torch.clone
    ours = pool.to(kernel_device, copy=True), pinned(host), pinned(pairs)
    copy_pages(*ours, to_host=to_host)
    twin.copy_pages(pool, host, pairs, to_host=to_host)
    assert torch.equal(ours[0].cpu(), pool)
    assert torch.equal(ours[1], host)
