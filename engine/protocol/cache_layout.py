"""How a model's layers share one pool of KV pages (a hybrid KV cache).

Layers that keep the same thing form groups. A page holds `page_size` tokens of one group in `depth`
places, each with room for one of the widest layers or for several narrow ones side by side. So all
pages have one size and any group can take any of them.

A block is a page for each group, which is `page_size` tokens of the whole model. A state is what
all recurrent layers keep of one sequence, and fills a fixed number of pages, wherever they lie.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from engine.arithmetic import ceil_div, round_up
from engine.protocol.spec import STATE_ROW, CacheSpec

MOST_GROUPS = 8  # Each costs the host a page table and its upkeep.
STATE_ROW_BYTES = 4 * STATE_ROW


class LayerGroup(NamedTuple):
    cache: CacheSpec
    layers: tuple[int, ...]
    abreast: int = 1  # Layers in one place.


@dataclass(frozen=True)
class CacheLayout:
    page_size: int
    depth: int
    groups: tuple[LayerGroup, ...]  # Those that keep every token come first.
    state_rows: int = 0
    row_elements: int = 1  # The pool's elements in one row of a state.

    @classmethod
    def of(cls, caches: Sequence[CacheSpec | None], page_size: int) -> "CacheLayout":
        """`caches` has an entry for each layer."""
        alike: dict[CacheSpec, list[int]] = defaultdict(list)
        for layer, cache in enumerate(caches):
            if cache is not None:
                alike[cache].append(layer)
        widest = max(cache.token_elements for cache in alike)
        abreast = {cache: widest // cache.token_elements for cache in alike}
        places = {cache: ceil_div(len(layers), abreast[cache]) for cache, layers in alike.items()}
        # Narrow layers fill few places, so only more groups keep their pages from being half empty.
        depth = _choose_depth(list(places.values()), MOST_GROUPS * min(max(abreast.values()), 2))
        groups = []
        for cache, layers in alike.items():
            size = depth * abreast[cache]
            for start in range(0, len(layers), size):
                groups.append(
                    LayerGroup(cache, tuple(layers[start : start + size]), abreast[cache])
                )
        sliding = sum(count for cache, count in places.items() if cache.window is not None)
        padding = depth * len(groups) - sum(places.values())
        if 0 < sliding <= padding:  # Freeing their pages would save less than that.
            return cls.of([cache and cache._replace(window=None) for cache in caches], page_size)
        groups.sort(key=lambda group: group.cache.window is not None)
        return cls(page_size, depth, tuple(groups))

    def with_state(self, rows: int, itemsize: int) -> "CacheLayout":
        """`itemsize` is that of the pool's keys and values."""
        row_elements = STATE_ROW_BYTES // itemsize if rows else 1
        return replace(self, state_rows=rows, row_elements=row_elements)

    @property
    def layer_elements(self) -> int:
        """One place of a page. Its keys' half and its values' each hold whole rows."""
        elements = self.page_size * max(group.cache.token_elements for group in self.groups)
        return round_up(elements, 2 * self.row_elements)

    @cached_property
    def state_pages(self) -> int:
        return ceil_div(self.state_rows * self.row_elements, self.depth * self.layer_elements)

    @property
    def block_elements(self) -> int:
        return len(self.groups) * self.depth * self.layer_elements

    def peak_pages(self, length: int, *, chunk: int = 1, cached: int = 0) -> int:
        """The most pages held while `length` tokens are computed, `chunk` of them a step.

        The pages of the first `cached` tokens are not counted.
        """
        whole = ceil_div(length - cached, self.page_size)
        total = self.state_pages
        for group in self.groups:
            # A step reads the window behind its first token, and may start anywhere in a page.
            read = (group.cache.window or length) - 1 + chunk
            total += min(whole, ceil_div(read - 1, self.page_size) + 1)
        return total

    def blocks_for(self, length: int) -> int:
        """The least pool for a sequence."""
        return ceil_div(self.peak_pages(length), len(self.groups))

    def longest_sequence(self, blocks: int, limit: int) -> int:
        """The most tokens, up to `limit`, that a sequence can have in a pool of its own."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, blocks * len(self.groups), key=self.peak_pages)


def _choose_depth(counts: list[int], most_groups: int) -> int:
    """The depth that leaves the least of any kind's pages empty, and then has the fewest groups."""

    def groups(depth: int) -> int:
        return sum(ceil_div(count, depth) for count in counts)

    def cost(depth: int) -> tuple[float, int]:
        return max(round_up(count, depth) / count for count in counts), groups(depth)

    most = max(most_groups, len(counts))
    return min((depth for depth in range(1, max(counts) + 1) if groups(depth) <= most), key=cost)
