"""A weight as it lies in a checkpoint. Its pieces are read and unpacked only when asked for."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.arithmetic import ceil_div
from engine.kernels.reference.packed import decode

ALL = slice(None)
Columns = slice | Tensor  # A range, or indices on the device that reads.


class Stored(NamedTuple):
    """What the model expects of a weight in the checkpoint."""

    name: str
    shape: tuple[int, ...]  # A matrix's is [out, in].
    transposed: bool = False  # Unless it is packed, the matrix is stored as [in, out].


class Codes(NamedTuple):
    """A piece of a quantized matrix, with one code to an element. `Packed` says what they mean."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None


@dataclass(frozen=True)
class Wide:
    """A tensor of 16 bits or more."""

    tensor: Tensor

    def values(self, rows: slice, columns: Columns, device: torch.device) -> Tensor:
        return _read(self.tensor, rows, columns, device)


@dataclass(frozen=True)
class Nibbles:
    """A matrix of 4-bit codes, with several in each word."""

    words: Tensor  # Outputs first.
    axis: int  # Along which a word's codes follow each other.
    places: tuple[int, ...]  # The nibble that holds each, counting from the lowest.
    offset: int = 0  # To add to each word first.

    def read(self, rows: slice, device: torch.device) -> Tensor:
        each = len(self.places) if self.axis == 0 else 1
        first = rows.start // each
        words = _read(self.words, slice(first, ceil_div(rows.stop, each)), ALL, device)
        words = words + self.offset
        parts = [(words >> 4 * place).to(torch.uint8) & 15 for place in self.places]
        codes = torch.stack(parts, self.axis + 1).flatten(self.axis, self.axis + 1)
        return codes[rows.start - first * each : rows.stop - first * each]


@dataclass(frozen=True)
class Coded:
    """A quantized matrix. The last block of a row or a column may be short."""

    encoding: str
    shape: tuple[int, ...]
    block: tuple[int, int]
    codes: Tensor | Nibbles
    scales: Tensor  # [blocks of rows, groups of columns]
    zeros: Nibbles | None = None
    global_scale: float | None = None
    groups: Tensor | None = None  # [in]: each column's group, if they are out of order.

    @property
    def order(self) -> Tensor:
        """The columns, group by group."""
        if self.groups is None:
            return torch.arange(self.shape[1])
        return self.groups.cpu().argsort(stable=True)

    def read(
        self, rows: slice, columns: Columns, block: tuple[int, int], device: torch.device
    ) -> Codes:
        """A piece with a scale for each `block`, which must lie within a block of ours."""
        if self.groups is None:
            groups = torch.arange(self.shape[1], device=device) // self.block[1]
        else:
            groups = self.groups.to(device)
        groups = groups[columns][:: block[1]]
        first = rows.start // self.block[0]
        scales = _read(self.scales, slice(first, ceil_div(rows.stop, self.block[0])), ALL, device)
        scale_rows = torch.arange(rows.start, rows.stop, block[0], device=device) // self.block[0]
        scales = scales[scale_rows - first][:, groups]
        if isinstance(self.codes, Nibbles):
            codes = self.codes.read(rows, device)[:, columns]
        else:
            codes = _read(self.codes, rows, columns, device)
        zeros = None if self.zeros is None else self.zeros.read(rows, device)[:, groups]
        row_scales = None
        if self.global_scale is not None:
            row_scales = torch.full((len(codes),), self.global_scale, device=device)
        return Codes(codes, scales, zeros, row_scales)

    def values(self, rows: slice, columns: Columns, device: torch.device) -> Tensor:
        return decode(self.encoding, *self.read(rows, columns, (1, 1), device))


Source = Wide | Coded


def _read(tensor: Tensor, rows: slice, columns: Columns, device: torch.device) -> Tensor:
    """By way of pinned memory, or the GPU's driver would do the reading, one thread at a time."""
    if isinstance(columns, Tensor):
        return _read(tensor, rows, ALL, device)[:, columns]
    piece = tensor[rows][..., columns]
    if device.type == "cuda" and piece.is_cpu:
        with torch.cuda.device(device):
            piece = torch.empty_like(piece, pin_memory=True).copy_(piece)
    return piece.to(device)
