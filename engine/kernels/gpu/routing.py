"""The router of a mixture of experts (MoE): its top-k. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.overlap import await_inputs, overlapped
from engine.kernels.routing import Routing


def route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, count = scores.shape
    top_k = routing.top_k
    weights = scores.new_empty(tokens, top_k, dtype=torch.float32)
    ids = scores.new_empty(tokens, top_k, dtype=torch.int32)
    _route[(tokens,)](
        scores, scores.stride(0), weights, ids,
        routing.jitter, routing.bias, routing.scale, routing.expert_scales, routing.sharpness,
        KIND=routing.kind, SIGMOID=routing.kind.endswith("sigmoid"),
        EXPERTS=count, EXPERTS_UP=triton.next_power_of_2(count),
        TOP_K=top_k, TOP_K_UP=triton.next_power_of_2(top_k),
        GROUPS=routing.groups, GROUPS_UP=triton.next_power_of_2(routing.groups),
        KEPT_GROUPS=routing.kept_groups, num_warps=1, **overlapped(scores.device),
    )  # fmt: skip
    return weights, ids


@triton.jit
def _route(
    scores, stride, weights, ids, jitter, bias, scale, expert_scales, sharpness,
    KIND: tl.constexpr, SIGMOID: tl.constexpr, EXPERTS: tl.constexpr, EXPERTS_UP: tl.constexpr,
    TOP_K: tl.constexpr, TOP_K_UP: tl.constexpr, GROUPS: tl.constexpr, GROUPS_UP: tl.constexpr,
    KEPT_GROUPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, EXPERTS_UP)
    choice = tl.arange(0, TOP_K_UP)
    left = tl.load(scores + token * stride + expert, expert < EXPERTS, 0.0).to(tl.float32)
    left *= sharpness
    if SIGMOID:
        sigmoids = tl.sigmoid(left)
        left = sigmoids
    if bias is not None:
        left += tl.load(bias + expert, expert < EXPERTS, 0.0)
    # -inf marks what can't be chosen, so no score may be -inf or NaN: padded rows hold anything.
    left = tl.where(expert < EXPERTS, tl.where(left > -3e38, left, -3e38), -float("inf"))
    highest = tl.max(left)
    total = tl.sum(tl.exp(left - highest))
    if KEPT_GROUPS < GROUPS:
        left = _of_best_groups(left, expert, EXPERTS // GROUPS, GROUPS_UP, KEPT_GROUPS, SIGMOID)
    chosen = tl.zeros([TOP_K_UP], tl.int32)
    shares = tl.zeros([TOP_K_UP], tl.float32)
    for k in tl.static_range(TOP_K):
        best, best_expert = tl.max(left, 0, return_indices=True)
        if KIND == "sparsemixer":
            far = (best - left) / tl.maximum(tl.abs(left), best) > 2 * jitter
            share = 1 / tl.sum(tl.where(far, 0.0, tl.exp(left - best)))
        elif SIGMOID:
            share = tl.sum(tl.where(expert == best_expert, sigmoids, 0.0))
        else:
            share = tl.exp(best - highest)
        chosen = tl.where(choice == k, best_expert, chosen)
        shares = tl.where(choice == k, share, shares)
        left = tl.where(expert == best_expert, -float("inf"), left)
    if KIND == "softmax":
        shares /= total
    elif KIND == "top_softmax":
        shares /= tl.sum(shares)
    elif KIND == "top_sigmoid":
        shares /= tl.sum(shares) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen).to(tl.float32)
    tl.store(weights + token * TOP_K + choice, shares * scale, choice < TOP_K)
    tl.store(ids + token * TOP_K + choice, chosen, choice < TOP_K)


@triton.jit
def _of_best_groups(
    left, expert, SIZE: tl.constexpr, GROUPS_UP: tl.constexpr, KEPT: tl.constexpr,
    COUNTS_TWO: tl.constexpr,
):  # fmt: skip
    group = tl.arange(0, GROUPS_UP)
    members = tl.where(expert[None, :] // SIZE == group[:, None], left[None, :], -float("inf"))
    worth, best = tl.max(members, 1, return_indices=True)
    if COUNTS_TWO:
        worth += tl.max(tl.where(expert[None, :] == best[:, None], -float("inf"), members), 1)
    ties = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
    beaten_by = tl.sum(((worth[None, :] > worth[:, None]) | ties).to(tl.int32), 1)
    return tl.max(tl.where((beaten_by < KEPT)[:, None], members, -float("inf")), 0)
