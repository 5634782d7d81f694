"""One tile of a product with packed weights, which dense layers and experts share.

The weights are mostly the left operand. Hopper's tensor cores take that one from registers, where
it is unpacked, and are content with 16 tokens on the right.
"""

import triton
import triton.language as tl

from engine.kernels import packed

MIDDLE = tl.constexpr(packed.MIDDLE)
SCALE_RUN = tl.constexpr(packed.SCALE_RUN)
E2M1_PLACES = tl.constexpr(packed.E2M1_PLACES)
# An e2m1 code unpacks to a bfloat16 that is 2^126 too small. Its scale can make up for only part of
# that without overflowing, and the sums get the rest, which saves a product for every weight.
SHORTFALL = tl.constexpr(64)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter runs no assembly.
SUBTRACT_FLOAT16 = tl.constexpr("sub.f16x2 $0, $1, $2;")
MULTIPLY_FLOAT16 = tl.constexpr("mul.f16x2 $0, $1, $2;")
# Before Hopper, bfloat16 has only the fused multiply-add. The constants are two -1 and two -0.
SUBTRACT_BFLOAT16 = tl.constexpr("{.reg .b32 c; mov.b32 c, 0xBF80BF80; fma.rn.bf16x2 $0,$2,c,$1;}")
MULTIPLY_BFLOAT16 = tl.constexpr("{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0,$1,$2,c;}")


