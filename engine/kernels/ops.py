"""The kernels that a worker calls, chosen once for the device. `reference` defines each one."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.reference import cap, experts, fp8, layers, sampling, slots


@dataclass(frozen=True)
class Ops:
    """The defaults are the torch twins."""

    linear: Callable[..., Tensor] = layers.linear
    fp8_linear: Callable[..., Tensor] = fp8.fp8_linear
    head: Callable[..., None] = layers.head
    norm: Callable[..., Tensor] = layers.norm
    activate: Callable[..., Tensor] = layers.activate
    rotate_and_store: Callable[..., Tensor] = layers.rotate_and_store
    soft_cap: Callable[..., None] = cap.soft_cap
    route: Callable[..., tuple[Tensor, Tensor]] = experts.route
    experts: Callable[..., Tensor] = experts.experts
    write: Callable[..., None] = slots.write
    gather: Callable[..., tuple[Tensor, Tensor, Tensor]] = slots.gather
    adjust: Callable[..., None] = sampling.adjust
    draw: Callable[..., None] = sampling.draw
    score: Callable[..., None] = sampling.score
