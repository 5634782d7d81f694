"""Allocates one rank's weights, and records which part of the checkpoint fills each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.arithmetic import ceil_div, round_up
from engine.kernels.ops import Ops
from engine.models.formats import FORMATS
from engine.models.formats.base import Format, Piece, Stored
from engine.models.formats.plain import Plain
from engine.models.parallel import Group
from engine.models.rope import rope_table
from engine.protocol.spec import ModelSpec, Rope

ALL = slice(None)
VOCAB_ALIGNMENT = 16  # Of a rank's slice, for the head's product.


@dataclass(frozen=True)
class Linear:
    """One of a layer's matrix products."""

    ops: Ops
    matrix: Format
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(self.ops, x, self.bias)


@dataclass(frozen=True)
class Norm:
    ops: Ops
    weight: Tensor
    bias: Tensor | None
    eps: float
    kind: str

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Given a residual, add `x` to it in place and normalise the sum."""
        return self.ops.norm(x, self.weight, self.bias, self.eps, self.kind, residual)


class Part(NamedTuple):
    """One of the matrices that a fused product stacks."""

    size: int  # Its rows in the checkpoint.
    kept: slice  # This rank's.

    @property
    def kept_size(self) -> int:
        return self.kept.stop - self.kept.start


class Copy(NamedTuple):
    """A piece of a checkpoint's weight, and the view that it fills."""

    piece: Piece
    target: Format


@dataclass
class Destination:
    """Where one weight of the checkpoint goes."""

    stored: Stored
    reader: type[Format]  # It takes the weight from the checkpoint, whatever the copies hold.
    copies: list[Copy] = field(default_factory=list)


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
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.group = group
        self.device = device
        self.dtype = dtype
        self.weights: list[Format] = []
        self.destinations: dict[str, Destination] = {}  # By name in the checkpoint.
        self.vocab_rows = spec.vocab_size
        if group.size > 1:  # Padding keeps the ranks' slices equal.
            self.vocab_rows = round_up(ceil_div(spec.vocab_size, group.size), VOCAB_ALIGNMENT)
        self.vocab_start = group.rank * self.vocab_rows
        self._max_length = max_length
        self._rope_tables: dict[Rope, Tensor] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for weight in self.weights for tensor in weight.tensors]

    def rope_table(self, rope: Rope) -> Tensor:
        """Layers that rotate alike share one."""
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope_table(rope, self._max_length, self.device)
        return self._rope_tables[rope]

    def whole(self, name: str, *shape: int) -> Tensor:
        """A tensor that every rank holds in full."""
        target = self._allocate(Plain, name, shape)
        self._expect(Stored(name, shape), ALL, target)
        return target.weight

    def norm(self, name: str) -> Norm:
        spec = self.spec
        weight = self.whole(f"{name}.weight", spec.hidden_size)
        bias = self.whole(f"{name}.bias", spec.hidden_size) if spec.norm == "layer" else None
        return Norm(self.ops, weight, bias, spec.norm_eps, spec.norm)

    def by_vocabulary(self, name: str, *width: int) -> Tensor:
        """This rank's rows of a tensor that has one for each token, and then padding."""
        total = self.spec.vocab_size
        start = min(self.vocab_start, total)
        stop = min(self.vocab_start + self.vocab_rows, total)
        target = self._allocate(Plain, name, (self.vocab_rows, *width))
        self._expect(Stored(name, (total, *width)), slice(start, stop), target[: stop - start])
        return target.weight

    def by_outputs(self, modules: Sequence[str], parts: Sequence[Part], *, bias: bool) -> Linear:
        """A fused product from the hidden state, split by its outputs (column-parallel)."""
        hidden = self.spec.hidden_size
        rows = sum(part.kept_size for part in parts)
        matrix = self._allocate(self._format_of(modules), modules[0], (rows, hidden))
        biases = self._allocate(Plain, modules[0], (rows,)) if bias else None
        filled = 0
        for module, part in _in_checkpoint(modules, parts):
            target = slice(filled, filled + part.kept_size)
            self._expect_matrix(module, (part.size, hidden), part.kept, matrix[target])
            if biases is not None:
                self._expect(Stored(f"{module}.bias", (part.size,)), part.kept, biases[target])
            filled += part.kept_size
        return Linear(self.ops, matrix, None if biases is None else biases.weight)

    def by_inputs(self, module: str, inputs: int, *, bias: bool) -> Linear:
        """A product back to the hidden state, whose results the ranks add up (row-parallel)."""
        hidden = self.spec.hidden_size
        shape = hidden, inputs // self.group.size
        matrix = self._allocate(self._format_of([module]), module, shape)
        self._expect_matrix(module, (hidden, inputs), (ALL, self.group.share(inputs)), matrix)
        name = f"{module}.bias"
        if bias and self.group.rank == 0:  # The sum must hold the bias once.
            return Linear(self.ops, matrix, self.whole(name, hidden))
        if bias:
            self.destinations[name] = Destination(Stored(name, (hidden,)), Plain)
        return Linear(self.ops, matrix, None)

    def experts(self, modules: Sequence[Sequence[str]], inner: int) -> tuple[Format, Format]:
        """Gate and up stacked, and down, from the three modules of each expert.

        A rank has a slice of every expert, so the ranks have equal work whatever the routing.
        """
        hidden = self.spec.hidden_size
        kept = self.group.share(inner)
        width = inner // self.group.size
        kind = self._format_of([module for expert in modules for module in expert])
        gate_ups = self._allocate(kind, modules[0][0], (len(modules), 2 * width, hidden))
        downs = self._allocate(kind, modules[0][2], (len(modules), hidden, width))
        for expert, (gate, up, down) in enumerate(modules):
            self._expect_matrix(gate, (inner, hidden), kept, gate_ups[expert, :width])
            self._expect_matrix(up, (inner, hidden), kept, gate_ups[expert, width:])
            self._expect_matrix(down, (hidden, inner), (ALL, kept), downs[expert, :])
        return gate_ups, downs

    def _format_of(self, modules: Sequence[str]) -> type[Format]:
        """Modules that run as one product are plain if any of them is."""
        name, *others = {self.spec.quantization.format_of(module) for module in modules}
        return Plain if others else FORMATS[name]

    def _allocate(self, kind: type[Format], name: str, shape: tuple[int, ...]) -> Format:
        self.weights.append(kind.allocate(name, shape, self.device, self.dtype))
        return self.weights[-1]

    def _expect(
        self, stored: Stored, piece: Piece, target: Format, reader: type[Format] = Plain
    ) -> None:
        destination = self.destinations.setdefault(stored.name, Destination(stored, reader))
        destination.copies.append(Copy(piece, target))

    def _expect_matrix(
        self, module: str, shape: tuple[int, int], piece: Piece, target: Format
    ) -> None:
        transposed = self.spec.names.transposed
        stored = Stored(f"{module}.weight", shape[::-1] if transposed else shape, transposed)
        self._expect(stored, piece, target, reader=FORMATS[self.spec.quantization.format])


def _in_checkpoint(modules: Sequence[str], parts: Sequence[Part]) -> list[tuple[str, Part]]:
    """The module that holds each part. If there is one for all, they follow each other in it."""
    if len(modules) == len(parts):
        return list(zip(modules, parts, strict=True))
    total = sum(part.size for part in parts)
    located = []
    offset = 0
    for size, kept in parts:
        located.append((modules[0], Part(total, slice(offset + kept.start, offset + kept.stop))))
        offset += size
    return located
