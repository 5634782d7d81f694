"""A mixture of experts: choose each token's experts, and add up what they give."""

import torch
from torch import Tensor

from engine.kernels.reference.layers import activate, linear


def route(
    scores: Tensor,  # [tokens, experts]
    top_k: int,
    kind: str,  # "softmax", "top_softmax" (over the chosen alone) or "sparsemixer"
    jitter: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Float32 weights and int32 ids of the best experts, [tokens, top_k]. Low ids win ties."""
    scores, ids = scores.float().sort(dim=-1, descending=True, stable=True)
    if kind == "sparsemixer":
        weights = torch.stack([_share_of_first(scores[:, k:], jitter) for k in range(top_k)], 1)
    else:
        weights = (scores if kind == "softmax" else scores[:, :top_k]).softmax(-1)[:, :top_k]
    return weights.contiguous(), ids[:, :top_k].int()


def _share_of_first(scores: Tensor, jitter: float) -> Tensor:
    """The best score's softmax weight, among the scores that are relatively close to it."""
    best = scores[:, :1]
    far = (best - scores) / scores.abs().maximum(best) > 2 * jitter
    return scores.masked_fill(far, -torch.inf).softmax(-1)[:, 0]


def experts(
    x: Tensor,  # [tokens, hidden]
    gate_up: Tensor,  # [experts, 2 * inner, hidden]
    down: Tensor,  # [experts, hidden, inner]
    weights: Tensor,  # [tokens, top_k] float32
    ids: Tensor,  # [tokens, top_k] int32
    kind: str,  # Of activation.
) -> Tensor:
    """The weighted sum of each token's gated MLPs: [tokens, hidden]."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        inner = activate(linear(x[tokens], gate_up[expert]), kind, gated=True)
        total[tokens] += linear(inner, down[expert]) * weights[tokens, choices, None]
    return total.to(x.dtype)
