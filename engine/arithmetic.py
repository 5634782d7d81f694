"""Rounding up and cutting into parts, for whole numbers and for arrays of them."""

from typing import TypeVar

import numpy as np

Count = TypeVar("Count", int, np.ndarray)


def ceil_div(count: Count, size: int | Count) -> Count:
    return -(-count // size)


def round_up(count: Count, size: int) -> Count:
    """The least multiple of `size` that holds `count`."""
    return ceil_div(count, size) * size


def next_power_of_2(count: int) -> int:
    """The least that is no smaller."""
    return 1 << (count - 1).bit_length()


def enumerate_parts(parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 1]: owners [0, 0, 1] and numbers [0, 1, 0]."""
    owners = np.repeat(np.arange(len(parts)), parts)
    return owners, np.arange(len(owners)) - (np.cumsum(parts) - parts)[owners]
