"""Embeddings too large for a device. They stay in host memory, where a GPU reads them in place."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.ops import Ops
from engine.kernels.packed import FP8, FP8_MAX, Activations
from engine.kernels.pinning import own_pages, pin
from engine.models.formats.base import Format, Wanted
from engine.models.formats.sources import Coded, Source

HOST = torch.device("cpu")
DRAWN_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class HostTable(Format):
    """In the model's type, or in FP8 with a scale for each tensor of the checkpoint."""

    name = "host table"

    rows: Tensor  # [rows, width]
    scales: Tensor | None  # [stretches] float32, on the device
    scale_starts: tuple[int, ...]  # The first row of each stretch.

    @classmethod
    def allocate(cls, wanted: Wanted) -> Self:
        if wanted.scheme.format not in ("plain", "fp8"):
            raise StartupError(
                f"{wanted.name} in {wanted.scheme.format} is not supported; use a checkpoint that "
                "has this table in FP8 or in 16 bits"
            )
        is_fp8 = wanted.scheme.format == "fp8"
        dtype = FP8 if is_fp8 else wanted.dtype
        starts = tuple(sorted({0, *wanted.row_cuts}))
        scales = torch.ones(len(starts), device=wanted.device) if is_fp8 else None
        if wanted.device.type == "meta":
            return cls(torch.empty(wanted.shape, dtype=dtype, device=wanted.device), scales, starts)
        memory = own_pages(math.prod(wanted.shape) * dtype.itemsize)
        return cls(memory.view(dtype).view(wanted.shape), scales, starts)

    @property
    def matrix(self) -> Tensor:
        return self.rows

    @property
    def tensors(self) -> list[Tensor]:
        return [self.rows] if self.scales is None else [self.rows, self.scales]

    def obstacle(self, source: Source, rows: slice, columns: slice) -> str | None:
        has_one_scale = isinstance(source, Coded) and source.scales.numel() == 1
        if self.scales is not None and not has_one_scale:
            return "must come in FP8 with one weight_scale, since the config declares it so"
        return None

    def fill(self, first_row: int, source: Source, rows: slice, columns: slice) -> None:
        target = self.rows[first_row : first_row + rows.stop - rows.start]
        if self.scales is None:
            target.copy_(source.values(rows, columns, HOST))
            return
        assert isinstance(source, Coded)
        assert isinstance(source.codes, Tensor)
        target.copy_(source.codes[rows, columns])
        self.scales[bisect_right(self.scale_starts, first_row) - 1] = float(source.scales)

    def draw(self, spread: float, seed: int) -> None:
        """Dummy values. They repeat, since drawing them all would take minutes."""
        peak = spread if self.scales is None else FP8_MAX
        drawn = torch.empty(self.rows[:DRAWN_ROWS].shape, device=HOST)
        drawn.uniform_(-peak, peak, generator=torch.Generator().manual_seed(seed))
        drawn = drawn.to(self.rows.dtype)
        for rows in self.rows.split(DRAWN_ROWS):
            rows.copy_(drawn[: len(rows)])
        if self.scales is not None:
            self.scales.fill_(spread / peak)

    def pin(self) -> None:
        pin(self.rows, self, "the n-gram table")

    def dequantize(self) -> Tensor:
        if self.scales is None:
            return self.rows
        stretches = self.rows.float().tensor_split(self.scale_starts[1:])
        return torch.cat(list(map(torch.mul, stretches, self.scales.tolist())))

    def multiply(self, ops: Ops, x: Activations, bias: Tensor | None) -> Tensor:
        raise TypeError("a table in host memory is only looked up")

    def logits(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        raise TypeError("a table in host memory is only looked up")
