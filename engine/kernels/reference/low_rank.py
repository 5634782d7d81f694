"""LoRA's two products (shrink and expand), each token with its own adapter's factors."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.kernels.low_rank import BAND, NO_ROW, NO_SEAT, Bank, Tiles
from engine.kernels.packed import wide
from engine.kernels.reference.layers import activate


def shrink(
    x: Tensor,  # [tokens, heads, inputs]
    bank: Bank,
    tiles: Tiles,
) -> Tensor:
    """[tokens, bands, heads, modules * BAND]. What `expand` doesn't read may hold anything."""
    narrow = x.new_empty(len(x), *bank.down.shape[1:4])
    for seat, bands, rows in _groups(bank, tiles):
        narrow[rows, :bands] = torch.einsum("thi,bhri->tbhr", x[rows], bank.down[seat, :bands])
    return narrow


def expand(
    narrow: Tensor,
    bank: Bank,
    tiles: Tiles,
    out: Tensor,  # [tokens, heads, outputs], added to in place
) -> None:
    for seat, bands, rows in _groups(bank, tiles):
        for module, part in enumerate(narrow[rows, :bands].split(BAND, dim=-1)):
            columns = (bank.owners == module).nonzero()[:, 0]
            term = torch.einsum("tbhr,bhor->tho", part, bank.up[seat, :bands][:, :, columns])
            out[rows] = out[rows].index_add(2, columns, term)


def expand_gated(
    narrow: Tensor,
    bank: Bank,
    tiles: Tiles,
    x: Tensor,  # [tokens, gate then up]
    kind: str,
    limit: float | None,
) -> Tensor:
    """The gated activation of what `expand` would make of `x`."""
    total = x.clone()
    expand(narrow, bank, tiles, total[:, None])
    return wide(activate(total, kind, gated=True, limit=limit))


def _groups(bank: Bank, tiles: Tiles) -> Iterator[tuple[int, int, Tensor]]:
    for seat in set(tiles.seats.tolist()) - {NO_SEAT}:
        rows = tiles.rows[tiles.seats == seat].long()
        if bands := int(bank.bands[seat]):
            yield seat, bands, rows[rows != NO_ROW]
