"""Allocates one rank's weights, and records which part of the checkpoint fills each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.ops import Ops
from engine.kernels.reference.fp8 import FP8
from engine.models.parallel import Group
from engine.protocol.spec import Mixture, ModelSpec

ALL = slice(None)


class Affine(NamedTuple):
    """The weight and bias of a norm, or of the head."""

    weight: Tensor
    bias: Tensor | None


class Product(NamedTuple):
    """One of a layer's matrix products."""

    weight: Tensor  # [out, in]
    bias: Tensor | None
    scales: Tensor | None  # [out] float32, if the weight is FP8.

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if self.scales is None:
            return ops.linear(x, self.weight, self.bias)
        return ops.fp8_linear(x, self.weight, self.bias, self.scales)


class Part(NamedTuple):
    """One of the matrices that a fused product stacks."""

    size: int  # Its rows in the checkpoint.
    kept: slice  # This rank's.


class Copy(NamedTuple):
    """A piece of a checkpoint's tensor, and the view that it fills."""

    piece: tuple[slice, ...]
    target: Tensor
    scales: Tensor | None = None  # Filled too, if the target is FP8.


@dataclass
class Destination:
    """Where one tensor of the checkpoint goes."""

    shape: tuple[int, ...]
    transposed: bool = False  # Pieces are then cut from its transpose.
    copies: list[Copy] = field(default_factory=list)

    @property
    def fp8(self) -> bool:
        return any(copy.scales is not None for copy in self.copies)


class Shard:
    """One rank's weights. Their addresses never change, so CUDA graphs outlive an update."""

    def __init__(self, spec: ModelSpec, group: Group, device: torch.device, dtype: torch.dtype):
        if spec.fp8 and spec.mixture:
            raise StartupError("FP8 weights are not supported for mixtures of experts")
        if spec.fp8 and device.type == "cuda" and dtype != torch.bfloat16:
            raise StartupError(f"FP8 weights need dtype 'bfloat16' on a GPU, not {dtype}")
        self.spec, self.group, self.device, self.dtype = spec, group, device, dtype
        self.tensors: list[Tensor] = []  # All but the FP8 matrices, which have their own list.
        self.fp8_matrices: list[tuple[Tensor, Tensor]] = []  # (weight, scales)
        self.destinations: dict[str, Destination] = {}  # By name in the checkpoint.
        # Padding keeps the ranks' slices of the vocabulary equal, and aligned for the product.
        padded = -(-spec.vocab_size // (16 * group.size)) * 16
        self.vocab_rows = padded if group.size > 1 else spec.vocab_size
        self.vocab_start = group.rank * self.vocab_rows

    def whole(self, name: str, *shape: int) -> Tensor:
        """A tensor that every rank holds in full."""
        tensor = self._allocate(*shape)
        self._expect(name, shape, ALL, tensor)
        return tensor

    def norm(self, name: str) -> Affine:
        size, has_bias = self.spec.hidden_size, self.spec.norm == "layer"
        weight = self.whole(f"{name}.weight", size)
        return Affine(weight, self.whole(f"{name}.bias", size) if has_bias else None)

    def by_vocabulary(self, name: str, *width: int) -> Tensor:
        """This rank's rows of a tensor that has one for each token, and then padding."""
        tensor, total = self._allocate(self.vocab_rows, *width), self.spec.vocab_size
        start, stop = min(self.vocab_start, total), min(self.vocab_start + self.vocab_rows, total)
        self._expect(name, (total, *width), slice(start, stop), tensor[: stop - start])
        return tensor

    def by_outputs(self, names: Sequence[str], parts: Sequence[Part], has_bias: bool) -> Product:
        """A fused product from the hidden state, of which each rank computes some outputs."""
        rows, hidden = sum(kept.stop - kept.start for _, kept in parts), self.spec.hidden_size
        weight, scales = self._allocate_matrix(names[0], rows, hidden)
        bias = self._allocate(rows) if has_bias else None
        fused = len(names) < len(parts)
        skipped = filled = 0
        for number, (size, kept) in enumerate(parts):
            name = names[0 if fused else number]
            total = sum(part.size for part in parts) if fused else size
            source = slice(skipped + kept.start, skipped + kept.stop)
            target = slice(filled, filled + kept.stop - kept.start)
            copy = Copy((source, ALL), weight[target], None if scales is None else scales[target])
            self._expect_matrix(name, (total, hidden), copy)
            if bias is not None:
                self._expect(f"{name}.bias", (total,), source, bias[target])
            skipped, filled = skipped + size * fused, target.stop
        return Product(weight, bias, scales)

    def by_inputs(self, name: str, inputs: int, has_bias: bool) -> Product:
        """A product back to the hidden state, whose results the ranks add up."""
        hidden = self.spec.hidden_size
        weight, scales = self._allocate_matrix(name, hidden, inputs // self.group.size)
        copy = Copy((ALL, self.group.share(inputs)), weight, scales)
        self._expect_matrix(name, (hidden, inputs), copy)
        if has_bias and self.group.rank > 0:  # The sum must hold the bias once.
            self.destinations[f"{name}.bias"], has_bias = Destination((hidden,)), False
        return Product(weight, self.whole(f"{name}.bias", hidden) if has_bias else None, scales)

    def experts(self, prefix: str, mixture: Mixture) -> tuple[Tensor, Tensor]:
        """A slice of every expert, so that the ranks have equal work whatever the routing."""
        inner, hidden = mixture.inner_size, self.spec.hidden_size
        kept, width = self.group.share(inner), inner // self.group.size
        gate_up = self._allocate(mixture.experts, 2 * width, hidden)
        down = self._allocate(mixture.experts, hidden, width)
        for expert in range(mixture.experts):
            names = [f"{prefix}.{expert}.{name}" for name in self.spec.names.expert]
            for name, target in zip(names[:2], gate_up[expert].chunk(2), strict=True):
                self._expect_matrix(name, (inner, hidden), Copy((kept, ALL), target))
            self._expect_matrix(names[2], (hidden, inner), Copy((ALL, kept), down[expert]))
        return gate_up, down

    def _allocate(self, *shape: int) -> Tensor:
        self.tensors.append(torch.empty(shape, device=self.device, dtype=self.dtype))
        return self.tensors[-1]

    def _allocate_matrix(self, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
        if not self.spec.fp8:
            return self._allocate(rows, columns), None
        if rows % 16 or columns % 16:
            raise StartupError(
                f"FP8 weights need sizes that are multiples of 16, and with tensor_parallel_size "
                f"{self.group.size} the product of {name} is {rows} by {columns}"
            )
        weight = torch.empty(rows, columns, device=self.device, dtype=FP8)
        self.fp8_matrices.append((weight, weight.new_empty(rows, dtype=torch.float32)))
        return self.fp8_matrices[-1]

    def _expect(self, name: str, shape: tuple[int, ...], rows: slice, target: Tensor) -> None:
        self.destinations.setdefault(name, Destination(shape)).copies.append(Copy((rows,), target))

    def _expect_matrix(self, name: str, shape: tuple[int, int], copy: Copy) -> None:
        transposed = self.spec.names.transposed
        destination = Destination(shape[::-1] if transposed else shape, transposed)
        self.destinations.setdefault(f"{name}.weight", destination).copies.append(copy)
