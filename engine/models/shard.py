"""Allocates one rank's weights, and records which part of the checkpoint fills each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from engine.arithmetic import ceil_div, round_up
from engine.errors import StartupError
from engine.kernels.heads import Rotation
from engine.kernels.ops import Ops
from engine.kernels.packed import NIBBLE_RUN
from engine.models.adapted import FactorLayout, Fused, Seats, Site
from engine.models.formats import FORMATS
from engine.models.formats.base import Format, Wanted
from engine.models.formats.host_table import HostTable
from engine.models.formats.plain import Plain
from engine.models.formats.sources import Stored
from engine.models.modules import Experts, Linear, Norm
from engine.models.parallel import Group
from engine.models.parts import Part, Piece
from engine.models.rope import rotation
from engine.protocol.quantization import PLAIN, Scheme
from engine.protocol.spec import MixtureSpec, ModelSpec, Rope

VOCAB_ALIGNMENT = 16  # Of a rank's slice, for the head's product.
OUTPUT_ALIGNMENT = 16  # cuBLAS is slow at other widths.


class Copy(NamedTuple):
    """A piece of a checkpoint's weight, and the rows that it fills."""

    rows: slice
    columns: slice
    target: Format
    first_row: int

    @property
    def matrix(self) -> tuple[Format, int]:
        """The target, and which matrix of its stack."""
        return self.target, self.first_row // self.target.shape[-2]


class Destination(NamedTuple):
    """Where one weight of the checkpoint goes. Another rank's weight has no copies."""

    stored: Stored
    copies: list[Copy]


