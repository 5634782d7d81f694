"""The element-wise parts of a decoder layer, and its matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.heads import HeadNorms, Rotation
from engine.kernels.packed import Activations, Rounding, wide
from engine.kernels.reference.packed import round_to_fp8

QUICK_GELU = 1.702


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, in] by a weight of [out, in]."""
    return functional.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, kind: str, limit: float | None = None) -> Tensor:
    """[tokens, in] to [tokens, out], by a weight of [gate then up, in]."""
    return wide(activate(linear(x, weight), kind, gated=True, limit=limit))


def head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """The plain product, kept in float32: `out` is [tokens, vocab]."""
    out.copy_(functional.linear(x, weight))


def norm(
    x: Tensor,  # [tokens, hidden]
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,  # "rms", "rms_plus_one" (scales by 1 + weight) or "layer"
    residual: Tensor | None = None,
    rounding: Rounding | None = None,
    scalar: Tensor | None = None,  # [1]: multiplies the sum, in place too
) -> Activations:
    """Normalise `x`; or, given a residual, add `x` to it in place and normalise the sum."""
    total = x if residual is None else residual.add_(x)
    values = (total if scalar is None else total.mul_(scalar)).float()
    if kind == "layer":
        values = values - values.mean(-1, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    values = values * (weight.float() + 1 if kind == "rms_plus_one" else weight.float())
    return _result((values if bias is None else values + bias).to(x.dtype), rounding)


def activate(
    x: Tensor,  # If gated, gate then up, or the two in turns.
    kind: str,  # "silu", "gelu", "gelu_tanh", "relu", "relu2", or gpt-oss's gated "clamped"
    gated: bool,
    rounding: Rounding | None = None,
    limit: float | None = None,  # Of "clamped".
    interleaved: bool = False,
) -> Activations:
    if not gated:
        return _result(activation(x.float(), kind).to(x.dtype), rounding)
    gate, up = x.float().unflatten(1, (-1, 2)).unbind(2) if interleaved else x.float().chunk(2, 1)
    if kind == "clamped":
        assert limit is not None
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit) + 1
    return _result((activation(gate, kind) * up).to(x.dtype), rounding)


def activation(x: Tensor, kind: str) -> Tensor:
    if kind == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    if kind == "relu2":
        return x.relu().square()
    if kind == "clamped":
        return x * (QUICK_GELU * x).sigmoid()
    return getattr(functional, kind)(x)


def _result(x: Tensor, rounding: Rounding | None) -> Activations:
    return x if rounding is None else round_to_fp8(x, rounding)


def rotate_and_store(
    qkv: Tensor,  # [tokens, (heads + 2 * kv_heads) * head_dim]
    rotation: Rotation | None,
    rope_rows: Tensor,  # [tokens] int32
    cache: Tensor,  # [2, pages, page_size, kv_heads, head_dim]: one layer's keys and values
    locations: Tensor | None,  # [tokens] int32: page * page_size + offset. None: only queries.
    norms: HeadNorms | None = None,
    kv_scales: Tensor | None = None,  # [2, kv_heads]: keys and values are stored divided by these
) -> Tensor:
    """Norm and rotate the heads, write keys and values, and return the queries."""
    kv_heads, head_dim = cache.shape[-2:]

    def prepared(heads: Tensor, weight: Tensor | None) -> Tensor:
        if norms and weight is not None:
            heads = wide(norm(heads, weight, None, norms.eps, norms.kind))
        if rotation:
            heads = rotate(heads, rotation.table[rope_rows, None], rotation.apart)
        return heads

    queries = qkv.unflatten(1, (-1, head_dim))
    if locations is not None:
        queries, keys, values = queries.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norms and norms.of_values:
            values = wide(norm(values, values.new_ones(head_dim), None, norms.eps, "rms"))
        planes = torch.stack([prepared(keys, norms.key if norms else None), values])
        store(
            planes if kv_scales is None else planes / kv_scales[:, None, :, None], cache, locations
        )
    queries = prepared(queries, norms.query if norms else None)
    if rotation and rotation.query_scales is not None:
        queries = (queries * rotation.query_scales[rope_rows, None, None]).to(qkv.dtype)
    return queries  # [tokens, heads, head_dim]


def store(planes: Tensor, cache: Tensor, locations: Tensor) -> None:
    """`planes` is [2, tokens, kv_heads, head_dim]."""
    page_size = cache.shape[2]
    for held, plane in zip(cache, planes, strict=True):
        held[locations // page_size, locations % page_size] = _narrow(plane, cache.dtype)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An 8-bit float has no infinity, so what is too large for it stops at its largest value."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def rotate(x: Tensor, angles: Tensor, apart: int | None = None) -> Tensor:
    """Dimension i turns with i + `apart`. By default the pairs leave no gap."""
    cos, sin = angles.chunk(2, dim=-1)
    pairs = cos.shape[-1]
    apart = apart or pairs
    first, between, second, rest = x.tensor_split([pairs, apart, apart + pairs], dim=-1)
    rotated = [first * cos - second * sin, between, second * cos + first * sin, rest]
    return torch.cat(rotated, dim=-1).to(x.dtype)
