"""Products of 2 to 64 tokens on Hopper, which wait on the weights' bandwidth alone.

The weights are the tensor cores' tall operand and the tokens their thin one, so few tokens take
little of a tile. Both come by the copy engine (TMA), which fills with zeros past their edges.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine.kernels.gpu.card import describe_card
from engine.kernels.gpu.overlap import await_inputs, fetch_ahead, overlapped

ALIGNMENT = 16  # Bytes, of each row.
LEAST_OUTPUTS = 2048  # Fewer would leave too much of the card idle.
LINES_AHEAD = tl.constexpr(8)
STAGGER = tl.constexpr(1536)  # Inputs. Programs begin so far apart, which spreads their reads.


class CopiedTile(NamedTuple):
    """Of a product whose operands come by the copy engine."""

    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


TILES = (
    CopiedTile(tokens=8, outputs=16, depth=256, warps=1, stages=8),
    CopiedTile(tokens=16, outputs=16, depth=256, warps=1, stages=6),
    CopiedTile(tokens=32, outputs=64, depth=256, warps=4, stages=4),
    CopiedTile(tokens=64, outputs=64, depth=128, warps=4, stages=7),
)
# With so many outputs, several programs share a processor and each needs fewer loads under way.
WIDE = 4096
WIDE_STAGES = 4


def thin_tile(x: Tensor, weight: Tensor) -> CopiedTile | None:
    """None where cuBLAS is as quick, or the copy engine can't read the operands."""
    tile = next((tile for tile in TILES if len(x) <= tile.tokens), None)
    if tile is None or len(weight) < LEAST_OUTPUTS or not suits_copy_engine(x, weight):
        return None
    return tile._replace(stages=WIDE_STAGES) if tile.warps == 1 and len(weight) >= WIDE else tile


def suits_copy_engine(x: Tensor, weight: Tensor, other_stride: int = 0) -> bool:
    """Whether the card is a Hopper, the values have 16 bits and every row is aligned."""
    edges = x.storage_offset(), x.stride(0), weight.storage_offset(), weight.stride(0), other_stride
    is_aligned = not any(edge * x.itemsize % ALIGNMENT for edge in edges)
    return is_aligned and x.itemsize == 2 and describe_card(x.device).is_hopper


def thin_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, tile: CopiedTile
) -> None:
    outputs, inputs = weight.shape
    _thin_product[(triton.cdiv(outputs, tile.outputs),)](
        TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.depth]),
        weight, bias, out, len(x), outputs, out.stride(0), inputs,
        tile.tokens, tile.outputs, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **overlapped(x.device),
    )  # fmt: skip


@triton.jit
def staggered(count, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """The first input of this program's step number `count`."""
    steps: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    step = tl.program_id(0) * (STAGGER // DEPTH) % steps + count
    return tl.where(step < steps, step, step - steps) * DEPTH


@triton.jit
def fetch_first_lines(weight_ptr, rows, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    starts = weight_ptr + rows.to(tl.int64) * INPUTS
    fetch_ahead(starts[None, :], staggered(0, INPUTS, DEPTH), INPUTS, LINES_AHEAD)


@triton.jit(do_not_specialize=["tokens"])
def _thin_product(
    x, weight, weight_ptr, bias_ptr, out_ptr, tokens, outputs, out_stride, INPUTS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    first_output = tl.program_id(0) * OUTPUTS
    output = first_output + tl.arange(0, OUTPUTS)
    if OVERLAP:
        fetch_first_lines(weight_ptr, tl.minimum(output, outputs - 1), INPUTS, DEPTH)
    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    await_inputs(OVERLAP)
    for count in range((INPUTS + DEPTH - 1) // DEPTH):
        start = staggered(count, INPUTS, DEPTH)
        sums = tl.dot(weight.load([first_output, start]), x.load([0, start]).T, sums)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + output, output < outputs).to(tl.float32)[:, None]
    token = tl.arange(0, TOKENS)[None, :]
    inside = (token < tokens) & (output < outputs)[:, None]
    tl.store(out_ptr + token * out_stride + output[:, None], sums, inside)
