"""What the kernels that prepare attention's heads take, besides the heads themselves."""

from typing import NamedTuple

from torch import Tensor


class Rotation(NamedTuple):
    """RoPE in its half-split form. A token's row of the tables is its position."""

    table: Tensor  # [rows, rotated dimensions] float32: cosines, then sines
    apart: int  # The two dimensions of a pair.
    query_scales: Tensor | None = None  # [rows] float32


class HeadNorms(NamedTuple):
    """An RMS norm of each head, before RoPE."""

    query: Tensor  # [head_dim]
    key: Tensor | None  # None in a layer that computes no keys.
    eps: float
    kind: str = "rms"
    of_values: bool = False  # They get one too, without a weight.


class LatentNorm(NamedTuple):
    weight: Tensor  # [latent]
    eps: float
