"""Norms over all of a token's query heads and all its key heads, which ranks hold in parts."""

import torch
from torch import Tensor


def mean_squares(x: Tensor, split: int) -> Tensor:
    """[tokens, queries then keys] to [tokens, 2] float32."""
    parts = x.float().tensor_split([split], dim=1)
    return torch.stack([part.square().mean(1) for part in parts], dim=1)


def norm_by_squares(
    x: Tensor, split: int, squares: Tensor, ranks: int, weight: Tensor, eps: float
) -> None:
    """`weight` has a value for each column of `x`."""
    is_key = torch.arange(x.shape[1], device=x.device) >= split
    x.copy_(x * torch.rsqrt(squares / ranks + eps)[:, is_key.long()] * weight)
