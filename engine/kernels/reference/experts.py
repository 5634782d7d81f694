"""A mixture of experts: choose each token's experts, and add up what they give."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, Matrix, Packed, Rounded, wide
from engine.kernels.reference.layers import activate, linear
from engine.kernels.reference.packed import packed_linear


def route(
    scores: Tensor,  # [tokens, experts]
    top_k: int,
    kind: str,  # "softmax", "sigmoid" or "sparsemixer". With "top_", the chosen add up to 1.
    jitter: float = 0.0,
    bias: Tensor | None = None,  # [experts] float32: added to a sigmoid for the choice alone
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Float32 weights and int32 ids of the best experts, [tokens, top_k]. Low ids win ties."""
    if bias is not None:
        shares = scores.float().sigmoid()
        ids = (shares + bias).argsort(dim=-1, descending=True, stable=True)[:, :top_k]
        weights = shares.gather(1, ids)
        if kind == "top_sigmoid":
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return weights * scale, ids.int()
    scores, ids = scores.float().sort(dim=-1, descending=True, stable=True)
    if kind == "sparsemixer":
        weights = torch.stack([_share_of_first(scores[:, k:], jitter) for k in range(top_k)], 1)
    else:
        weights = (scores if kind == "softmax" else scores[:, :top_k]).softmax(-1)[:, :top_k]
    return weights * scale, ids[:, :top_k].int()


def _share_of_first(scores: Tensor, jitter: float) -> Tensor:
    """The best score's softmax weight, among the scores that are relatively close to it."""
    best = scores[:, :1]
    far = (best - scores) / scores.abs().maximum(best) > 2 * jitter
    return scores.masked_fill(far, -torch.inf).softmax(-1)[:, 0]


def experts(
    x: Activations,  # [tokens, hidden]
    gate_up: Matrix,  # [experts, 2 * inner, hidden], or [experts, inner, hidden] without gates
    down: Matrix,  # [experts, hidden, inner]
    weights: Tensor,  # [tokens, top_k] float32
    ids: Tensor,  # [tokens, top_k] int32. An id outside the stacks is another rank's expert.
    kind: str,  # Of activation.
) -> Tensor:
    """The weighted sum of each token's MLPs: [tokens, hidden]."""
    count, hidden, width = down.shape
    gated = gate_up.shape[1] > width
    total = weights.new_zeros(len(ids), hidden)
    for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        inner = activate(_multiply(_rows(x, tokens), gate_up[expert]), kind, gated)
        total[tokens] += _multiply(inner, down[expert]) * weights[tokens, choices, None]
    return total.to(x.dtype)


def _rows(x: Activations, tokens: Tensor) -> Activations:
    if isinstance(x, Rounded):
        return Rounded(x.values[tokens], x.scales[:, tokens], len(tokens), x.dtype)
    return x[tokens]


def _multiply(x: Activations, matrix: Matrix) -> Tensor:
    return packed_linear(x, matrix) if isinstance(matrix, Packed) else linear(wide(x), matrix)
