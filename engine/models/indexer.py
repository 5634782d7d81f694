"""The indexer of a sparse attention layer. Every rank runs all of it, and so chooses alike."""

from functools import partial

from torch import Tensor

from engine.kernels.attention import LayerCache
from engine.kernels.packed import Activations
from engine.kernels.sparse_attention import IndexedCache, IndexerInputs
from engine.models.shard import Shard
from engine.protocol.spec import AttentionSpec


class Indexer:
    def __init__(self, shard: Shard, prefix: str, attention: AttentionSpec) -> None:
        spec = attention.indexer
        assert spec is not None
        assert attention.rope is not None
        name = prefix + spec.name
        outputs = {f"{name}.index_qk_proj": (spec.heads + 1) * spec.head_dim}
        self.project = shard.stacked(outputs, shard.spec.hidden_size)
        self.query_norm = shard.whole(f"{name}.q_layernorm.weight", spec.head_dim)
        self.key_norm = shard.whole(f"{name}.k_layernorm.weight", spec.head_dim)
        self.eps = shard.spec.norm_eps
        self.rope_table = shard.rotation(attention.rope).table

    def narrow(self, x: Activations, rope_rows: Tensor, indexed: IndexedCache) -> LayerCache:
        """The layer's cache, in which each token reads only what is chosen for it."""
        inputs = IndexerInputs(
            projected=self.project(x),
            locations=indexed.locations,
            rope_table=self.rope_table,
            rope_rows=rope_rows,
            query_norm=self.query_norm,
            key_norm=self.key_norm,
            eps=self.eps,
        )
        attend = partial(indexed.attend, chosen=indexed.select(inputs))
        return LayerCache(indexed.pages, indexed.locations, attend)
