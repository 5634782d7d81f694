"""The soft cap on final logits."""

from torch import Tensor


def soft_cap(logits: Tensor, cap: float) -> None:
    """Squash [rows, vocab] float32 into (-cap, cap), in place."""
    logits.div_(cap).tanh_().mul_(cap)
