"""The mixer for multi-head latent attention (MLA), which caches only the latent.

A head's keys and values are two matrices times the latent. The first is applied to the query and
the second to what the head has read (weight absorption), so that neither is ever computed.
For a long run of a prompt it pays to compute them, since attention then has a third of the work.
"""

from functools import partial

import torch
from torch import Tensor

from engine.kernels.attention import NOTHING_LEARNED, LayerCache, LongRun
from engine.kernels.heads import LatentNorm
from engine.kernels.packed import Activations
from engine.models.adapted import ByHead, Site
from engine.models.modules import Norm
from engine.models.parts import Part, Piece, side_by_side
from engine.models.shard import Shard
from engine.protocol.spec import LatentSpec


class LatentAttention:
    """A rank has some of the heads, and computes and caches the whole latent."""

    def __init__(self, shard: Shard, prefix: str, spec: LatentSpec) -> None:
        assert spec.rope is not None
        name = f"{prefix}self_attn"
        heads = Part(spec.heads, shard.group.share(spec.heads))
        queries = heads.times(spec.key_dim + spec.rope.dim)
        first = Piece(f"{name}.q_proj", queries)
        self.widening = None
        if rank := spec.query_rank:
            first = Piece(f"{name}.q_a_proj", Part.whole(rank))
            weight = shard.whole(f"{name}.q_a_layernorm.weight", rank)
            norm = Norm(shard.ops, weight, bias=None, eps=spec.latent_eps, kind="rms")
            widen = shard.by_outputs([Piece(f"{name}.q_b_proj", queries)], bias=False, inputs=rank)
            self.widening = norm, widen
        compressed = Piece(f"{name}.kv_a_proj_with_mqa", Part.whole(spec.head_dim))

        self.spec = spec
        self.ops = shard.ops
        self.inputs = shard.by_outputs([first, compressed], bias=False)
        self.rounding = self.inputs.rounding
        weight = shard.whole(f"{name}.kv_a_layernorm.weight", spec.latent)
        self.latent_norm = LatentNorm(weight, spec.latent_eps)
        self.rope_table = shard.rotation(spec.rope).table
        sizes = [spec.key_dim, spec.value_dim]
        both = shard.some_rows(f"{name}.kv_b_proj.weight", [heads.times(sum(sizes))], spec.latent)
        self.expansion = both.unflatten(0, (-1, sum(sizes)))
        self.to_keys, self.to_values = self.expansion.split(sizes, dim=1)
        keys, values = side_by_side([Part.whole(size) for size in sizes])
        by_head = partial(ByHead, f"{name}.kv_b_proj", heads, inputs=spec.latent)
        self.key_adapters = shard.site(by_head(keys, is_transposed=True))
        self.value_adapters = shard.site(by_head(values))
        self.output = shard.by_inputs(f"{name}.o_proj", spec.heads * spec.value_dim, bias=False)
        # A checkpoint's are those of keys and values. The latent is normed, and needs none.
        shard.kv_scales(name, Part.whole(1))

    def forward(self, x: Activations, rope_rows: Tensor, cache: LayerCache) -> Tensor:
        spec = self.spec
        queries, plain = self.store(x, rope_rows, cache)
        self._by_head(plain, self.to_keys, self.key_adapters, out=queries[..., : spec.latent])
        mixed = plain.new_empty(*plain.shape[:2], spec.value_dim)
        read = cache.attend(queries, NOTHING_LEARNED)
        self._by_head(read, self.to_values.mT, self.value_adapters, out=mixed)
        for run in cache.long_runs:
            own = plain[run.tokens], queries[run.tokens, :, spec.latent :]
            self._attend_expanded(run, cache.pages, *own, out=mixed[run.tokens])
        return self.output(mixed.flatten(1))

    def store(self, x: Activations, rope_rows: Tensor, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """Cache the latent. Returns queries with only their rotated part, and the other part."""
        spec = self.spec
        projected, compressed = self.inputs(x).tensor_split([-spec.head_dim], dim=1)
        if self.widening:
            norm, widen = self.widening
            projected = widen(norm(projected, rounding=widen.rounding))
        heads = len(self.to_keys)
        plain, rotated = projected.unflatten(1, (heads, -1)).tensor_split([spec.key_dim], dim=2)
        queries = projected.new_empty(len(projected), heads, spec.head_dim)
        self.ops.store_latent(
            compressed,
            rotated,
            queries[..., spec.latent :],
            self.latent_norm,
            self.rope_table,
            rope_rows,
            spec.adjacent_pairs,
            cache.pages,
            cache.locations,
        )
        return queries, plain

    def _by_head(self, x: Tensor, weights: Tensor, adapters: Site | None, out: Tensor) -> None:
        self.ops.by_head(x, weights, out)
        if adapters and adapters.is_used:
            adapters.expand(adapters.shrink(x), out)

    def _attend_expanded(
        self, run: LongRun, pages: Tensor, plain: Tensor, rotated: Tensor, out: Tensor
    ) -> None:
        spec = self.spec
        planes = pages.index_select(1, run.pages).flatten(1, 3)[:, : run.length].to(out.dtype)
        parts = planes.tensor_split([spec.latent // 2], dim=2)
        latent, rotated_keys = (torch.cat(halves.unbind(), dim=1) for halves in parts)
        for first in range(0, len(self.expansion), run.heads_at_once):
            some = slice(first, first + run.heads_at_once)
            weight = self.expansion[some]
            both = self.ops.linear(latent, weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
            self.ops.attend_run(
                plain[:, some], rotated[:, some], both, rotated_keys, spec.scale, out[:, some]
            )
