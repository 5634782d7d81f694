"""The plain residual stream, which norms read and branches add to."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, Rounding
from engine.models.modules import Norm


class Residual:
    """What is added joins it inside the next norm, which saves a kernel."""

    def __init__(self, embedded: Tensor) -> None:
        self.sum = embedded  # Up to date after `normed`.
        self._added: Tensor | None = None
        self._scalar: Tensor | None = None

    def add(self, branch: Tensor) -> None:
        """Once between two norms."""
        self._added = branch

    def scale(self, scalar: Tensor) -> None:
        """Multiply all of it, once a branch is added."""
        self._scalar = scalar

    def keep(self, rows: Tensor | None) -> None:
        """Drop all other tokens, once a branch is added. None keeps them all."""
        if rows is not None and self._added is not None:
            self.sum = self.sum.index_select(0, rows)
            self._added = self._added.index_select(0, rows)

    def copy_to(self, out: Tensor) -> None:
        """The stream as the next norm will find it."""
        if self._added is None:
            out.copy_(self.sum)
        else:
            torch.add(self.sum, self._added, out=out)
        if self._scalar is not None:
            out *= self._scalar

    def normed(self, norm: Norm | None, rounding: Rounding | None = None) -> Activations:
        """Without a norm it is the stream itself, which must not be waiting for a scalar."""
        added, scalar = self._added, self._scalar
        self._added = self._scalar = None
        if norm is None:
            assert scalar is None
            return self.sum if added is None else self.sum.add_(added)
        if added is None:
            return norm(self.sum, rounding=rounding)
        return norm(added, residual=self.sum, rounding=rounding, scalar=scalar)
