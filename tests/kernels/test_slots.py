"""The kernels that read the slot table, against their twins."""

import torch

from engine.kernels.reference import slots as twin
from engine.kernels.slot_table import SlotTable


def test_a_batchs_inputs_are_gathered_for_every_cache_group(kernel_device):
    from engine.kernels.gpu.slots import gather

    torch.manual_seed(0)
    table = SlotTable(5, 100, 4, torch.device(kernel_device), groups=3)
    table.rows.random_(-1, 1000)
    slots, positions = (table.rows.new_empty(301).random_(end) for end in (5, 100))
    ours = gather(table, slots, positions)
    torch.testing.assert_close(ours, twin.gather(table, slots, positions), atol=0, rtol=0)
    assert ours.locations.shape == (3, 301)


def test_each_slots_first_pages_are_packed_into_one_list(kernel_device):
    from engine.kernels.gpu.slots import pack_pages

    torch.manual_seed(0)
    table = SlotTable(3, 1200, 4, torch.device(kernel_device), groups=2)
    table.rows.random_(1000)
    slots = table.rows.new_tensor([2, 1, 0])
    offsets = table.rows.new_tensor([0, 300, 300, 305])
    out = table.rows.new_full((310,), -1)
    pack_pages(table, 1, slots, offsets, out)
    pages = table.pages[1]
    assert out.tolist() == [*pages[2, :300].tolist(), *pages[0, :5].tolist(), *[-1] * 5]


def test_unpaged_keys_lie_in_a_row_with_zeros_after_them(kernel_device):
    from engine.kernels.gpu.slots import unpage

    table = SlotTable(2, 64, 4, torch.device(kernel_device))
    table.pages[0][:2, :3] = torch.tensor([[5, 2, 7], [1, 6, 0]])
    cache = torch.randn(2, 8, 4, 3, 8, device=kernel_device)
    given = (table.rows.new_tensor(each) for each in ([1, 0], [5, 11], [0, 8, 20]))
    out = torch.full((2, 20, 3, 8), torch.nan, device=kernel_device)
    unpage(table, 0, cache, *given, out, longest=12)
    expected = cache[:, [1, 6, 5, 2, 7]].flatten(1, 2)
    expected[:, [5, 6, 7, 19]] = 0
    assert torch.equal(out, expected)
