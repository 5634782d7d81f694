"""Gated residual streams (hyper-connections)."""

from torch import Tensor

from engine.kernels.packed import Activations, Rounding
from engine.kernels.reference.packed import round_to_fp8


def norm_streams(
    streams: Tensor,  # [tokens, count * hidden], changed in place
    weight: Tensor,  # [count * hidden]
    eps: float,
    count: int,
    branch: Tensor | None = None,  # [tokens, hidden]
    gates: Tensor | None = None,  # [tokens, count]
) -> Tensor:
    """Whatever reads the norms wants them divided by `count`, so that is done here, once."""
    each = streams.unflatten(1, (count, -1))
    if branch is not None and gates is not None:
        each += 2 * gates.float().sigmoid()[:, :, None] * branch.float()[:, None]
    return (norm_each(each, weight, eps) / count).flatten(1).to(streams.dtype)


def mix_streams(
    normed: Tensor,  # [tokens, count * hidden]
    gates: Tensor,  # [tokens, count * hidden]
    count: int,
    rounding: Rounding | None = None,
) -> Activations:
    weighed = normed.float() * gates.float().sigmoid()
    mixed = weighed.unflatten(1, (count, -1)).sum(1).to(normed.dtype)
    return mixed if rounding is None else round_to_fp8(mixed, rounding)


def norm_each(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """An RMS norm of [tokens, count, hidden] that scales by 1 + weight, in float32."""
    x = x.float()
    scales = 1 + weight.float().view(x.shape[1:])
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * scales
