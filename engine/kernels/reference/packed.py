"""Products with quantized weights: unpack them, round the inputs if need be, and multiply."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.packed import (
    E2M1_PLACES,
    FP8,
    FP8_MAX,
    MIDDLE,
    NIBBLE_RUN,
    Activations,
    Packed,
    Rounded,
    Rounding,
)

LEAST_PEAK = 1e-20  # Keeps a row of zeros from dividing by zero.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A fourth bit makes them negative.
E8M0_BIAS = 127


def round_to_fp8(x: Tensor, rounding: Rounding) -> Rounded:
    """Each group of a row is scaled so that its largest value is FP8's."""
    groups = x.float().unflatten(1, (-1, rounding.group))
    scales = groups.abs().amax(2).clamp(min=LEAST_PEAK) / FP8_MAX
    kept = x if rounding.keeps_wide else None
    values = (groups / scales[:, :, None]).to(FP8).flatten(1)
    return Rounded(values, scales.T.contiguous(), len(x), x.dtype, kept)


def pack_nibbles(codes: Tensor) -> Tensor:
    """[..., in] codes of 4 bits, as [..., in / 4] int16."""
    runs = codes.to(torch.int16).unflatten(-1, (-1, 4, NIBBLE_RUN // 4))
    first, second, third, fourth = runs.unbind(-2)
    return (first | second << 4 | third << 8 | fourth << 12).flatten(-2)


def unpack_nibbles(packed: Tensor) -> Tensor:
    runs = packed.unflatten(-1, (-1, NIBBLE_RUN // 4))
    return torch.stack([runs >> shift & 15 for shift in (0, 4, 8, 12)], -2).flatten(-3)


def pack_e2m1(codes: Tensor) -> Tensor:
    """As `pack_nibbles`, with the bits where `E2M1_PLACES` has them."""
    runs = codes.to(torch.int16).unflatten(-1, (-1, 4, NIBBLE_RUN // 4))
    packed = torch.zeros_like(runs[..., 0, :])
    for code, (sign, magnitude) in zip(runs.unbind(-2), E2M1_PLACES, strict=True):
        packed |= (code >> 3) << sign | (code & 7) << magnitude
    return packed.flatten(-2)


def unpack_e2m1(packed: Tensor) -> Tensor:
    runs = packed.unflatten(-1, (-1, NIBBLE_RUN // 4))
    codes = [(runs >> sign & 1) << 3 | runs >> magnitude & 7 for sign, magnitude in E2M1_PLACES]
    return torch.stack(codes, -2).flatten(-3)


def decode(
    encoding: str,
    codes: Tensor,  # [out, in], one to an element
    scales: Tensor,  # [out / block rows, in / block columns]
    zeros: Tensor | None,
    row_scales: Tensor | None,
) -> Tensor:
    """The float32 weights that the codes stand for."""
    if encoding in ("mxfp4", "nvfp4"):
        table = torch.tensor(E2M1, device=codes.device)
        values = torch.cat([table, -table])[codes.int()]
    else:
        values = codes.float()
    block_rows, groups = scales.shape
    blocks = values.reshape(block_rows, len(codes) // block_rows, groups, -1)
    if encoding == "int4":
        blocks -= MIDDLE if zeros is None else zeros[:, None, :, None]
    factors = torch.exp2(scales.float() - E8M0_BIAS) if encoding == "mxfp4" else scales.float()
    values = (blocks * factors[:, None, :, None]).reshape(codes.shape)
    return values if row_scales is None else values * row_scales[:, None]


def dequantize(matrix: Packed) -> Tensor:
    """One matrix in float32, with its columns as they are held."""
    codes = matrix.codes
    if matrix.encoding != "fp8":
        codes = unpack_nibbles(codes) if matrix.encoding == "int4" else unpack_e2m1(codes)
    return decode(matrix.encoding, codes, matrix.scales, matrix.zeros, matrix.row_scales)


def packed_linear(
    x: Activations, matrix: Packed, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """[tokens, in] by a matrix of [out, in]. An `out` may be float32, whatever `x` is."""
    if isinstance(x, Tensor) and matrix.order is not None:
        x = x[:, matrix.order]
    if isinstance(x, Tensor) and matrix.rounds_inputs:
        x = round_to_fp8(x, Rounding(matrix.block[1]))
    if isinstance(x, Rounded):
        inputs = decode("fp8", x.values[: x.tokens], x.scales.T[: x.tokens], None, None)
    else:
        inputs = x.float()
    product = functional.linear(inputs, dequantize(matrix), None if bias is None else bias.float())
    return product.to(x.dtype) if out is None else out.copy_(product)
