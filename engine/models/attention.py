"""The attention mixer: its weights, its split over the ranks and its forward pass."""

from torch import Tensor

from engine.kernels.attention import LayerCache
from engine.kernels.packed import FP8, Activations, also_wide
from engine.kernels.sparse_attention import IndexedCache
from engine.models.indexer import Indexer
from engine.models.parts import Part, by_head, in_a_row
from engine.models.shard import Shard
from engine.protocol.spec import AttentionSpec


class Attention:
    """A rank has some of the heads, and returns its term of the output."""

    def __init__(self, shard: Shard, prefix: str, spec: AttentionSpec) -> None:
        group = shard.group
        width = spec.heads * spec.head_dim
        _, kv_heads = spec.local_heads(group.size)
        first_kv = group.rank * spec.kv_heads // group.size
        kept_kv = slice(first_kv * spec.head_dim, (first_kv + kv_heads) * spec.head_dim)
        queries = Part(width, group.share(width))
        keys = values = Part(spec.kv_heads * spec.head_dim, kept_kv)
        pieces = in_a_row([prefix + name for name in spec.qkv_names], [queries, keys, values])
        if spec.gated:  # The gates go last.
            sizes = [spec.head_dim] * 2
            heads, gates = by_head(pieces[0].module, sizes, spec.heads, group.share(spec.heads))
            pieces = heads + pieces[1:] + gates

        self.ops = shard.ops
        self.qkv = shard.by_outputs(pieces, bias=spec.qkv_bias)
        self.gates_from = queries.kept_size + 2 * keys.kept_size if spec.gated else None
        self.head_norms: tuple[Tensor, Tensor] | None = None
        if spec.head_norm_names:
            query_norm, key_norm = spec.head_norm_names
            self.head_norms = (
                shard.whole(f"{prefix}{query_norm}.weight", spec.head_dim),
                shard.whole(f"{prefix}{key_norm}.weight", spec.head_dim),
            )
        self.norm_eps = shard.spec.norm_eps
        self.norm_kind = shard.spec.norm
        self.rope_table = shard.rope_table(spec.rope) if spec.rope else None
        self.output = shard.by_inputs(prefix + spec.output_name, width, bias=spec.output_bias)
        self.indexer = Indexer(shard, prefix, spec) if spec.indexer else None
        self.rounding = also_wide(self.qkv.rounding) if self.indexer else self.qkv.rounding
        module, _, _ = (prefix + spec.output_name).rpartition(".")
        kept_heads = Part(spec.kv_heads, slice(first_kv, first_kv + kv_heads))
        self.kv_scales = shard.kv_scales(module, kept_heads)

    def forward(
        self, x: Activations, rope_rows: Tensor, cache: LayerCache | IndexedCache
    ) -> Tensor:
        if isinstance(cache, IndexedCache):
            assert self.indexer is not None
            cache = self.indexer.narrow(x, rope_rows, cache)
        kv_scales = self.kv_scales if cache.pages.dtype == FP8 else None
        projected = self.qkv(x)
        queries = self.ops.rotate_and_store(
            projected[:, : self.gates_from],
            self.rope_table,
            rope_rows,
            cache.pages,
            cache.locations,
            self.head_norms,
            self.norm_eps,
            self.norm_kind,
            kv_scales,
        )
        mixed = cache.attend(queries, kv_scales).flatten(1)
        if self.gates_from is None:
            return self.output(mixed)
        gates = projected[:, self.gates_from :]
        return self.output(self.ops.gate(mixed, gates, "sigmoid", rounding=self.output.rounding))
