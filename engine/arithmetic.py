"""Division that rounds up, for whole numbers and for arrays of them."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np

Count = TypeVar("Count", int, "np.ndarray")


def ceil_div(count: Count, size: "int | Count") -> Count:
    return -(-count // size)


def round_up(count: Count, size: int) -> Count:
    """The least multiple of `size` that holds `count`."""
    return ceil_div(count, size) * size
