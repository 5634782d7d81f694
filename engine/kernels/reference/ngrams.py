"""Hashed n-gram embeddings, and the gate through which they join the residual streams."""

import torch
from torch import Tensor

from engine.kernels.ngrams import LEAST_MATCH, NgramTable
from engine.kernels.reference.streams import norm_each
from engine.kernels.slot_table import History


def look_up_ngrams(table: NgramTable, history: History) -> Tensor:
    """[tokens, heads * head_dim]."""
    tokens, slots, positions = history
    lengths, sizes, first_rows = table.heads
    hashes = lengths.new_zeros(len(slots), len(lengths))
    has_ended = torch.zeros_like(slots, dtype=torch.bool)
    for back, multiplier in enumerate(table.multipliers):
        token = tokens[slots, (positions - back).clamp(min=0)].clamp(min=0).long()
        if back:
            has_ended |= (positions < back) | (token == table.boundary)
        term = token.masked_fill(has_ended, table.boundary) * multiplier
        hashes ^= term[:, None] * (back < lengths)
    rows = first_rows + hashes % sizes
    found = table.rows[rows.cpu()].to(rows.device).float()
    if table.scales is not None:
        found *= table.scales[torch.bucketize(rows, table.scale_starts, right=True) - 1, None]
    return found.flatten(1).to(table.dtype)


def add_ngrams(
    streams: Tensor,  # [tokens, count * hidden], changed in place
    queries: Tensor,  # [tokens, count * hidden], from `norm_streams`
    keys: Tensor,  # [tokens, count * hidden]
    values: Tensor,  # [tokens, hidden], with the stride of `keys`
    norms: tuple[Tensor, Tensor],  # [count * hidden]: of the keys, and of the result
    eps: float,
) -> Tensor:
    hidden = values.shape[1]
    count = streams.shape[1] // hidden
    normed_keys = norm_each(keys.unflatten(1, (count, hidden)), norms[0], eps)
    products = normed_keys * queries.unflatten(1, (count, hidden))
    matches = products.sum(-1, keepdim=True) * count / hidden**0.5
    gates = (matches.abs().clamp(min=LEAST_MATCH).sqrt() * matches.sign()).sigmoid()
    added = gates * values[:, None]
    streams += added.flatten(1)
    return norm_each(added, norms[1], eps).flatten(1).to(streams.dtype)
