"""A mixture of experts (MoE): choose each token's experts, and add up what they give."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, Matrix, Packed, Rounded, wide
from engine.kernels.reference.layers import activate, linear
from engine.kernels.reference.packed import packed_linear
from engine.kernels.routing import Routing


def route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Float32 weights and int32 ids of the best experts, [tokens, top_k]. Low ids win ties."""
    scores = scores.float() * routing.sharpness
    is_sigmoid = routing.kind.endswith("sigmoid")
    shares = scores.sigmoid() if is_sigmoid else scores.softmax(-1)
    worth = shares if is_sigmoid else scores
    if routing.bias is not None:
        worth = worth + routing.bias
    if routing.kept_groups < routing.groups:
        worth = _of_best_groups(worth, routing, counted=2 if is_sigmoid else 1)
    ordered, ids = worth.sort(dim=-1, descending=True, stable=True)
    ids = ids[:, : routing.top_k]
    if routing.kind == "sparsemixer":
        each = [_share_of_first(ordered[:, k:], routing.jitter) for k in range(routing.top_k)]
        weights = torch.stack(each, 1)
    else:
        weights = shares.gather(1, ids)
    if routing.kind.startswith("top_"):
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[ids]
    return weights * routing.scale, ids.int()


def _of_best_groups(worth: Tensor, routing: Routing, counted: int) -> Tensor:
    """The experts of other groups are worth minus infinity."""
    grouped = worth.unflatten(1, (routing.groups, -1))
    order = grouped.topk(counted).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
    is_left_out = order.argsort(-1) >= routing.kept_groups
    return grouped.masked_fill(is_left_out[:, :, None], -torch.inf).flatten(1)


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
    limit: float | None = None,
    up_bias: Tensor | None = None,  # [experts, gate_up's rows]
    down_bias: Tensor | None = None,  # [experts, hidden]
) -> Tensor:
    """The weighted sum of each token's MLPs: [tokens, hidden]."""
    count, hidden, width = down.shape
    gated = gate_up.shape[1] > width
    total = weights.new_zeros(len(ids), hidden)
    for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        product = _multiply(_rows(x, tokens), gate_up, up_bias, expert)
        inner = activate(product, kind, gated, limit=limit)
        total[tokens] += _multiply(inner, down, down_bias, expert) * weights[tokens, choices, None]
    return total.to(x.dtype)


def _rows(x: Activations, tokens: Tensor) -> Activations:
    if isinstance(x, Rounded):
        return Rounded(x.values[tokens], x.scales[:, tokens], len(tokens), x.dtype)
    return x[tokens]


def _multiply(x: Activations, matrices: Matrix, biases: Tensor | None, expert: int) -> Tensor:
    matrix = matrices[expert]
    bias = None if biases is None else biases[expert]
    if isinstance(matrix, Packed):
        return packed_linear(x, matrix, bias)
    return linear(wide(x), matrix, bias)
