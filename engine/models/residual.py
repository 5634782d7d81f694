"""The plain residual stream, which norms read and branches add to."""

from torch import Tensor

from engine.kernels.packed import Activations, Rounding
from engine.models.shard import Norm


class Residual:
    """What is added joins it inside the next norm, which saves a kernel."""

    def __init__(self, embedded: Tensor) -> None:
        self._sum = embedded
        self._added: Tensor | None = None

    def add(self, branch: Tensor) -> None:
        """Once between two norms."""
        self._added = branch

    def keep(self, rows: Tensor | None) -> None:
        """Drop all other tokens, once a branch is added. None keeps them all."""
        if rows is not None and self._added is not None:
            self._sum = self._sum.index_select(0, rows)
            self._added = self._added.index_select(0, rows)

    def normed(self, norm: Norm, rounding: Rounding | None = None) -> Activations:
        added, self._added = self._added, None
        if added is None:
            return norm(self._sum, rounding=rounding)
        return norm(added, residual=self._sum, rounding=rounding)
