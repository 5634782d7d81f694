"""8-bit floats (e4m3), with a scale for each row or for each block."""

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.packed import FP8, FP8_MAX
from engine.kernels.reference.packed import LEAST_PEAK
from engine.models.formats.base import Wanted
from engine.models.formats.quantized import Quantized, peaks
from engine.models.formats.sources import Codes

SIZE_MULTIPLE = 16  # Of both sizes, for the GPU's product.


class Fp8(Quantized):
    name = "fp8"
    scale_type = torch.float32

    @classmethod
    def _allocate_codes(cls, wanted: Wanted) -> Tensor:
        rows, columns = wanted.shape[-2:]
        if rows % SIZE_MULTIPLE or columns % SIZE_MULTIPLE:
            raise StartupError(
                f"FP8 weights need sizes that are multiples of {SIZE_MULTIPLE}, and on each "
                f"rank the product of {wanted.name} is {rows} by {columns}; with several ranks, "
                "lower tensor_parallel_size"
            )
        return torch.empty(wanted.shape, device=wanted.device, dtype=FP8)

    def quantize(self, blocks: Tensor) -> Codes:
        scales = peaks(blocks).clamp(min=LEAST_PEAK) / FP8_MAX
        return Codes((blocks / scales).to(FP8), scales)

    def pack(self, codes: Tensor) -> Tensor:
        return codes
