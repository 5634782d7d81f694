"""Matrix products in 8-bit floats (e4m3), with a scale for each token and each output."""

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_PEAK = 1e-20  # Keeps a row of zeros from dividing by zero.


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] as FP8 values, and the float32 scales, [rows], that restore them."""
    scales = x.abs().amax(1).float().clamp(min=LEAST_PEAK) / FP8_MAX
    return (x / scales[:, None]).to(FP8), scales


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    """[tokens, in], quantized here, by an FP8 weight of [out, in] whose rows have `scales`."""
    values, token_scales = quantize(x)
    product = functional.linear(values.float(), weight.float()) * token_scales[:, None] * scales
    return (product if bias is None else product + bias).to(x.dtype)