@triton.jit
def packed_tile(
    x, x_stride, x_scales, x_scale_stride, codes, scales, zeros, row_scales,
    ENCODING: tl.constexpr, INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    x_row, live, matrix_row, first, last, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """[rows of x, rows of the matrix] sums over the inputs from `first` to `last`.

    The first twelve arguments are an `Operands`. Rows of x that are not `live` count as zeros.
    """
    if x_scales is not None:
        return _rounded_tile(
            x + x_row * x_stride, live, x_scales + x_row, x_scale_stride, codes, scales,
            matrix_row, first, last, INPUTS, BLOCK_ROWS, GROUP, DEPTH, STAGES,
        )  # fmt: skip
    else:
        return _widened_tile(
            x + x_row * x_stride, live, codes, scales, zeros, row_scales,
            matrix_row, first, last, ENCODING, INPUTS, BLOCK_ROWS, GROUP, DEPTH, STAGES,
        )  # fmt: skip


@triton.jit
def _rounded_tile(
    x_rows, live, x_scale_rows, x_scale_stride, codes, scales, matrix_row, first, last,
    INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """FP8 by FP8. A step lies within one group, and a tile's rows are consecutive."""
    rows: tl.constexpr = x_rows.shape[0]
    columns: tl.constexpr = matrix_row.shape[0]
    # With tokens on the left, a thread has few of them, and so few scales to apply.
    tokens_left: tl.constexpr = rows >= 64
    depth = tl.arange(0, DEPTH)[None, :]
    x_cells = x_rows[:, None] + depth
    code_cells = codes + matrix_row[:, None] * INPUTS + depth
    if tl.constexpr(BLOCK_ROWS) % columns == 0:
        matrix_row = tl.min(matrix_row)
    scales += matrix_row // BLOCK_ROWS * (INPUTS // GROUP)
    sums = tl.zeros((rows, columns) if tokens_left else (columns, rows), tl.float32)
    for start in tl.range(first, last, DEPTH, num_stages=STAGES):
        x = tl.load(x_cells + start, live[:, None] & _within(start + depth, INPUTS, DEPTH), 0.0)
        weights = tl.load(code_cells + start, _within(start + depth, INPUTS, DEPTH), 0.0)
        left = x if tokens_left else weights
        right = (weights if tokens_left else x).T
        if GROUP == INPUTS:
            sums = tl.dot(left, right, sums)
        else:
            x_scale = tl.load(x_scale_rows + start // GROUP * x_scale_stride)
            scale = tl.load(scales + start // GROUP)
            sums += tl.dot(left, right) * _outer(x_scale, scale, tokens_left)
    if GROUP == INPUTS:
        sums *= _outer(tl.load(x_scale_rows), tl.load(scales), tokens_left)
    return sums if tokens_left else sums.T


@triton.jit
def _outer(x_scale, scale, TOKENS_LEFT: tl.constexpr):
    """`scale` is a scalar where the whole tile shares it."""
    if len(scale.shape) > 0:
        scale = scale[None, :] if TOKENS_LEFT else scale[:, None]
    return (x_scale[:, None] if TOKENS_LEFT else x_scale[None, :]) * scale


@triton.jit
def _widened_tile(
    x_rows, live, codes, scales, zeros, row_scales, matrix_row, first, last,
    ENCODING: tl.constexpr, INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The weights are widened to the inputs' type (weight-only quantization)."""
    depth = tl.arange(0, DEPTH)[:, None]
    x_cells = x_rows[None, :] + depth
    sums = tl.zeros((matrix_row.shape[0], x_rows.shape[0]), tl.float32)
    for start in tl.range(first, last, DEPTH, num_stages=STAGES):
        x = tl.load(x_cells + start, live[None, :] & _within(start + depth, INPUTS, DEPTH), 0.0)
        weights = widen(
            codes, scales, zeros, matrix_row, start, x.dtype,
            ENCODING, INPUTS, BLOCK_ROWS, GROUP, DEPTH,
        )  # fmt: skip
        sums = tl.dot(weights, x, sums, input_precision="ieee")
    return restored(sums, row_scales, matrix_row, x_rows.dtype.element_ty, ENCODING).T


@triton.jit
def restored(x, row_scales, matrix_row, TYPE: tl.constexpr, ENCODING: tl.constexpr):
    """Apply the factors that `widen` leaves out, to its weights or to their products."""
    if TYPE.is_bf16() and (ENCODING == "mxfp4" or ENCODING == "nvfp4"):
        x = x.to(tl.float32) * 2.0**SHORTFALL
    if row_scales is not None:
        x *= tl.load(row_scales + matrix_row)[:, None]
    return x


@triton.jit
def widen(
    codes, scales, zeros, matrix_row, start, TYPE: tl.constexpr, ENCODING: tl.constexpr,
    INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] weights from input `start` on, which still have to be `restored`."""
    rows: tl.constexpr = matrix_row.shape[0]
    span: tl.constexpr = DEPTH if GROUP == INPUTS else min(DEPTH, GROUP & -GROUP)  # Of one scale.
    group = start // GROUP + tl.arange(0, DEPTH // span)[None, :]
    if GROUP & (GROUP - 1) != 0:
        group = (start + tl.arange(0, DEPTH // span)[None, :] * span) // GROUP
    if INPUTS % DEPTH != 0:
        group = tl.minimum(group, INPUTS // GROUP - 1)
    at = (matrix_row // BLOCK_ROWS * (INPUTS // GROUP))[:, None] + group
    if ENCODING == "int4":
        scale = _fetch(scales, at)
    elif ENCODING == "fp8":
        scale = tl.load(scales + at)
    else:
        scale = _byte_scales(scales, matrix_row, start // GROUP, DEPTH // GROUP, INPUTS // GROUP)

    if ENCODING == "fp8":
        column = start + tl.arange(0, DEPTH)[None, :]
        cells = codes + matrix_row[:, None] * INPUTS + column
        values = _e4m3(tl.load(cells, _within(column, INPUTS, DEPTH), 0))
        return (values.to(tl.float32) * _spread(scale, span)).to(TYPE)

    half: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    word = start // 8 + tl.arange(0, DEPTH // 8)[None, :]
    cells = codes.to(tl.pointer_type(tl.int32)) + matrix_row[:, None] * (INPUTS // 8) + word
    words = tl.load(cells, _within(word, INPUTS // 8, DEPTH // 8), 0)
    words = tl.reshape(words, (rows, DEPTH // 32, 4))
    # Each of these is two codes of every word. Together they are [rows, run, word, code, nibble].
    even = tl.join(_pair(words, 0, half, ENCODING), _pair(words, 2, half, ENCODING))
    odd = tl.join(_pair(words, 1, half, ENCODING), _pair(words, 3, half, ENCODING))
    values = tl.reshape(tl.permute(tl.join(even, odd), (0, 1, 4, 5, 2, 3)), (rows, DEPTH))
    if ENCODING == "int4":
        lift: tl.constexpr = 128 if half.is_bf16() else 1024
        if zeros is None:
            values -= lift + MIDDLE
        else:
            zero = (_fetch(zeros, at) + 1.0 * lift).to(half)
            values = _in_pairs(values, "-", _spread(zero, span))
    elif half.is_bf16():
        boost: tl.constexpr = 126 - SHORTFALL
        if ENCODING == "mxfp4":
            bits = tl.minimum(scale.to(tl.int32) + boost, 255) << 7
            scale = bits.to(tl.int16).to(half, bitcast=True)
        else:  # In a bfloat16's bits, an e4m3 is 2^120 too small.
            bits = scale.to(tl.int16)
            scale = ((bits & 0x7F) << 4 | (bits & 0x80) << 8).to(half, bitcast=True)
            scale = scale * 2.0**120 * 2.0**boost
    else:
        values *= 2.0**14
        if ENCODING == "mxfp4":
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            scale = _e4m3(scale)
    return _in_pairs(values.to(TYPE), "*", _spread(scale.to(TYPE), span))


@triton.jit
def _fetch(values, at):
    """By the word that holds each: Triton loads nothing smaller ahead of the step that needs it."""
    kind: tl.constexpr = values.dtype.element_ty
    bits: tl.constexpr = kind.primitive_bitwidth
    if bits == 32:
        return tl.load(values + at)
    else:
        word = tl.load(values.to(tl.pointer_type(tl.int32)) + at // (32 // bits))
        shifted = word >> (at.to(tl.int32) % (32 // bits) * bits)
        return shifted.to(tl.int16 if bits == 16 else tl.int8).to(kind, bitcast=True)


@triton.jit
def _byte_scales(scales, row, first, COUNT: tl.constexpr, GROUPS: tl.constexpr):
    """COUNT of each row's, from its `first` on. Their padding lets four or more load as words."""
    stride: tl.constexpr = (GROUPS + SCALE_RUN - 1) // SCALE_RUN * SCALE_RUN
    group = tl.multiple_of(first, COUNT) + tl.arange(0, COUNT)[None, :]
    at = (row * stride)[:, None] + group
    if COUNT < 4:
        return _fetch(scales, at)
    else:
        return tl.load(scales + at, _within(group, stride, COUNT), 0)


@triton.jit
def _pair(words, NIBBLE: tl.constexpr, HALF: tl.constexpr, ENCODING: tl.constexpr):
    """That nibble of both halves of each word, moved into the bits of two 16-bit floats.

    An int4 code becomes the last bits of a power of two, which lifts it by that power. An e2m1
    code becomes the sign and the lowest exponents, which shrinks it by the exponent's bias.
    """
    if ENCODING == "int4":
        power: tl.constexpr = 0x43004300 if HALF.is_bf16() else 0x64006400
        bits = _and_or(words >> 4 * NIBBLE, 0x000F000F, power)
    else:
        place: tl.constexpr = 6 if HALF.is_bf16() else 9
        sign: tl.constexpr = E2M1_PLACES[NIBBLE][0]
        magnitude: tl.constexpr = E2M1_PLACES[NIBBLE][1]
        magnitudes = _shift(words, place - magnitude) & (0x00070007 << place)
        bits = (words << 15 - sign) & -0x7FFF8000 | magnitudes
    low = bits.to(tl.int16).to(HALF, bitcast=True)
    high = (bits >> 16).to(tl.int16).to(HALF, bitcast=True)
    return tl.join(low, high)


@triton.jit
def _and_or(words, MASK: tl.constexpr, BITS: tl.constexpr):
    """One instruction, where the compiler would spend one on each constant."""
    if INTERPRETED:
        return words & MASK | BITS
    else:
        operands = [words, tl.full((), MASK, tl.int32), tl.full((), BITS, tl.int32)]
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1
        )


@triton.jit
def _in_pairs(left, SIGN: tl.constexpr, right):
    """Neighbours together. Left to itself, the compiler pairs rows, and has to shuffle them."""
    if INTERPRETED or left.dtype.is_fp32():
        return left - right if SIGN == "-" else left * right
    else:
        for_float16: tl.constexpr = SUBTRACT_FLOAT16 if SIGN == "-" else MULTIPLY_FLOAT16
        for_bfloat16: tl.constexpr = SUBTRACT_BFLOAT16 if SIGN == "-" else MULTIPLY_BFLOAT16
        code: tl.constexpr = for_float16 if left.dtype.is_fp16() else for_bfloat16
        return tl.inline_asm_elementwise(
            code, "=r,r,r", [left, right], left.dtype, is_pure=True, pack=2
        )


@triton.jit
def _shift(words, LEFT: tl.constexpr):
    return words << LEFT if LEFT >= 0 else words >> -LEFT


@triton.jit
def _e4m3(codes):
    """Bytes to float16, with no help from the hardware: older cards have none."""
    bits = codes.to(tl.int16)
    return ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _spread(values, SPAN: tl.constexpr):
    """Repeat each column SPAN times."""
    rows: tl.constexpr = values.shape[0]
    count: tl.constexpr = values.shape[1]
    repeated = tl.broadcast_to(values[:, :, None], (rows, count, SPAN))
    return tl.reshape(repeated, (rows, count * SPAN))


@triton.jit
def _within(column, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """Only a last, short step reaches past the end of a row."""
    return tl.full(column.shape, True, tl.int1) if WIDTH % STEP == 0 else column < WIDTH
