"""The KV pool on one device, and the back ends that read it."""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import (
    AttentionBackend,
    AttentionSetup,
    GuessingBackend,
    LayerCache,
    Layout,
    LongRun,
)
from engine.kernels.choose import choose_attention, expands_latent
from engine.kernels.slot_table import SlotTable
from engine.kernels.sparse_attention import IndexedCache, SparseBackend
from engine.kernels.staging import Staging
from engine.models.decoder import Past
from engine.protocol.spec import AttentionSpec
from engine.protocol.steps import Step
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.long_runs import set_long_runs_aside
from engine.runtime.shapes import GRAPH_TOKENS, most_decodes
from engine.runtime.states import StateCache

# The pool begins with two pages that the driver doesn't know. Page 0 takes whatever padding writes.
# Page 1 stays zero: `NO_PAGE` lands on it, and a masked NaN behind a window would still be a NaN.
OWN_PAGES = 2


def cache_dtype(setup: WorkerSetup) -> torch.dtype:
    is_fp8 = setup.config.kv_cache_dtype == "fp8"
    return torch.float8_e4m3fn if is_fp8 else getattr(torch, setup.dtype)


def block_bytes(setup: WorkerSetup) -> int:
    return setup.cache_layout.block_elements * cache_dtype(setup).itemsize


class KvCache:
    """Layers whose attention is alike share a back end. The pool is empty until `allocate`."""

    def __init__(self, setup: WorkerSetup, table: SlotTable, rank: int) -> None:
        self._layout = setup.cache_layout
        self._dtype = cache_dtype(setup)
        self._index_dtype = getattr(torch, setup.dtype)
        self._device = table.rows.device
        self._layers = range(len(setup.spec.layers))
        self._draft_layers = range(len(self._layers), len(setup.layers))
        self._mixers = {
            index: layer.mixer
            for index, layer in enumerate(setup.layers)
            if isinstance(layer.mixer, AttentionSpec)
        }
        kinds = {at: _attention_setup(setup, mixer, rank) for at, mixer in self._mixers.items()}
        by_kind = {
            kind: choose_attention(setup.config, kind, table, build=setup.build_kernels)
            for kind in dict.fromkeys(kinds.values())
        }
        self.backends: list[AttentionBackend] = list(by_kind.values())
        self._backend_of = {layer: by_kind[kind] for layer, kind in kinds.items()}
        has_state = self._layout.state_pages > 0
        self.states = StateCache(setup, self._device, OWN_PAGES) if has_state else None
        self.planners = len(self.backends) + has_state
        self._places: dict[int, tuple[int, Tensor]] = {}  # By layer: its group and its pages.
        self._index_pages: dict[int, Tensor] = {}  # By layer, for those with an indexer.
        self._table = table
        kind, *others = by_kind
        expands = not others and expands_latent(setup.config, kind, self._device)
        self._latent_heads = kind.heads if expands else 0
        self._long_runs: list[LongRun] = []
        self.allocate(blocks=0)

    @property
    def backend_name(self) -> str:
        return ", or ".join(dict.fromkeys(backend.name for backend in self.backends))

    @property
    def capturable(self) -> bool:
        recurs_in_graphs = self.states is None or self.states.backend.capturable
        return recurs_in_graphs and all(backend.capturable for backend in self.backends)

    @property
    def shares_prefixes(self) -> bool:
        return any(backend.shares_prefixes for backend in self.backends)

    def allocate(self, blocks: int) -> None:
        """The n-th layers of all groups lie in the same memory, and use different pages of it."""
        layout = self._layout
        pages = OWN_PAGES + blocks * len(layout.groups)
        shape = layout.depth, 2, pages, layout.layer_elements // 2
        # A CPU gives memory only once it is written to.
        make = torch.zeros if self._device.type == "cuda" else torch.empty
        pool = make(shape, dtype=self._dtype, device=self._device)
        pool[:, :, :OWN_PAGES].zero_()
        for group, (cache, layers, abreast) in enumerate(layout.groups):
            page = torch.Size([layout.page_size, cache.kv_heads, cache.head_dim])
            width = layout.page_size * cache.token_elements // 2
            for index, layer in enumerate(layers):
                plane = pool[index // abreast, ..., index % abreast * width :]
                self._places[layer] = group, plane[..., : page.numel()].unflatten(-1, page)
                if size := layout.page_size * cache.index_elements // 2:
                    halves = plane[..., page.numel() :][..., :size].view(self._index_dtype)
                    self._index_pages[layer] = halves.unflatten(-1, (layout.page_size, -1))
        self.pool = pool.flatten(0, 1)  # [planes, pages, elements]
        if self.states:
            self.states.lie_in(self.pool)

    def plan(self, step: Step, layout: Layout, first_tokens: np.ndarray, staging: Staging) -> None:
        self._long_runs = []
        if self._latent_heads and layout.shape.tokens > GRAPH_TOKENS:  # Its shapes suit no graph.
            layout, self._long_runs = set_long_runs_aside(layout, self._table, self._latent_heads)
        for backend in self.backends:
            backend.plan(layout, staging)
        if self.states:
            self.states.plan(step, layout, first_tokens, staging)

    def plan_guesses(self, slots: Tensor, positions: Tensor) -> None:
        """For a pass of the drafter alone, with one token in each of `slots`."""
        self._long_runs = []
        for backend in dict.fromkeys(map(self._backend_of.get, self._draft_layers)):
            if backend is not None:
                cast(GuessingBackend, backend).plan_on_device(slots, positions)

    def open(self, locations: Tensor) -> list[Past]:
        """Begin a forward pass, whose tokens go to `locations`: [groups, tokens]."""
        caches = self._open(self._layers, locations)
        if self.states:
            pairs = zip(caches, self.states.layers, strict=True)
            return [state if cache is None else cache for cache, state in pairs]
        return caches

    def open_draft(self, locations: Tensor) -> list[Past]:
        return self._open(self._draft_layers, locations)

    def _open(self, layers: range, locations: Tensor) -> list[Past]:
        for backend in self.backends:
            backend.prepare()
        by_group = locations.unbind()
        caches: dict[int, Past] = dict.fromkeys(layers)
        for layer in filter(self._mixers.__contains__, layers):
            backend = self._backend_of[layer]
            owner = self._mixers[layer].kv_layer
            group, pages = self._places[layer if owner is None else layers[owner]]
            attend = partial(backend.run, group, pages)
            if layer in self._index_pages:
                select = partial(
                    cast(SparseBackend, backend).select, group, self._index_pages[layer]
                )
                caches[layer] = IndexedCache(pages, by_group[group], attend, select)
            else:
                caches[layer] = LayerCache(pages, by_group[group], attend, self._long_runs)
        return list(caches.values())


def _attention_setup(setup: WorkerSetup, mixer: AttentionSpec, rank: int) -> AttentionSetup:
    return AttentionSetup.of(
        mixer,
        rank,
        setup.config.tensor_parallel_size,
        setup.max_model_len,
        dtype=getattr(torch, setup.dtype),
        fp8_cache=setup.config.kv_cache_dtype == "fp8",
        max_tokens=setup.token_budget,
        max_decodes=most_decodes(setup.max_samples, setup.token_budget),
        max_prefills=setup.max_samples,
    )
