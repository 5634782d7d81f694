"""What a kernel's launch settings need to know of the card."""

from functools import cache
from typing import NamedTuple

import torch
from triton.runtime import driver

LEAST_DOT = 16  # Triton multiplies no smaller tile.


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # For one program.
    cublas_has_blocks: bool = False  # Whether it multiplies FP8 with scales by block.

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def multiplies_from_shared(self) -> bool:
        """Whether its tensor cores read shared memory, where others take operands in registers."""
        return (9, 0) <= self.capability < (12, 0)


H100 = Card(capability=(9, 0), processors=132, shared_bytes=227 << 10)


@cache
def describe_card(device: torch.device) -> Card:
    """Asks Triton, so that the tiles are chosen for the chip that it will compile them for."""
    if device.type == "cpu":  # Triton's interpreter.
        return H100
    capability = divmod(driver.active.get_current_target().arch, 10)
    properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return Card(
        capability=capability,
        processors=properties["multiprocessor_count"],
        shared_bytes=properties["max_shared_mem"],
        cublas_has_blocks=capability == H100.capability and cuda >= (12, 9),
    )
