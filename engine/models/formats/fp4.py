"""4-bit floats (e2m1), as weights only: MXFP4 and NVFP4, which differ in their scales."""

import torch
from torch import Tensor

from engine.kernels.packed import FP8, FP8_MAX
from engine.kernels.reference.packed import E2M1, E8M0_BIAS, LEAST_PEAK, pack_e2m1
from engine.models.formats.quantized import Quantized, peaks
from engine.models.formats.sources import Codes

FP4_MAX = E2M1[-1]
SIGN = len(E2M1)
LEAST_FP8 = 2.0**-9


class Fp4(Quantized):
    def pack(self, codes: Tensor) -> Tensor:
        return pack_e2m1(codes)


class Mxfp4(Fp4):
    """A power of two for each 32 weights."""

    name = "mxfp4"
    scale_type = torch.uint8

    def quantize(self, blocks: Tensor) -> Codes:
        exponents = (peaks(blocks).clamp(min=LEAST_PEAK) / FP4_MAX).log2().ceil()
        return Codes(_nearest(blocks / exponents.exp2()), exponents + E8M0_BIAS)


class Nvfp4(Fp4):
    """An e4m3 scale for each 16 weights. The global one is held by row, so parts can fuse."""

    name = "nvfp4"
    scale_type = FP8
    has_row_scales = True

    def quantize(self, blocks: Tensor) -> Codes:
        exact = peaks(blocks).clamp(min=LEAST_PEAK) / FP4_MAX
        row_scales = exact.amax(2, keepdim=True) / FP8_MAX
        scales = (exact / row_scales).clamp(LEAST_FP8, FP8_MAX).to(FP8)
        codes = _nearest(blocks / (scales.float() * row_scales))
        return Codes(codes, scales, row_scales=row_scales)


def _nearest(values: Tensor) -> Tensor:
    grid = values.new_tensor(E2M1)
    codes = torch.bucketize(values.abs().contiguous(), (grid[:-1] + grid[1:]) / 2, out_int32=True)
    return codes + SIGN * (values < 0)
