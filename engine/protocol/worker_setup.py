"""What a rank is started with, and the sizes that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from engine.arithmetic import ceil_div
from engine.config import EngineConfig
from engine.protocol.cache_layout import CacheLayout
from engine.protocol.spec import LayerSpec, ModelSpec
from engine.protocol.speculation import DraftSpec, Speculation

LEAST_SAMPLES = 64  # That a step has room for. Prompt lookup guesses in those that are spare.
MOST_GUESSES = 192  # A drafter's, in one step. With more, a step waits on arithmetic.
ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """Everything that a rank needs in order to load its shard."""

    config: EngineConfig
    spec: ModelSpec
    device: str  # "cuda" or "cpu".
    dtype: str  # "bfloat16", "float16" or "float32".
    max_model_len: int
    token_budget: int
    sampled_vocab: int  # Ids from here on have no text, and are never sampled.
    verdict_ids: tuple[int, ...] = ()  # A reranker's tokens, whose logits a pooling gives.
    build_kernels: bool = False  # Compile even those that take minutes.
    draft: DraftSpec | None = None

    @cached_property
    def speculation(self) -> Speculation | None:
        return Speculation.of(self.config)

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """All that share the pool: the model's, and then a drafter's."""
        return self.spec.layers + (self.draft.spec.layers if self.draft else ())

    @cached_property
    def cache_layout(self) -> CacheLayout:
        ranks = self.config.tensor_parallel_size
        caches = [layer.cache(ranks, self.max_model_len) for layer in self.layers]
        state_rows = sum(layer.state_rows(ranks) for layer in self.spec.layers)
        itemsize = self._cache_itemsize
        widening = ITEMSIZES[self.dtype] // itemsize  # An indexer's keys keep the model's type.
        caches = [c and c._replace(index_elements=c.index_elements * widening) for c in caches]
        return CacheLayout.of(caches, self.config.block_size).with_state(state_rows, itemsize)

    @property
    def host_blocks(self) -> int:
        """The size of the prefix cache's host tier. Each rank holds its own part of every block."""
        size = int((self.config.kv_offloading_size or 0) * 2**30)
        rank_block = self.cache_layout.block_elements * self._cache_itemsize
        return size // (rank_block * self.config.tensor_parallel_size)

    @property
    def _cache_itemsize(self) -> int:
        return 1 if self.config.kv_cache_dtype == "fp8" else ITEMSIZES[self.dtype]

    @property
    def slots(self) -> int:
        """`max_num_seqs`, once the workers have settled it."""
        assert self.config.max_num_seqs is not None
        return self.config.max_num_seqs

    @property
    def max_samples(self) -> int:
        """The most tokens that one step samples."""
        return min(max(self.slots + self.max_guesses, LEAST_SAMPLES), self.token_budget)

    @property
    def max_guesses(self) -> int:
        """Of a drafter's, in one step. They leave most of its budget to others."""
        if self.speculation is None or self.draft is None:
            return 0
        for_all = self.slots * self.speculation.num_speculative_tokens
        return min(MOST_GUESSES, for_all, ceil_div(self.token_budget, 4))

    def with_settings(self, **settings: Any) -> "WorkerSetup":
        return replace(self, config=replace(self.config, **settings))
