"""The interface of an attention back end: plan once a step, run once a layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from engine.kernels.staging import Staging
from engine.protocol.spec import AttentionSpec, BlockPattern, IndexerSpec, LatentSpec

LEAST_SHARERS = 4  # Of a `SharedPrefix`.


@dataclass(frozen=True, kw_only=True)
class AttentionSetup:
    """One kind of layer on one rank, and the largest batch that it will see."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cap: float | None
    window: int | None  # Tokens visible, counting the token itself.
    indexer: IndexerSpec | None = None
    pattern: BlockPattern | None = None
    first_head: int = 0  # Of this rank, among all ranks'.
    has_sinks: bool = False
    latent: int = 0  # With latent attention, the leading part of the one key that is the value too.
    dtype: torch.dtype
    fp8_cache: bool = False
    max_tokens: int
    max_decodes: int
    max_prefills: int

    @classmethod
    def of(
        cls, mixer: AttentionSpec, rank: int, ranks: int, max_length: int, **batch: Any
    ) -> "AttentionSetup":
        """`batch` has the fields from `dtype` on."""
        heads, kv_heads = mixer.local_heads(ranks)
        return cls(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=mixer.head_dim,
            scale=mixer.scale,
            cap=mixer.cap,
            window=mixer.cache(ranks, max_length).window,
            indexer=mixer.indexer,
            pattern=mixer.pattern,
            first_head=rank * heads,
            has_sinks=mixer.sinks_name is not None,
            latent=mixer.latent if isinstance(mixer, LatentSpec) else 0,
            **batch,
        )

    @property
    def is_unusual(self) -> bool:
        """Whether it needs something that only our own kernels have."""
        return bool(self.latent or self.pattern or self.has_sinks)

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim


class Learned(NamedTuple):
    """The weights that a layer's attention itself reads."""

    kv_scales: Tensor | None = None  # [2, kv_heads]: multiply an FP8 cache's keys and values
    sinks: Tensor | None = None  # [heads] float32: a score that takes weight and gives no value


NOTHING_LEARNED = Learned()


class LongRun(NamedTuple):
    """Some of a step's tokens, which follow each other in one prompt."""

    tokens: slice
    length: int  # Of the sequence, up to the last of them.
    pages: Tensor  # Those that hold that many.
    heads_at_once: int


class LayerCache(NamedTuple):
    """What a layer's mixer has of the cache during one step."""

    pages: Tensor  # [2, pages, page_size, kv_heads, head_dim]: keys, then values.
    locations: Tensor  # [tokens] int32: where the step's own go, as page * page_size + offset.
    attend: Callable[[Tensor, Learned], Tensor]  # What queries read, once the step's are written.
    long_runs: Sequence[LongRun] = ()  # `attend` leaves these to a latent mixer.


class Shape(NamedTuple):
    """A batch's padded sizes. Batches of one shape launch the same kernels on the same memory."""

    tokens: int
    decodes: int
    prefills: int
    shares: bool = False  # It reads shared prefixes once (cascade attention).


class SharedPrefix(NamedTuple):
    members: np.ndarray  # Decodes whose sequences begin with the same pages.
    length: int  # In tokens.


@dataclass(frozen=True, slots=True)
class Layout:
    """A batch's tokens: first the decodes, each attended alone, then the runs of the prefills."""

    shape: Shape
    slots: np.ndarray  # [tokens], without padding
    positions: np.ndarray  # [tokens]
    decodes: int
    prefill_counts: np.ndarray  # [prefills]
    shared: list[SharedPrefix]
    skipped: np.ndarray | None = None  # [prefills] bool: runs whose results nothing will read
    has_graph: bool = True  # Without one, its launches need not follow from its shape.


class AttentionBackend(Protocol):
    """A tile may reach past the window, so the pages behind it must hold no NaN."""

    name: str
    capturable: bool  # Whether `run` can be part of a CUDA graph.
    shares_prefixes: bool  # Whether it gains from `Layout.shared`.

    def plan(self, layout: Layout, staging: Staging) -> None:
        """The host's work, which is all that happens before a graph replays."""

    def prepare(self) -> None:
        """Called before the first layer of each forward pass."""

    def run(
        self, group: int, cache: Tensor, queries: Tensor, learned: Learned = NOTHING_LEARNED
    ) -> Tensor:
        """One layer, of cache `group`: [tokens, heads, head_dim] to [tokens, heads, value_dim]."""


class GuessingBackend(AttentionBackend, Protocol):
    def plan_on_device(self, slots: Tensor, positions: Tensor) -> None:
        """Stands for `plan`, for decodes at positions that the host doesn't know yet."""
