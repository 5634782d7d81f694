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
