"""What a shard makes of its weights for the layers: products, norms and stacks of experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.ops import Ops
from engine.kernels.packed import Activations, Rounding, also_wide, rounding_for, suited, wide
from engine.models.adapted import Site
from engine.models.formats.base import Format
from engine.models.parallel import Group


@dataclass(frozen=True)
class Linear:
    """One of a layer's matrix products."""

    ops: Ops
    matrix: Format
    bias: Tensor | None
    adapters: Site | None
    gathers_from: Group | None = None  # If its columns are reordered across the ranks' inputs.

    @property
    def rounding(self) -> Rounding | None:
        rounding = rounding_for(self.matrix.matrix)
        return also_wide(rounding) if self.adapters else rounding

    def __call__(self, x: Activations) -> Tensor:
        if self.adapters is None or not self.adapters.is_used:
            return self.base(x)
        narrow = self.adapters.shrink(wide(x))  # First, while `x` is still in the L2 cache.
        out = self.base(x)
        self.adapters.expand(narrow, out)
        return out

    def base(self, x: Activations) -> Tensor:
        """Without any adapter's term."""
        if self.gathers_from is not None:
            x = torch.cat(self.gathers_from.all_gather(wide(x)).unbind(), dim=1)
        return self.matrix.multiply(self.ops, suited(x, self.rounding), self.bias)


@dataclass(frozen=True)
class Norm:
    ops: Ops
    weight: Tensor
    bias: Tensor | None
    eps: float
    kind: str

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        rounding: Rounding | None = None,
        scalar: Tensor | None = None,
    ) -> Activations:
        """Given a residual, add `x` to it in place, and normalise the sum times any scalar."""
        return self.ops.norm(
            x, self.weight, self.bias, self.eps, self.kind, residual, rounding, scalar
        )


class Experts(NamedTuple):
    """A rank's stacks of a mixture's matrices."""

    up: Format  # With the gates first, if there are any.
    down: Format
    first: int  # The number of the first in the stacks.
    up_bias: Tensor | None = None  # [experts, up's rows]
    down_bias: Tensor | None = None  # None also where another rank adds it.
