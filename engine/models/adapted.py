"""The products that LoRA adapters add to, and the seats that hold the adapters' factors.

A band of a seat is one stretch of memory with all products' factors, so an adapter takes its seat
in one copy. Addresses never change, so one CUDA graph serves any adapters.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.arithmetic import ceil_div, round_up
from engine.config import EngineConfig
from engine.kernels.low_rank import BAND, Bank, Tiles
from engine.kernels.ops import Ops
from engine.models.parts import Part, Piece

ALIGNMENT = 64  # Of each factor, in elements.
Pair = tuple[Tensor, Tensor]  # A module's [rank, inputs] and [outputs, rank], in whole bands.


class FactorLayout(Protocol):
    """Which part of its modules' factors a rank's product takes."""

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each, over all ranks."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of a band's `down` and `up`. What all heads share has 1 for their number."""

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The outputs in their order: a module's place among `modules`, and how many it owns."""

    def fill(self, module: str, factors: Pair, down: Tensor, up: Tensor) -> None:
        """Write one module's part of `down` and `up`, which begin with an axis of bands."""


@dataclass(frozen=True)
class Fused:
    """Pieces of modules' outputs, one after the other, from some of their inputs."""

    pieces: Sequence[Piece]
    inputs: Part
    padding: int = 0

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        return {module: (part.size, self.inputs.size) for module, part in self.pieces}

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        outputs = sum(size for _, size in self.runs)
        return (1, len(self.modules) * BAND, self.inputs.kept_size), (1, outputs, BAND)

    @property
    def runs(self) -> list[tuple[int, int]]:
        names = list(self.modules)
        runs = [(names.index(module), part.kept_size) for module, part in self.pieces]
        return [*runs, (runs[-1][0], self.padding)]

    def fill(self, module: str, factors: Pair, down: Tensor, up: Tensor) -> None:
        a, b = factors
        first = list(self.modules).index(module) * BAND
        down[:, 0, first : first + BAND] = a[:, self.inputs.kept].unflatten(0, (-1, BAND))
        starts = accumulate((part.kept_size for _, part in self.pieces), initial=0)
        for (owner, part), start in zip(self.pieces, starts, strict=False):
            if owner == module:
                rows = b[part.kept].unflatten(1, (-1, BAND))
                up[:, 0, start : start + part.kept_size] = rows.transpose(0, 1)


@dataclass(frozen=True)
class ByHead:
    """Each head's own rows of a module, as latent attention applies its keys' and values'."""

    module: str
    heads: Part
    rows: Part  # Of one head's.
    inputs: int
    is_transposed: bool = False  # It leads from the rows to the inputs.

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        return {self.module: (self.heads.size * self.rows.size, self.inputs)}

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        heads, rows = self.heads.kept_size, self.rows.kept_size
        if self.is_transposed:
            return (heads, BAND, rows), (1, self.inputs, BAND)
        return (1, BAND, self.inputs), (heads, rows, BAND)

    @property
    def runs(self) -> list[tuple[int, int]]:
        return [(0, self.inputs if self.is_transposed else self.rows.kept_size)]

    def fill(self, module: str, factors: Pair, down: Tensor, up: Tensor) -> None:
        a, b = factors
        shared = a.unflatten(0, (-1, 1, BAND))
        own = b.unflatten(0, (self.heads.size, -1))[self.heads.kept, self.rows.kept]
        own = own.unflatten(2, (-1, BAND)).permute(2, 0, 1, 3)
        down.copy_(own.mT if self.is_transposed else shared)
        up.copy_(shared.mT if self.is_transposed else own)


