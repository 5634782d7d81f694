"""What the quantized formats share. Each adds its scales, and how it rounds a wide weight."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from engine.arithmetic import round_up
from engine.errors import StartupError
from engine.kernels.ops import Ops
from engine.kernels.packed import MIDDLE, NIBBLE_RUN, SCALE_RUN, Activations, Packed
from engine.kernels.reference.packed import dequantize, pack_nibbles
from engine.models.formats.base import Format, Wanted
from engine.models.formats.sources import Coded, Codes, Columns, Source


@dataclass(frozen=True, eq=False)
class Quantized(Format):
    """Where a cut passes through the checkpoint's blocks, it holds smaller ones.

    Those repeat the scale, so the weights stay exactly the checkpoint's.
    """

    scale_type: ClassVar[torch.dtype | None]  # None for the model's.
    has_row_scales: ClassVar[bool] = False

    packed: Packed

    @classmethod
    def allocate(cls, wanted: Wanted) -> Self:
        scheme = wanted.scheme
        *stack, rows, columns = wanted.shape
        codes = cls._allocate_codes(wanted)
        block_rows = math.gcd(scheme.block[0], rows, *wanted.row_cuts)
        group = columns
        if scheme.block[1] is not None:
            group = math.gcd(scheme.block[1], columns, wanted.first_column)
        scale_type = cls.scale_type or wanted.dtype
        groups = columns // group
        padded = round_up(groups, SCALE_RUN) if scale_type.itemsize == 1 else groups
        scales = codes.new_zeros(*stack, rows // block_rows, padded, dtype=scale_type)[..., :groups]
        zeros = torch.empty_like(scales, dtype=torch.uint8) if scheme.zero_points else None
        row_scales = None
        if cls.has_row_scales:
            row_scales = codes.new_empty(*stack, rows, dtype=torch.float32)
        order = None
        if scheme.reordered:
            inputs = torch.arange(columns, device=wanted.device, dtype=torch.int32)
            order = (inputs + wanted.first_column).repeat(*stack, 1)
        # The tensor cores multiply no fewer 8-bit floats at a time than a run.
        rounds_inputs = scheme.rounds_inputs and (group == columns or group >= NIBBLE_RUN)
        block = block_rows, group
        return cls(Packed(cls.name, block, codes, scales, zeros, row_scales, order, rounds_inputs))

    @classmethod
    def _allocate_codes(cls, wanted: Wanted) -> Tensor:
        *leading, columns = wanted.shape
        if columns % NIBBLE_RUN:
            raise StartupError(
                f"{cls.name} weights need inputs in multiples of {NIBBLE_RUN}, and on each rank "
                f"{wanted.name} has {columns}; with several ranks, lower tensor_parallel_size"
            )
        return torch.empty(*leading, columns // 4, device=wanted.device, dtype=torch.int16)

    @abstractmethod
    def quantize(self, blocks: Tensor) -> Codes:
        """Round to the nearest code. `blocks` is [blocks, block rows, groups, group] float32."""

    def pack(self, codes: Tensor) -> Tensor:
        return pack_nibbles(codes)

    @property
    def matrix(self) -> Packed:
        return self.packed

    @property
    def tensors(self) -> list[Tensor]:
        return self.packed.tensors

    @property
    def row_step(self) -> int:
        return self.packed.block[0]

    @property
    def order(self) -> Tensor | None:
        order = self.packed.order
        return None if order is None else order.view(-1, order.shape[-1])

    def obstacle(self, source: Source, rows: slice, columns: slice) -> str | None:
        """Quantized weights are copied or refused: rounding them again would cost accuracy."""
        packed = self.packed
        if not isinstance(source, Coded):
            return None
        if source.encoding != self.name:
            return f"is {source.encoding}, and the model holds it in {self.name}"
        if source.zeros is not None and packed.zeros is None:
            return "has zero points, and the model's config has none"
        if source.groups is not None and packed.order is None:
            return "has its groups out of order, and the model's config has no desc_act or actorder"
        if not all(map(_nests, packed.block, source.block, source.shape, (rows, columns))):
            return f"has scales for blocks of {source.block}, and the model's are {packed.block}"
        return None

    def fill(self, first_row: int, source: Source, rows: slice, columns: slice) -> None:
        packed = self.packed
        device = packed.codes.device
        block_rows, group = packed.block
        count = rows.stop - rows.start
        picked: Columns = columns
        if self.order is not None:
            picked = self.order[first_row // self.shape[-2]]
        if isinstance(source, Coded):
            piece = source.read(rows, picked, packed.block, device)
        else:
            values = source.values(rows, picked, device).float()
            piece = self.quantize(values.reshape(count // block_rows, block_rows, -1, group))

        held = slice(first_row, first_row + count)
        blocks = slice(held.start // block_rows, held.stop // block_rows)
        packed.codes.flatten(0, -2)[held] = self.pack(piece.codes.reshape(count, -1))
        scales = packed.scales.flatten(0, -2)[blocks]
        scales.copy_(piece.scales.reshape(scales.shape))
        if packed.zeros is not None:
            zeros = MIDDLE if piece.zeros is None else piece.zeros.reshape(scales.shape)
            packed.zeros.flatten(0, -2)[blocks] = zeros
        if packed.row_scales is not None and piece.row_scales is not None:
            packed.row_scales.flatten()[held] = piece.row_scales.flatten()

    def dequantize(self) -> Tensor:
        """Reordered columns come in the order of the inputs that they multiply."""

        def of_matrix(matrix: Packed) -> Tensor:
            values = dequantize(matrix)
            return values if matrix.order is None else values[:, matrix.order.argsort()]

        if len(self.shape) == 2:
            return of_matrix(self.packed)
        return torch.stack([of_matrix(self.packed[expert]) for expert in range(self.shape[0])])

    def multiply(self, ops: Ops, x: Activations, bias: Tensor | None) -> Tensor:
        return ops.packed_linear(x, self.packed, bias)

    def logits(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        ops.packed_linear(x, self.packed, None, out)


def _nests(held: int, stored: int, size: int, kept: slice) -> bool:
    """Whether, along one side, each block that we hold lies within one of the checkpoint's."""
    return stored >= size or (stored % held == 0 and kept.start % held == 0)


def peaks(blocks: Tensor) -> Tensor:
    return blocks.abs().amax((1, 3), keepdim=True)
