"""What latent attention (MLA) does before and after it attends."""

import torch
from torch import Tensor

from engine.kernels.heads import LatentNorm
from engine.kernels.packed import wide
from engine.kernels.reference import layers


def by_head(
    x: Tensor,  # [tokens, heads, in]
    weights: Tensor,  # [heads, in, out]
    out: Tensor,  # [tokens, heads, out]
) -> None:
    out.copy_(torch.einsum("thi,hio->tho", x, weights))


def attend_run(
    queries: Tensor,  # [tokens, heads, key_dim]
    rotated_queries: Tensor,  # [tokens, heads, rotated]
    expanded: Tensor,  # [length, heads, key_dim + value_dim]
    rotated_keys: Tensor,  # [length, rotated]
    scale: float,
    out: Tensor,  # [tokens, heads, value_dim]
) -> None:
    keys, values = expanded.float().tensor_split([queries.shape[2]], dim=2)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys)
    scores += torch.einsum("qhd,kd->hqk", rotated_queries.float(), rotated_keys.float())
    is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(len(keys) - len(queries) + 1)
    weights = (scores * scale).masked_fill(is_later, -torch.inf).softmax(-1)
    out.copy_(torch.einsum("hqk,khd->qhd", weights, values))


def store_latent(
    compressed: Tensor,  # [tokens, latent + rotated]
    queries: Tensor,  # [tokens, heads, rotated]
    out: Tensor,  # [tokens, heads, rotated]: gets the queries, with the pairs' first values first
    norm: LatentNorm,
    table: Tensor,  # [table rows, rotated] float32: cosines, then sines
    rope_rows: Tensor,  # [tokens] int32
    adjacent_pairs: bool,
    cache: Tensor,  # [2, pages, page_size, 1, (latent + rotated) / 2]: half of each in a plane
    locations: Tensor,  # [tokens] int32
) -> None:
    def rotate(x: Tensor) -> Tensor:
        halves = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1) if adjacent_pairs else x
        return layers.rotate(halves, table[rope_rows, None])

    latent, key = compressed[:, None].tensor_split([len(norm.weight)], dim=-1)
    latent = wide(layers.norm(latent, norm.weight, None, norm.eps, "rms"))
    parts = [torch.stack(part.chunk(2, dim=-1)) for part in (latent, rotate(key))]
    layers.store(torch.cat(parts, dim=-1), cache, locations)
    out.copy_(rotate(queries))
