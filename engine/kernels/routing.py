"""How the router of a mixture of experts (MoE) turns scores into a choice."""

from typing import NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    top_k: int
    kind: str  # "softmax", "sigmoid" or "sparsemixer". With "top_", the chosen add up to 1.
    jitter: float = 0.0
    bias: Tensor | None = None  # [experts] float32: added to a sigmoid for the choice alone
    scale: float = 1.0  # Multiplies the weights.
    expert_scales: Tensor | None = None  # [experts]: so do these
    sharpness: float = 1.0  # Multiplies the scores.
    # Experts form equal groups, and only the best groups' can be chosen. A group is worth its two
    # best sigmoids, or its best softmax.
    groups: int = 1
    kept_groups: int = 1
