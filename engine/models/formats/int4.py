"""4-bit integers with a scale for each group of a row, and perhaps a zero point (W4A16)."""

import torch
from torch import Tensor

from engine.kernels.packed import MIDDLE
from engine.models.formats.quantized import Quantized, peaks
from engine.models.formats.sources import Codes

HIGHEST = 15
LEAST_SCALE = 2.0**-24  # The least that float16 holds.


class Int4(Quantized):
    name = "int4"
    scale_type = None

    def quantize(self, blocks: Tensor) -> Codes:
        has_zeros = self.packed.zeros is not None
        if has_zeros:
            low = blocks.amin(3, keepdim=True).clamp(max=0)
            high = blocks.amax(3, keepdim=True).clamp(min=0)
        else:
            high = peaks(blocks)
            low = -high
        scales = ((high - low) / HIGHEST).clamp(min=LEAST_SCALE).to(self.packed.scales.dtype)
        zeros = (-low / scales).round().clamp(max=HIGHEST) if has_zeros else None
        codes = (blocks / scales).round() + (MIDDLE if zeros is None else zeros)
        return Codes(codes.clamp(0, HIGHEST).to(torch.uint8), scales, zeros)
