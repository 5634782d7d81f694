"""Gates on a mixer's output, and on a shared expert's."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, GroupNorm, Rounding
from engine.kernels.reference.layers import activation
from engine.kernels.reference.packed import round_to_fp8


def gate(
    x: Tensor,  # [tokens, width]
    gates: Tensor,  # [tokens, width]
    kind: str,  # Of `activate`, or "sigmoid"
    norm: GroupNorm | None = None,
    rounding: Rounding | None = None,
) -> Activations:
    factors = activation(gates.float(), kind)
    if norm is None:
        values = x.float() * factors
    elif norm.after_gate:
        values = _by_group(x.float() * factors, norm)
    else:
        values = _by_group(x.float(), norm) * factors
    result = values.to(x.dtype)
    return result if rounding is None else round_to_fp8(result, rounding)


def add_gated(
    total: Tensor,  # [tokens, hidden], changed in place
    term: Tensor,
    x: Tensor,
    gate: Tensor | None,  # [1, hidden]
) -> None:
    total += term if gate is None else term * (x.float() @ gate.float().T).sigmoid()


def _by_group(x: Tensor, norm: GroupNorm) -> Tensor:
    groups = x.unflatten(1, (-1, norm.size))
    groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + norm.eps)
    return (groups * norm.weight.view(-1, norm.size)).flatten(1)
