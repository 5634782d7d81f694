"""The element-wise parts of a decoder layer, and its matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.packed import Activations, Rounding, wide
from engine.kernels.reference.packed import round_to_fp8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, in] by a weight of [out, in]."""
    return functional.linear(x, weight, bias)


def head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """The same product, kept in float32: `out` is [tokens, vocab]."""
    out.copy_(functional.linear(x, weight))


def norm(
    x: Tensor,  # [tokens, hidden]
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,  # "rms", "rms_plus_one" (scales by 1 + weight) or "layer"
    residual: Tensor | None = None,
    rounding: Rounding | None = None,
) -> Activations:
    """Normalise `x`; or, given a residual, add `x` to it in place and normalise the sum."""
    values = (x if residual is None else residual.add_(x)).float()
    if kind == "layer":
        values = values - values.mean(-1, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    values = values * (weight.float() + 1 if kind == "rms_plus_one" else weight.float())
    return _result((values if bias is None else values + bias).to(x.dtype), rounding)


def activate(x: Tensor, kind: str, gated: bool, rounding: Rounding | None = None) -> Activations:
    """Apply "silu", "gelu", "gelu_tanh", "relu" or "relu2". If gated, `x` is gate then up."""
    gate, up = x.float().chunk(2, dim=-1) if gated else (x.float(), 1.0)
    if kind == "gelu_tanh":
        gate = functional.gelu(gate, approximate="tanh")
    elif kind == "relu2":
        gate = gate.relu().square()
    else:
        gate = getattr(functional, kind)(gate)
    return _result((gate * up).to(x.dtype), rounding)


def _result(x: Tensor, rounding: Rounding | None) -> Activations:
    return x if rounding is None else round_to_fp8(x, rounding)


def rotate_and_store(
    qkv: Tensor,  # [tokens, (heads + 2 * kv_heads) * head_dim]
    table: Tensor | None,  # [table rows, rotary_dim] float32: cosines, then sines
    table_rows: Tensor,  # [tokens] int32
    cache: Tensor,  # [2, pages, page_size, kv_heads, head_dim]: one layer's keys and values
    locations: Tensor,  # [tokens] int32: page * page_size + offset
    head_norms: tuple[Tensor, Tensor] | None = None,  # RMS weights of a query and a key head
    eps: float = 0.0,
    norm_kind: str = "rms",
    kv_scales: Tensor | None = None,  # [2, kv_heads]: keys and values are stored divided by these
) -> Tensor:
    """Apply RoPE in its half-split form, write keys and values, and return the queries."""
    page_size, kv_heads, head_dim = cache.shape[-3:]
    heads = qkv.unflatten(1, (-1, head_dim))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if head_norms is not None:
        queries = wide(norm(queries, head_norms[0], None, eps, norm_kind))
        keys = wide(norm(keys, head_norms[1], None, eps, norm_kind))
    if table is not None:
        angles = table[table_rows, None]
        queries = rotate(queries, angles)
        keys = rotate(keys, angles)
    if kv_scales is not None:
        keys = keys / kv_scales[0, :, None]
        values = values / kv_scales[1, :, None]
    pages = locations // page_size
    offsets = locations % page_size
    cache[0, pages, offsets] = _narrow(keys, cache.dtype)
    cache[1, pages, offsets] = _narrow(values, cache.dtype)
    return queries  # [tokens, heads, head_dim]


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An 8-bit float has no infinity, so what is too large for it stops at its largest value."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(rotated, dim=-1).to(x.dtype)
