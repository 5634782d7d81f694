"""Allocates one rank's weights, and records which part of the checkpoint fills each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.models.parallel import Group
from engine.models.spec import Mixture, ModelSpec

ALL = slice(None)


class Affine(NamedTuple):
    """The weight and bias of a product or of a norm."""

    weight: Tensor
    bias: Tensor | None


class Part(NamedTuple):
    """One of the matrices that a fused product stacks."""

    size: int  # Its rows in the checkpoint.
    kept: slice  # This rank's.


@dataclass
class Destination:
    """Where one tensor of the checkpoint goes."""

    shape: tuple[int, ...]
    copies: list[tuple[tuple[slice, ...], Tensor]] = field(default_factory=list)  # (index, into)


class Shard:
    """One rank's weights. Their addresses never change, so CUDA graphs outlive an update."""

    def __init__(self, spec: ModelSpec, group: Group, device: torch.device, dtype: torch.dtype):
        self.spec, self.group, self.device, self.dtype = spec, group, device, dtype
        self.tensors: list[Tensor] = []
        self.destinations: dict[str, Destination] = {}  # By name in the checkpoint.
        # Padding keeps the ranks' slices of the vocabulary equal, and aligned for the product.
        padded = -(-spec.vocab_size // (16 * group.size)) * 16
        self.vocab_rows = padded if group.size > 1 else spec.vocab_size
        self.vocab_start = group.rank * self.vocab_rows

    def whole(self, name: str, *shape: int) -> Tensor:
        """A tensor that every rank holds in full."""
        tensor = self._allocate(*shape)
        self._expect(name, shape, (ALL,), tensor)
        return tensor

    def norm(self, name: str) -> Affine:
        size, has_bias = self.spec.hidden_size, self.spec.norm == "layer"
        weight = self.whole(f"{name}.weight", size)
        return Affine(weight, self.whole(f"{name}.bias", size) if has_bias else None)

    def by_vocabulary(self, name: str, *width: int) -> Tensor:
        """This rank's rows of a tensor that has one for each token, and then padding."""
        tensor, total = self._allocate(self.vocab_rows, *width), self.spec.vocab_size
        start, stop = min(self.vocab_start, total), min(self.vocab_start + self.vocab_rows, total)
        self._expect(name, (total, *width), (slice(start, stop),), tensor[: stop - start])
        return tensor

    def by_outputs(self, names: Sequence[str], parts: Sequence[Part], has_bias: bool) -> Affine:
        """A fused product from the hidden state, of which each rank computes some outputs."""
        rows, hidden = sum(kept.stop - kept.start for _, kept in parts), self.spec.hidden_size
        product = Affine(self._allocate(rows, hidden), self._allocate(rows) if has_bias else None)
        fused = len(names) < len(parts)
        skipped = filled = 0
        for number, (size, kept) in enumerate(parts):
            name = names[0 if fused else number]
            total = sum(part.size for part in parts) if fused else size
            source = slice(skipped + kept.start, skipped + kept.stop)
            target = slice(filled, filled + kept.stop - kept.start)
            self._expect_matrix(name, (total, hidden), (source, ALL), product.weight[target])
            if product.bias is not None:
                self._expect(f"{name}.bias", (total,), (source,), product.bias[target])
            skipped, filled = skipped + size * fused, target.stop
        return product

    def by_inputs(self, name: str, inputs: int, has_bias: bool) -> Affine:
        """A product back to the hidden state, whose results the ranks add up."""
        hidden = self.spec.hidden_size
        weight = self._allocate(hidden, inputs // self.group.size)
        self._expect_matrix(name, (hidden, inputs), (ALL, self.group.share(inputs)), weight)
        if has_bias and self.group.rank > 0:  # The sum must hold the bias once.
            self.destinations[f"{name}.bias"], has_bias = Destination((hidden,)), False
        return Affine(weight, self.whole(f"{name}.bias", hidden) if has_bias else None)

    def experts(self, prefix: str, mixture: Mixture) -> tuple[Tensor, Tensor]:
        """A slice of every expert, so that the ranks have equal work whatever the routing."""
        inner, hidden = mixture.inner_size, self.spec.hidden_size
        kept, width = self.group.share(inner), inner // self.group.size
        gate_up = self._allocate(mixture.experts, 2 * width, hidden)
        down = self._allocate(mixture.experts, hidden, width)
        for expert in range(mixture.experts):
            names = [f"{prefix}.{expert}.{name}" for name in self.spec.names.expert]
            for name, target in zip(names[:2], gate_up[expert].chunk(2), strict=True):
                self._expect_matrix(name, (inner, hidden), (kept, ALL), target)
            self._expect_matrix(names[2], (hidden, inner), (ALL, kept), down[expert])
        return gate_up, down

    def _allocate(self, *shape: int) -> Tensor:
        self.tensors.append(torch.empty(shape, device=self.device, dtype=self.dtype))
        return self.tensors[-1]

    def _expect(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], target: Tensor
    ) -> None:
        self.destinations.setdefault(name, Destination(shape)).copies.append((index, target))

    def _expect_matrix(
        self, name: str, shape: tuple[int, int], index: tuple[slice, slice], target: Tensor
    ) -> None:
        if self.spec.names.transposed:
            shape, index, target = shape[::-1], index[::-1], target.T
        self._expect(f"{name}.weight", shape, index, target)
