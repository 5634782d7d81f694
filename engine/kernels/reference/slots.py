"""Writes to the slot table, and reads a batch's inputs from it."""

import torch
from torch import Tensor

from engine.kernels.slot_table import Inputs, Setting, SlotTable


def write(table: SlotTable, changes: Tensor) -> None:
    """`changes` is [3, count]: slots, columns and values, with no place twice."""
    table.rows[changes[0], changes[1]] = changes[2]


def gather(table: SlotTable, slots: Tensor, positions: Tensor) -> Inputs:
    """For each token: its id, its row of the RoPE table and its place in each cache group."""
    size = table.page_size
    pages = torch.stack([group[slots, positions // size] for group in table.pages])
    return Inputs(
        tokens=table.tokens[slots, positions].clamp(min=0),
        rope_rows=positions + table.rows[slots, int(Setting.ROPE_OFFSET)],
        locations=pages * size + positions % size,
    )
