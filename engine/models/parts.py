"""Says which rows of which checkpoint matrices make up a rank's fused product."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Part(NamedTuple):
    """Some rows of a tensor."""

    size: int  # Its rows in the checkpoint.
    kept: slice  # This rank's.

    @classmethod
    def whole(cls, size: int) -> "Part":
        return cls(size, slice(0, size))

    @property
    def kept_size(self) -> int:
        return self.kept.stop - self.kept.start

    def times(self, rows: int) -> "Part":
        """Where each of its rows stands for so many, as a head does."""
        return Part(self.size * rows, slice(self.kept.start * rows, self.kept.stop * rows))


class Piece(NamedTuple):
    module: str
    part: Part


def side_by_side(parts: Sequence[Part]) -> list[Part]:
    """As parts of one tensor, in which they follow each other."""
    *offsets, total = accumulate((part.size for part in parts), initial=0)
    return [
        Part(total, slice(offset + kept.start, offset + kept.stop))
        for offset, (_, kept) in zip(offsets, parts, strict=True)
    ]


def in_a_row(modules: Sequence[str], parts: Sequence[Part]) -> list[Piece]:
    """A module holds each part, or one holds them all side by side."""
    if len(modules) == len(parts):
        return list(map(Piece, modules, parts))
    return [Piece(modules[0], part) for part in side_by_side(parts)]


def by_head(module: str, sizes: Sequence[int], heads: int, kept: slice) -> list[list[Piece]]:
    """Each head has parts of those `sizes` side by side. By part, the `kept` heads' pieces."""
    *offsets, stride = accumulate(sizes, initial=0)

    def piece(start: int, size: int) -> Piece:
        return Piece(module, Part(heads * stride, slice(start, start + size)))

    return [
        [piece(head * stride + offset, size) for head in range(heads)[kept]]
        for offset, size in zip(offsets, sizes, strict=True)
    ]
