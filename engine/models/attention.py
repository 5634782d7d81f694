"""The attention mixer: its weights, its split over the ranks and its forward pass."""

import torch
from torch import Tensor

from engine.kernels.attention import LayerCache, Learned
from engine.kernels.heads import HeadNorms
from engine.kernels.packed import FP8, Activations, also_wide, wide
from engine.kernels.sparse_attention import IndexedCache
from engine.models.formats.plain import Plain
from engine.models.indexer import Indexer
from engine.models.parts import Part, Piece, by_head, in_a_row
from engine.models.shard import Shard
from engine.protocol.spec import AttentionSpec


class Attention:
    """A rank has some of the heads, and returns its term of the output."""

    def __init__(self, shard: Shard, prefix: str, spec: AttentionSpec) -> None:
        group = shard.group
        _, kv_count = spec.local_heads(group.size)
        first_kv = group.rank * spec.kv_heads // group.size
        heads = Part(spec.heads, group.share(spec.heads))
        kv_heads = Part(spec.kv_heads, slice(first_kv, first_kv + kv_count))
        pieces, gates = _projections(prefix, spec, heads, kv_heads)

        self.ops = shard.ops
        self.qkv = shard.by_outputs(pieces + gates, bias=spec.qkv_bias, inputs=spec.input_size)
        self.keys_from = heads.kept_size * spec.head_dim
        self.gates_from = sum(part.kept_size for _, part in pieces) if gates else None
        self.spanning_norms = None
        self.head_norms = None
        if spec.norms_span_heads:
            self.spanning_norms = SpanningNorms(shard, prefix, spec, heads, kv_heads)
        else:
            self.head_norms = _head_norms(shard, prefix, spec)
        self.rotation = shard.rotation(spec.rope) if spec.rope else None
        self.sinks = None
        if spec.sinks_name:
            self.sinks = shard.some_rows(prefix + spec.sinks_name, [heads], dtype=torch.float32)
        width = spec.heads * spec.head_dim
        self.output = shard.by_inputs(prefix + spec.output_name, width, bias=spec.output_bias)
        self.indexer = Indexer(shard, prefix, spec) if spec.indexer else None
        self.rounding = also_wide(self.qkv.rounding) if self.indexer else self.qkv.rounding
        self.has_own_kv = spec.kv_layer is None
        owner = prefix if self.has_own_kv else f"{shard.spec.names.layers}.{spec.kv_layer}."
        module, _, _ = (owner + spec.output_name).rpartition(".")
        self.kv_scales = shard.kv_scales(module, kv_heads)

    def forward(
        self, x: Activations, rope_rows: Tensor, cache: LayerCache | IndexedCache
    ) -> Tensor:
        if isinstance(cache, IndexedCache):
            assert self.indexer is not None
            cache = self.indexer.narrow(x, rope_rows, cache)
        projected = self.qkv(x)
        queries = self._rotate_and_store(projected[:, : self.gates_from], rope_rows, cache)
        mixed = cache.attend(queries, Learned(self._kv_scales(cache), self.sinks)).flatten(1)
        if self.gates_from is None:
            return self.output(mixed)
        gates = projected[:, self.gates_from :]
        return self.output(self.ops.gate(mixed, gates, "sigmoid", rounding=self.output.rounding))

    def store(self, x: Activations, rope_rows: Tensor, cache: LayerCache) -> None:
        """Only cache the keys and values. A plain matrix leaves out its rows for the queries."""
        matrix, bias = self.qkv.matrix, self.qkv.bias
        if isinstance(matrix, Plain) and not self.spanning_norms:
            rows = slice(self.keys_from, self.gates_from)
            bias = None if bias is None else bias[rows]
            self._rotate_and_store(
                self.ops.linear(wide(x), matrix.weight[rows], bias), rope_rows, cache
            )
        else:
            self._rotate_and_store(self.qkv(x)[:, : self.gates_from], rope_rows, cache)

    def _rotate_and_store(self, qkv: Tensor, rope_rows: Tensor, cache: LayerCache) -> Tensor:
        """Returns the queries."""
        if self.spanning_norms:
            self.spanning_norms.apply(qkv)
        return self.ops.rotate_and_store(
            qkv,
            self.rotation,
            rope_rows,
            cache.pages,
            cache.locations if self.has_own_kv else None,
            self.head_norms,
            self._kv_scales(cache),
        )

    def _kv_scales(self, cache: LayerCache) -> Tensor | None:
        return self.kv_scales if cache.pages.dtype == FP8 else None


class SpanningNorms:
    """One RMS norm over all query heads, and one over all key heads.

    Ranks that repeat KV heads repeat each as often, so the mean of their means is still the mean.
    """

    def __init__(
        self, shard: Shard, prefix: str, spec: AttentionSpec, heads: Part, kv_heads: Part
    ) -> None:
        assert spec.head_norm_names is not None
        parts = heads.times(spec.head_dim), kv_heads.times(spec.head_dim)
        names = [f"{prefix}{name}.weight" for name in spec.head_norm_names]
        self.ops = shard.ops
        self.group = shard.group
        self.eps = shard.spec.norm_eps
        self.split = parts[0].kept_size
        self.weight = shard.joined_rows(list(zip(names, parts, strict=True)))

    def apply(self, projected: Tensor) -> None:
        x = projected[:, : len(self.weight)]
        squares = self.group.all_reduce(self.ops.mean_squares(x, self.split))
        self.ops.norm_by_squares(x, self.split, squares, self.group.size, self.weight, self.eps)


def _projections(
    prefix: str, spec: AttentionSpec, heads: Part, kv_heads: Part
) -> tuple[list[Piece], list[Piece]]:
    """The pieces of this rank's queries, keys and values, and those of any gates."""
    dim = spec.head_dim
    modules = [prefix + name for name in spec.qkv_names]
    if spec.kv_layer is not None:
        pieces = [Piece(modules[0], heads.times(dim))]
    elif spec.by_kv_head:
        group = spec.heads // spec.kv_heads
        *queries, keys, values = by_head(
            modules[0], [dim] * (group + 2), spec.kv_heads, slice(None)
        )
        in_order = [query for of_kv_head in zip(*queries, strict=True) for query in of_kv_head]
        pieces = in_order[heads.kept] + keys[kv_heads.kept] + values[kv_heads.kept]
    else:
        pieces = in_a_row(modules, [heads.times(dim), kv_heads.times(dim), kv_heads.times(dim)])
    if spec.gated:
        only_queries, gates = by_head(modules[0], [dim, dim], spec.heads, heads.kept)
        return only_queries + pieces[1:], gates
    return pieces, [Piece(prefix + spec.gate_name, heads.times(dim))] if spec.gate_name else []


def _head_norms(shard: Shard, prefix: str, spec: AttentionSpec) -> HeadNorms | None:
    eps = shard.spec.norm_eps
    if spec.bare_head_norms:
        ones = shard.ones(spec.head_dim)
        return HeadNorms(ones, ones, eps)
    if not spec.head_norm_names:
        return None
    query_name, key_name = (f"{prefix}{name}.weight" for name in spec.head_norm_names)
    query = shard.whole(query_name, spec.head_dim)
    key = shard.whole(key_name, spec.head_dim) if spec.kv_layer is None else None
    return HeadNorms(query, key, eps, shard.spec.norm, of_values=spec.norms_values)
