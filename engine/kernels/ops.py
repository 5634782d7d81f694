"""The kernels that a decoder calls, chosen once for the device. `reference` defines each one."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.reference import cap, experts, layers


@dataclass(frozen=True)
class Ops:
    """The defaults are the torch twins."""

    linear: Callable[..., Tensor] = layers.linear
    head: Callable[..., None] = layers.head
    norm: Callable[..., Tensor] = layers.norm
    activate: Callable[..., Tensor] = layers.activate
    rotate_and_store: Callable[..., Tensor] = layers.rotate_and_store
    soft_cap: Callable[..., None] = cap.soft_cap
    route: Callable[..., tuple[Tensor, Tensor]] = experts.route
    experts: Callable[..., Tensor] = experts.experts
