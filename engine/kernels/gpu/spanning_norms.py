"""Norms over all of a token's heads, in two kernels between which the ranks add up their sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.gpu.rounding import warps_for


def mean_squares(x: Tensor, split: int) -> Tensor:
    tokens, width = x.shape
    squares = x.new_empty(tokens, 2, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _mean_squares[(tokens,)](
        x, squares, x.stride(0), width, split, block,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip
    return squares


def norm_by_squares(
    x: Tensor, split: int, squares: Tensor, ranks: int, weight: Tensor, eps: float
) -> None:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    _norm_by_squares[(tokens,)](
        x, squares, weight, eps, ranks, x.stride(0), width, split, block,
        num_warps=warps_for(block), **overlapped(x.device),
    )  # fmt: skip


@triton.jit
def _mean_squares(
    x_ptr, squares_ptr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + token * STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
    of_queries = tl.sum(tl.where(column < SPLIT, x * x, 0.0))
    of_keys = tl.sum(tl.where(column < SPLIT, 0.0, x * x))
    tl.store(squares_ptr + 2 * token, of_queries / SPLIT)
    tl.store(squares_ptr + 2 * token + 1, of_keys / (WIDTH - SPLIT))


@triton.jit
def _norm_by_squares(
    x_ptr, squares_ptr, weight_ptr, eps, RANKS: tl.constexpr, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    cells = x_ptr + token * STRIDE + column
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    of_queries = tl.rsqrt(tl.load(squares_ptr + 2 * token) / RANKS + eps)
    of_keys = tl.rsqrt(tl.load(squares_ptr + 2 * token + 1) / RANKS + eps)
    x = tl.load(cells, column < WIDTH, 0.0).to(tl.float32)
    tl.store(cells, x * tl.where(column < SPLIT, of_queries, of_keys) * weight, column < WIDTH)