class Shard:
    """One rank's weights. Their addresses never change, so CUDA graphs outlive an update."""

    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        group: Group,
        device: torch.device,
        dtype: torch.dtype,
        max_length: int,
        seats: Seats | None = None,
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.group = group
        self.device = device
        self.dtype = dtype
        self.seats = seats  # For LoRA adapters.
        self.weights: list[Format] = []
        self.destinations: dict[str, Destination] = {}  # By name in the checkpoint.
        self.kv_scale_names: list[str] = []  # Those of them that a checkpoint may lack.
        self.constants: dict[str, Sequence[int]] = {}  # The config decides them; a copy must agree.
        self.vocab_rows = spec.vocab_size
        if group.size > 1:  # Padding keeps the ranks' slices equal.
            self.vocab_rows = round_up(ceil_div(spec.vocab_size, group.size), VOCAB_ALIGNMENT)
        self.vocab_start = group.rank * self.vocab_rows
        self._max_length = max_length
        self._rotations: dict[Rope, Rotation] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for weight in self.weights for tensor in weight.tensors]

    @property
    def host_tables(self) -> list[HostTable]:
        return [weight for weight in self.weights if isinstance(weight, HostTable)]

    @cached_property
    def reordered_parts(self) -> dict[tuple[Format, int], dict[str, list[Copy]]]:
        """What fills each matrix whose columns are reordered, by name. Ask once all is built."""
        parts: dict[tuple[Format, int], dict[str, list[Copy]]] = {}
        for name, (_, copies) in self.destinations.items():
            for copy in copies:
                if copy.target.order is not None:
                    parts.setdefault(copy.matrix, {}).setdefault(name, []).append(copy)
        return parts

    def rotation(self, rope: Rope) -> Rotation:
        """Layers that rotate alike share one."""
        if rope not in self._rotations:
            self._rotations[rope] = rotation(rope, self._max_length, self.device)
        return self._rotations[rope]

    def site(self, layout: FactorLayout) -> Site | None:
        """Room for adapters of a product, if the shard takes any."""
        return self.seats.add(layout, self.ops) if self.seats else None

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that every rank holds in full."""
        target = self._plain(name, shape, dtype)
        self._expect(Stored(name, shape), target)
        return target.weight

    def some_rows(
        self, name: str, parts: Sequence[Part], *width: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """This rank's rows of a tensor that is never quantized."""
        return self.joined_rows([(name, part) for part in parts], *width, dtype=dtype)

    def joined_rows(
        self, named: Sequence[tuple[str, Part]], *width: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The same from several tensors, one after the other."""
        rows = sum(part.kept_size for _, part in named)
        target = self._plain(named[0][0], (rows, *width), dtype)
        filled = 0
        for name, part in named:
            self._expect(Stored(name, (part.size, *width)), target, part.kept, first_row=filled)
            filled += part.kept_size
        return target.weight

    def ones(self, size: int) -> Tensor:
        """The weight of a norm that has none."""
        return torch.ones(size, device=self.device, dtype=self.dtype)

    def norm(self, name: str, *, eps: float | None = None, kind: str | None = None) -> Norm:
        """Of the hidden state, and as the model's usually are."""
        spec = self.spec
        weight = self.whole(f"{name}.weight", spec.hidden_size)
        bias = self.whole(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None
        return Norm(self.ops, weight, bias, eps or spec.norm_eps, kind or spec.norm)

    def kv_scales(self, attention: str, kv_heads: Part) -> Tensor | None:
        """[2, this rank's KV heads]: what an FP8 cache's keys and values are multiplied by."""
        if not self.spec.quantization.origin:
            return None
        target = self._plain(attention, (2 * kv_heads.kept_size,), torch.float32)
        for index, name in enumerate([f"{attention}.k_scale", f"{attention}.v_scale"]):
            stored = Stored(name, (kv_heads.size,))
            self._expect(stored, target, kv_heads.kept, first_row=index * kv_heads.kept_size)
            self.kv_scale_names.append(name)
        return target.weight.fill_(1).view(2, -1)

    def by_vocabulary(self, name: str, *width: int) -> Plain:
        """This rank's rows of a tensor that has one for each token, and then padding."""
        target = self._plain(name, (self.vocab_rows, *width))
        self._expect(Stored(name, (self.spec.vocab_size, *width)), target, self._kept_vocabulary)
        return target

    def head(self, module: str) -> Format:
        hidden = self.spec.hidden_size
        kept = self._kept_vocabulary
        scheme = self.spec.quantization.scheme_if_named(module)
        target = self._allocate(module, (self.vocab_rows, hidden), scheme, [kept])
        self._expect(Stored(f"{module}.weight", (self.spec.vocab_size, hidden)), target, kept)
        return target

    def repeated(self, module: str, outputs: int, inputs: int) -> Linear:
        """A product that every rank computes in full."""
        matrix = self._allocate(module, (outputs, inputs), self._scheme_of([module]))
        self._expect(self._matrix(module, outputs, inputs), matrix)
        site = self.site(Fused([Piece(module, Part.whole(outputs))], Part.whole(inputs)))
        return Linear(self.ops, matrix, bias=None, adapters=site)

    def stacked(self, outputs: Mapping[str, int], inputs: int) -> Linear:
        """Some modules as one plain product that every rank computes in full, and then padding."""
        rows = round_up(sum(outputs.values()), OUTPUT_ALIGNMENT)
        matrix = self._plain(next(iter(outputs)), (rows, inputs))
        filled = 0
        for module, size in outputs.items():
            self._expect(self._matrix(module, size, inputs), matrix, first_row=filled)
            filled += size
        matrix.weight[filled:] = 0
        pieces = [Piece(module, Part.whole(size)) for module, size in outputs.items()]
        site = self.site(Fused(pieces, Part.whole(inputs), padding=rows - filled))
        return Linear(self.ops, matrix, bias=None, adapters=site)

    def host_table(self, module: str, part: Part, width: int, file_rows: int) -> HostTable:
        """This rank's rows of embeddings that the checkpoint cuts into tensors of `file_rows`."""
        kept = part.kept
        scheme = self.spec.quantization.scheme_if_named(module)
        shape = part.kept_size, width
        cuts = tuple(range(-kept.start % file_rows, part.kept_size, file_rows))
        wanted = Wanted(module, shape, scheme, self.device, self.dtype, cuts)
        table = HostTable.allocate(wanted)
        self.weights.append(table)
        for index, first in enumerate(range(0, part.size, file_rows)):
            end = min(first + file_rows, part.size)
            stored = Stored(f"{module}.shard_{index}.weight", (end - first, width))
            self._know(stored)
            start, stop = max(first, kept.start), min(end, kept.stop)
            if start < stop:
                rows = slice(start - first, stop - first)
                self._expect(stored, table, rows, first_row=start - kept.start)
        return table

    def by_outputs(
        self,
        pieces: Sequence[Piece],
        *,
        bias: bool,
        is_plain: bool = False,
        inputs: int | None = None,
    ) -> Linear:
        """A fused product, split by its outputs (column-parallel).

        It reads the hidden state, unless it has other `inputs`.
        """
        inputs = inputs or self.spec.hidden_size
        modules = [module for module, _ in pieces]
        rows = sum(part.kept_size for _, part in pieces)
        scheme = PLAIN if is_plain else self._scheme_of(modules)
        matrix = self._allocate(modules[0], (rows, inputs), scheme, [p.kept for _, p in pieces])
        biases = self._plain(modules[0], (rows,)) if bias else None
        filled = 0
        for module, part in pieces:
            stored = self._matrix(module, part.size, inputs)
            self._expect(stored, matrix, part.kept, first_row=filled)
            if biases is not None:
                stored = Stored(f"{module}.bias", (part.size,))
                self._expect(stored, biases, part.kept, first_row=filled)
            filled += part.kept_size
        site = self.site(Fused(pieces, Part.whole(inputs)))
        return Linear(self.ops, matrix, None if biases is None else biases.weight, site)

    def by_inputs(self, module: str, inputs: int, *, bias: bool) -> Linear:
        """A product back to the hidden state, whose results the ranks add up (row-parallel)."""
        hidden = self.spec.hidden_size
        group = self.group
        kept = group.share(inputs)
        scheme = self._scheme_of([module])
        shape = hidden, inputs // group.size
        matrix = self._allocate(module, shape, scheme, first_column=kept.start)
        self._expect(self._matrix(module, hidden, inputs), matrix, columns=kept)
        biases = None
        if bias and group.rank == 0:  # The sum must hold the bias once.
            biases = self.whole(f"{module}.bias", hidden)
        elif bias:
            self._know(Stored(f"{module}.bias", (hidden,)))
        site = self.site(Fused([Piece(module, Part.whole(hidden))], Part(inputs, kept)))
        return Linear(self.ops, matrix, biases, site, group if scheme.reordered else None)

    def experts(self, prefix: str, spec: MixtureSpec) -> Experts:
        """A rank has a slice of every expert, so the ranks have equal work whatever the routing.

        It has whole experts instead (expert parallelism) where the spec asks for that, or where a
        slice would cut a block of scales.
        """
        hidden = spec.latent_size or self.spec.hidden_size
        inner = spec.inner_size
        modules = [
            [f"{prefix}{spec.prefix}experts.{expert}.{role}" for role in spec.expert_names]
            for expert in range(spec.experts)
        ]
        up_scheme = self._scheme_of([name for *ups, _ in modules for name in ups])
        down_scheme = self._scheme_of([down for *_, down in modules])
        held, kept = self._share_experts(modules, spec, up_scheme, down_scheme)
        width = kept.stop - kept.start
        *ups, down = modules[0]
        up_stack = self._allocate(ups[0], (len(held), len(ups) * width, hidden), up_scheme, [kept])
        down_shape = len(held), hidden, width
        down_stack = self._allocate(down, down_shape, down_scheme, first_column=kept.start)
        for expert, (*ups, down) in enumerate(modules):
            stored_ups = [self._matrix(name, inner, hidden) for name in ups]
            stored_down = self._matrix(down, hidden, inner)
            for matrix in *stored_ups, stored_down:
                self._know(matrix)
            if expert in held:
                index = held.index(expert)
                for place, matrix in enumerate(stored_ups, start=index * len(ups)):
                    self._expect(matrix, up_stack, kept, first_row=place * width)
                self._expect(stored_down, down_stack, columns=kept, first_row=index * hidden)
        biases = self._expert_biases(modules, held, Part(inner, kept), hidden) if spec.bias else ()
        return Experts(up_stack, down_stack, held.start, *biases)

    def _expert_biases(
        self, modules: Sequence[Sequence[str]], held: range, inner: Part, hidden: int
    ) -> tuple[Tensor, Tensor | None]:
        for *ups, down in modules:
            for module, size in [*((up, inner.size) for up in ups), (down, hidden)]:
                self._know(Stored(f"{module}.bias", (size,)))
        ours = [modules[expert] for expert in held]
        up_bias = self.joined_rows([(f"{up}.bias", inner) for *ups, _ in ours for up in ups])
        if inner.kept.start > 0:  # The ranks' sum must hold an expert's last bias once.
            return up_bias.view(len(held), -1), None
        down_bias = self.joined_rows([(f"{down}.bias", Part.whole(hidden)) for *_, down in ours])
        return up_bias.view(len(held), -1), down_bias.view(len(held), -1)

    def _share_experts(
        self, modules: Sequence[Sequence[str]], spec: MixtureSpec, up: Scheme, down: Scheme
    ) -> tuple[range, slice]:
        """This rank's experts, and its part of each one's width."""
        group = self.group
        inner = spec.inner_size
        everyone = range(len(modules))
        width = inner // group.size
        cuts_a_block = width % up.block[0] or width % (down.block[1] or 1) or down.reordered
        cuts_a_run = width % NIBBLE_RUN and (up, down) != (PLAIN, PLAIN)
        if not (spec.placed_whole or cuts_a_block or cuts_a_run):
            return everyone, group.share(inner)
        if len(modules) < group.size:
            raise StartupError(
                f"tensor_parallel_size {group.size} would cut the blocks of {modules[0][0]}, and "
                f"there are only {len(modules)} experts to place whole; lower it"
            )
        return everyone[group.share(len(modules))], slice(0, inner)

    @property
    def _kept_vocabulary(self) -> slice:
        total = self.spec.vocab_size
        return slice(min(self.vocab_start, total), min(self.vocab_start + self.vocab_rows, total))

    def _scheme_of(self, modules: Sequence[str]) -> Scheme:
        """Modules that run as one product are plain if their schemes differ."""
        scheme, *others = {self.spec.quantization.scheme_of(module) for module in modules}
        return PLAIN if others else scheme

    def _allocate(
        self,
        name: str,
        shape: tuple[int, ...],
        scheme: Scheme,
        kept_rows: Sequence[slice] = (),
        first_column: int = 0,
    ) -> Format:
        scheme = replace(scheme, rounds_inputs=scheme.rounds_inputs and self.ops.multiplies_fp8)
        cuts = tuple(edge for rows in kept_rows for edge in (rows.start, rows.stop))
        wanted = Wanted(name, shape, scheme, self.device, self.dtype, cuts, first_column)
        self.weights.append(FORMATS[scheme.format].allocate(wanted))
        return self.weights[-1]

    def _plain(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Plain:
        weight = Plain.allocate(Wanted(name, shape, PLAIN, self.device, dtype or self.dtype))
        self.weights.append(weight)
        return weight

    def _matrix(self, module: str, outputs: int, inputs: int) -> Stored:
        return Stored(f"{module}.weight", (outputs, inputs), self.spec.names.transposed)

    def _know(self, stored: Stored) -> Destination:
        return self.destinations.setdefault(stored.name, Destination(stored, []))

    def _expect(
        self,
        stored: Stored,
        target: Format,
        rows: slice | None = None,
        columns: slice | None = None,
        first_row: int = 0,
    ) -> None:
        rows = rows or slice(0, stored.shape[0])
        self._know(stored).copies.append(Copy(rows, columns or slice(0, None), target, first_row))
