"""The interface of an attention back end: plan once a step, run once a layer."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from engine.kernels.staging import Staging


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One rank's attention, and the largest batch that it will see."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cap: float | None
    windows: tuple[int | None, ...]  # By layer: tokens visible, counting the token itself.
    dtype: torch.dtype
    fp8_cache: bool = False
    max_tokens: int
    max_decodes: int
    max_prefills: int


class Shape(NamedTuple):
    """A batch's padded sizes. Batches of one shape launch the same kernels on the same memory."""

    tokens: int
    decodes: int
    prefills: int
    shares: bool = False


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


class Attention(Protocol):
    name: str
    capturable: bool  # Whether `prepare` and `run` can be part of a CUDA graph.
    shares_prefixes: bool  # Whether it gains from `Layout.shared`.

    def plan(self, layout: Layout, staging: Staging) -> None:
        """The host's work, which is all that happens before a graph replays."""

    def prepare(self) -> None:
        """The device's work before the first layer."""

    def run(self, layer: int, queries: Tensor, cache: Tensor) -> Tensor:
        """`queries` and the result are [tokens, heads, head_dim]; `cache` is the layer's."""
