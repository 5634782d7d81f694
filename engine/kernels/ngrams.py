"""A rank's part of an n-gram table, as the kernels take it."""

from typing import NamedTuple

import torch
from torch import Tensor

LEAST_MATCH = 1e-6  # Between a query and a key, before its root is taken.


class NgramTable(NamedTuple):
    """An n-gram's hash is the XOR of each token times its multiplier, modulo a head's rows."""

    rows: Tensor  # [rows, head_dim] in host memory, which is pinned if a GPU reads it.
    scales: Tensor | None  # [stretches] float32, for rows in FP8.
    scale_starts: Tensor  # [stretches] int64: the first row that each multiplies, in order.
    multipliers: Tensor  # [longest] int64: of the token itself, and then of each before it.
    heads: Tensor  # [3, heads] int64: the n-gram's length, the number of rows and the first row.
    boundary: int  # It stands for all tokens before itself, and before a sequence's start.
    dtype: torch.dtype  # Of the result.
