"""Finds decodes that begin with the same pages, so that attention can read those once.

This is the search for cascade attention.
"""

import numpy as np
import numpy.ma  # `np.unique` would import it during the first request.

from engine.arithmetic import ceil_div
from engine.kernels.attention import LEAST_SHARERS, SharedPrefix

LEAST_PREFIX = 256
LEAST_SAVING = 16384  # Tokens not read again; less doesn't pay for two more kernels a layer.


class Sharing:
    def __init__(self, pages: np.ndarray, page_size: int) -> None:
        self._pages = pages  # [slots, pages], kept current by the `SlotWriter`.
        self._page_size = page_size
        self._groups = np.full(len(pages), -1)  # By slot.
        self._lengths: list[int] = []  # By group.
        self._unseen = np.ones(len(pages), bool)  # By slot: the groups were found without it.

    def note_admissions(self, slots: list[int]) -> None:
        """Only an admission can begin a shared prefix, or reuse the slot of a member."""
        self._unseen[slots] = True

    def find(self, slots: np.ndarray, positions: np.ndarray) -> list[SharedPrefix]:
        if self._unseen[slots].any():
            self._regroup(slots, positions)
        if not self._lengths:
            return []
        groups = self._groups[slots]
        order = np.argsort(groups, kind="stable")
        edges = np.searchsorted(groups[order], np.arange(len(self._lengths) + 1)).tolist()
        shared = [
            SharedPrefix(order[edges[group] : edges[group + 1]], length)
            for group, length in enumerate(self._lengths)
            if edges[group + 1] - edges[group] >= LEAST_SHARERS
        ]
        saving = sum((len(members) - 1) * length for members, length in shared)
        return shared if saving >= LEAST_SAVING else []

    def _regroup(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """Group by the page at one depth, trying each power of two and keeping the best."""
        self._groups[:] = -1
        self._lengths = []
        self._unseen[:] = True
        self._unseen[slots] = False
        # A slot's tokens are in order, so its first has the lowest position.
        slots, first = np.unique(slots, return_index=True)
        full_pages = positions[first] // self._page_size
        depth = ceil_div(LEAST_PREFIX, self._page_size)
        most_saved = 0
        best: list[tuple[np.ndarray, int]] = []
        while groups := self._groups_at(depth, slots, full_pages):
            saved = sum((len(members) - 1) * pages for members, pages in groups)
            if saved > most_saved:
                best = groups
                most_saved = saved
            depth *= 2
        for members, pages in best:
            self._groups[members] = len(self._lengths)
            self._lengths.append(pages * self._page_size)

    def _groups_at(
        self, depth: int, slots: np.ndarray, full_pages: np.ndarray
    ) -> list[tuple[np.ndarray, int]]:
        """Sequences with a page in common have the same tokens up to it: its hash covers them."""
        is_deep = full_pages >= depth
        slots = slots[is_deep]
        full_pages = full_pages[is_deep]
        if len(slots) < LEAST_SHARERS:
            return []
        marks = self._pages[slots, depth - 1]
        pages, holders = np.unique(marks, return_counts=True)
        groups = []
        for page in pages[holders >= LEAST_SHARERS]:
            members = slots[marks == page]
            later = self._pages[members, depth : full_pages[marks == page].min()]
            agree = (later == later[0]).all(axis=0)
            groups.append((members, depth + int(agree.cumprod().sum())))
        return groups