class Site:
    """One product's adapters. Its tensors are [tokens, width], or [tokens, heads, width]."""

    bank: Bank

    def __init__(
        self, layout: FactorLayout, ops: Ops, start: int, tiles: Mapping[int, Tiles]
    ) -> None:
        self.layout = layout
        sizes = (round_up(math.prod(shape), ALIGNMENT) for shape in layout.shapes)
        *self._starts, self.end = accumulate(sizes, initial=start)
        self._ops = ops
        self._tiles = tiles

    @property
    def is_used(self) -> bool:
        """Whether the step has any adapter."""
        return bool(self._tiles)

    def views(self, memory: Tensor) -> list[Tensor]:
        """Its `down` and `up`, in memory whose last axis is a band."""
        return [
            memory[..., start : start + math.prod(shape)].unflatten(-1, shape)
            for start, shape in zip(self._starts, self.layout.shapes, strict=True)
        ]

    def shrink(self, x: Tensor) -> Tensor:
        return self._ops.shrink(_with_heads(x), self.bank, self._tiles[len(x)])

    def expand(self, narrow: Tensor, out: Tensor) -> None:
        self._ops.expand(narrow, self.bank, self._tiles[len(out)], _with_heads(out))

    def expand_gated(self, narrow: Tensor, x: Tensor, kind: str, limit: float | None) -> Tensor:
        return self._ops.expand_gated(narrow, self.bank, self._tiles[len(x)], x, kind, limit)


class Image(NamedTuple):
    """A rank's part of an adapter, laid out as a seat is."""

    factors: Tensor  # [the most bands of any site, a band's elements]
    bands: Tensor  # [sites] int32


class Seats:
    """A shard's room for adapters. Add all sites, and then `allocate`."""

    memory: Tensor  # [seats, bands, a band's elements]

    def __init__(self, count: int, max_rank: int) -> None:
        self.count = count
        self.max_rank = max_rank
        self.bands = ceil_div(max_rank, BAND)
        self.sites: list[Site] = []
        # The step's tokens, by their number: the last MLP may run for fewer. Empty if none has any.
        self.tiles: dict[int, Tiles] = {}

    @classmethod
    def of(cls, config: EngineConfig) -> "Seats | None":
        return cls(config.max_loras, config.max_lora_rank) if config.enable_lora else None

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """Those that can be adapted, with their outputs and inputs."""
        return {name: shape for site in self.sites for name, shape in site.layout.modules.items()}

    def add(self, layout: FactorLayout, ops: Ops) -> Site:
        self.sites.append(Site(layout, ops, self.sites[-1].end if self.sites else 0, self.tiles))
        return self.sites[-1]

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        shape = self.count, self.bands, self.sites[-1].end
        self.memory = torch.empty(shape, device=device, dtype=dtype)
        # Each site's row begins on 16 bytes, or Triton would compile its kernels twice.
        shape_of_table = len(self.sites), round_up(self.count, 4)
        self._bands = torch.zeros(shape_of_table, device=device, dtype=torch.int32)
        owners: dict[tuple[tuple[int, int], ...], Tensor] = {}
        for site, bands in zip(self.sites, self._bands, strict=True):
            runs = tuple(site.layout.runs)
            if runs not in owners:
                owners[runs] = _owners(runs).to(device)
            views = site.views(self.memory)
            heads = max(view.shape[2] for view in views)
            down, up = (view.expand(-1, -1, heads, -1, -1) for view in views)
            site.bank = Bank(down, up, bands, owners[runs], _common_run(runs))

    def fill(self, seat: int, image: Image) -> None:
        """In the order of the device's other work, so the step before may still be using it."""
        self.memory[seat, : len(image.factors)].copy_(image.factors, non_blocking=True)
        self._bands[:, seat] = image.bands.to(self._bands.device, non_blocking=True)


def _with_heads(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x[:, None]


def _owners(runs: Sequence[tuple[int, int]]) -> Tensor:
    modules, sizes = torch.tensor(runs, device="cpu").T
    return modules.repeat_interleave(sizes).int()


def _common_run(runs: Sequence[tuple[int, int]]) -> int:
    ends = accumulate(size for _, size in runs)
    changes = zip(ends, runs, runs[1:], strict=False)
    return math.gcd(*(end for end, before, after in changes if before[0] != after[0]))
