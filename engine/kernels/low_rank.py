"""What the LoRA kernels take: one product's factors in all seats, and a step's tokens by seat."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.arithmetic import ceil_div
from engine.kernels.staging import Staging

BAND = 16  # Ranks are held in bands of this many, padded with zeros. An adapter pays for its own.
TILE = 32  # Tokens of one seat that a kernel takes together.
NO_SEAT = -1
NO_ROW = -1


class Bank(NamedTuple):
    """A fused product has factors for each of its modules. Only latent attention has heads."""

    down: Tensor  # [seats, bands, heads, modules * BAND, inputs]
    up: Tensor  # [seats, bands, heads, outputs, BAND], with the scale in it
    bands: Tensor  # [seats] int32: how many are in use. The others may hold anything.
    owners: Tensor  # [outputs] int32: the module that each belongs to
    run: int  # The owner changes only at multiples of this. 0 if it never does.


class Tiles(NamedTuple):
    """Every token is in one tile, with others of its seat. Those at the end may be empty."""

    rows: Tensor  # [tiles, TILE] int32
    seats: Tensor  # [tiles] int32
    counters: Tensor  # [tiles, bands] int32 zeros, which a kernel may use if it restores them

    @classmethod
    def stage(
        cls, seats: np.ndarray, tokens: int, room: tuple[int, int], staging: Staging
    ) -> "Tiles":
        """From each token's seat, padded to `tokens`. `room` is the bank's seats and bands."""
        seat_count, bands = room
        size = count_tiles(tokens, seat_count)
        groups = np.zeros(tokens, np.int16)  # The base model's tokens are group 0.
        groups[: len(seats)] = seats - NO_SEAT
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups)
        tiles = ceil_div(counts, TILE)
        padding = tiles * TILE - counts
        rows = np.full(size * TILE, NO_ROW)
        rows[np.arange(tokens) + np.repeat(np.cumsum(padding) - padding, counts)] = order
        by_tile = np.repeat(np.arange(len(counts)) + NO_SEAT, tiles)
        return cls(
            staging.put(rows).view(size, TILE),
            staging.put(by_tile, size, fill=NO_SEAT),
            staging.put(np.zeros(size * bands, np.int32)).view(size, bands),
        )


def count_tiles(tokens: int, seats: int) -> int:
    """The most that so many tokens can take: each group may end in one that is nearly empty."""
    return min(ceil_div(tokens, TILE) + seats, tokens)
