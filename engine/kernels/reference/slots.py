"""Writes to the slot table, and reads a batch's inputs from it."""

from torch import Tensor

from engine.kernels.slot_table import Setting, SlotTable


def write(table: SlotTable, changes: Tensor) -> None:
    """`changes` is [3, count]: slots, columns and values, with no place twice."""
    table.rows[changes[0], changes[1]] = changes[2]


def gather(table: SlotTable, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its id, its row of the RoPE table and its place in the KV cache."""
    size = table.page_size
    return (
        table.tokens[slots, positions].clamp(min=0),
        positions + table.rows[slots, int(Setting.ROPE_OFFSET)],
        table.pages[slots, positions // size] * size + positions % size,
    )
