"""Matrices of 8-bit floats (e4m3) with a scale for each row. Each token gets its own too (W8A8)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.kernels.choose import has_fp8
from engine.kernels.ops import Ops
from engine.kernels.reference.fp8 import FP8, quantize
from engine.models.formats.base import Format, Piece, Stored, reachable
from engine.models.formats.plain import WIDE_TYPES, Plain

SIZE_MULTIPLE = 16  # Of both sizes, for the GPU's product.
SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # Both multiply.


@dataclass(frozen=True)
class Fp8(Format):
    name = "fp8"
    stored_types = (FP8, *WIDE_TYPES)

    weight: Tensor  # [out, in]
    scales: Tensor  # [out] float32

    @classmethod
    def check(cls, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
        if config.deterministic:
            raise StartupError("deterministic is not supported with FP8 weights")
        if device.type == "cuda" and not has_fp8(device):
            raise StartupError("FP8 weights need a GPU of compute capability 8.9 or more")
        if device.type == "cuda" and dtype != torch.bfloat16:
            raise StartupError(f"FP8 weights need dtype 'bfloat16' on a GPU, not {dtype}")

    @classmethod
    def allocate(
        cls, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> Self:
        if len(shape) > 2:
            raise StartupError("FP8 weights are not supported for mixtures of experts")
        rows, columns = shape
        if rows % SIZE_MULTIPLE or columns % SIZE_MULTIPLE:
            raise StartupError(
                f"FP8 weights need sizes that are multiples of {SIZE_MULTIPLE}, and on each "
                f"rank the product of {name} is {rows} by {columns}"
            )
        weight = torch.empty(shape, device=device, dtype=FP8)
        return cls(weight, weight.new_empty(rows, dtype=torch.float32))

    @classmethod
    def take(cls, stored: Stored, tensors: dict[str, Tensor]) -> Format | None:
        if stored.name not in tensors or tensors[stored.name].dtype != FP8:
            return Plain.take(stored, tensors)
        weight = stored.upright(tensors.pop(stored.name))
        module = stored.name.removesuffix("weight")
        for name in SCALE_NAMES:
            if (scales := tensors.pop(module + name, None)) is not None:
                return cls(weight, _row_scales(module + name, scales, len(weight)))
        raise StartupError(f"weight {stored.name} is {FP8} and lacks {stored.name}_scale")

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight, self.scales]

    def __getitem__(self, piece: Piece) -> Self:
        rows = piece[0] if isinstance(piece, tuple) else piece
        return type(self)(self.weight[piece], self.scales[rows])

    def fill(self, source: Format) -> None:
        device = self.weight.device
        if isinstance(source, Fp8):
            weight, scales = reachable(source.weight, device), source.scales
        else:
            weight, scales = quantize(reachable(source.dequantize(), device).to(device))
        self.weight.copy_(weight)
        self.scales.copy_(scales)

    def dequantize(self) -> Tensor:
        return self.weight.float() * self.scales[:, None]

    def multiply(self, ops: Ops, x: Tensor, bias: Tensor | None) -> Tensor:
        return ops.fp8_linear(x, self.weight, bias, self.scales)


def _row_scales(name: str, scales: Tensor, rows: int) -> Tensor:
    if scales.dtype not in WIDE_TYPES:
        raise StartupError(f"{name} is {scales.dtype}; give scales of 16 bits or more")
    if scales.shape not in [(), (1,), (1, 1), (rows,), (rows, 1)]:
        raise StartupError(
            f"{name} has shape {tuple(scales.shape)}; give one scale, or one for each of "
            f"{rows} rows: block-wise FP8 is not supported"
        )
    return scales.float().flatten().expand(rows)
