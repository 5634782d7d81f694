"""The pages that each running sequence holds, in every cache group: look up, grow, publish, trim.

Pages are published as soon as a step that fills them is planned. A layer writes all of a step's
keys before it attends, so a sequence admitted later in the same step can read them. That is how the
choices of a request, and requests that arrive together, compute what they share once.

A window is freed as it slides on, but for the one where a prompt parted from what the cache knew.
Others are likely to part there too, and without that window the whole prefix would be of no use.

Recurrent layers have no pages by place. `States` holds theirs, in the same pool.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from engine.arithmetic import ceil_div
from engine.protocol.cache_layout import CacheLayout
from engine.protocol.steps import NO_PAGE, NO_STATE, PageChange
from engine.scheduling.cache_groups import CacheGroup, FullGroup, WindowGroup
from engine.scheduling.pages import PagePool
from engine.scheduling.partings import Wish
from engine.scheduling.sequence import NEVER, Sequence
from engine.scheduling.states import States
from engine.scheduling.tier import TieredPool


@dataclass(frozen=True, slots=True)
class Hit:
    """A cached prefix, in either tier. It stands until the pool next hands out a page."""

    length: int  # In tokens.
    pages: list[list[int]]  # By group, with `NO_PAGE` behind a window.
    held: list[int]  # The real ones among them.
    parting: int  # The length that the first group alone would have given.
    snapshot: int = NO_STATE
    wish: Wish | None = None  # If the model has recurrent layers.


@dataclass(slots=True)
class Holding:
    pages: list[list[int]]  # By group, all equally long.
    first: list[int]  # By group: where its real pages begin.
    published: int  # Leading places that the prefix cache has been offered.
    parting: int  # The position whose window it keeps.
    kept: list[int] = field(default_factory=list)  # That window's pages, once it has slid on.

    @property
    def held(self) -> list[int]:
        """In the order in which they should stay cached: by place, across the groups."""
        by_place = zip(*self.pages, strict=True)
        return self.kept + [page for pages in by_place for page in pages if page != NO_PAGE]


class Cache:
    def __init__(
        self, layout: CacheLayout, blocks: int, slots: int, *, host_blocks: int = 0, chunk: int = 0
    ) -> None:
        """`host_blocks` make a second tier, which keeps up with steps of `chunk` tokens."""
        self.page_size = size = layout.page_size
        self.blocks = blocks
        self.pool = pool = _make_pool(layout, blocks, host_blocks, chunk)
        self.states = States(pool, size, slots) if layout.state_pages else None
        self.capacity = np.zeros(slots, np.int64)  # Positions that a slot's pages cover.
        self.trim_from = np.full(slots, NEVER)  # Having computed so many, it has a page to free.
        self._layout = layout
        self._groups: list[CacheGroup] = [
            WindowGroup(pool, number, size, cache.window)
            if cache.window
            else FullGroup(pool, number, size)
            for number, (cache, *_) in enumerate(layout.groups)
        ]
        self._holdings: dict[int, Holding] = {}
        self._changes: dict[int, list[PageChange]] = defaultdict(list)  # By slot, until taken.

    @property
    def free_blocks(self) -> int:
        return self.pool.free // len(self._groups)

    @property
    def held_slots(self) -> int:
        return len(self._holdings)

    def look_up(self, sequence: Sequence, hashes: list[bytes]) -> Hit:
        """The longest prefix that every group accepts, and that ends at a snapshot if it must."""
        hit = self._look_up_pages(hashes)
        if self.states is None:
            return hit
        parting = hit.parting
        # Its first step holds the snapshot, a state of its own and a new block.
        most = (self.pool.size - 2 * self.pool.state_pages) // len(self._groups) - 1
        places = min(hit.length // self.page_size, max(most, 0))
        while True:
            places, snapshot = self.states.look_up(hashes[:places])
            hit = self._look_up_pages(hashes[:places])
            if hit.length == places * self.page_size:  # Otherwise a window lacks pages there.
                wish = self.states.partings.wish(sequence, hit.length, parting)
                return replace(hit, parting=parting, snapshot=snapshot, wish=wish)
            places = hit.length // self.page_size

    def lacking(self, hit: Hit, length: int, chunk: int) -> int:
        """How many more free pages it takes to go from `hit` to `length`, in steps of `chunk`.

        A sequence that is alone can always go on, if need be in smaller steps.
        """
        fresh = self._layout.peak_pages(length, chunk=chunk, cached=hit.length)
        if hit.wish and hit.wish.shared:
            fresh += self.pool.state_pages
        idle = self.pool.count_idle([*hit.held, hit.snapshot])
        return min(fresh + idle, self.pool.size) - self.pool.free

    def enough_to_free(self, pages: int, slots: Iterable[int], hit: Hit) -> list[int]:
        """The leading slots whose release frees so many pages besides those of `hit`, or none."""
        kept = {*hit.held, hit.snapshot}
        holds: Counter[int] = Counter()
        chosen = []
        for slot in slots:
            chosen.append(slot)
            states = self.states.held_by(slot) if self.states else []
            for page in self._holdings[slot].held + states:
                holds[page] += 1
                if holds[page] == self.pool.holders(page) and page not in kept:
                    pages -= self.pool.weight(page)
            if pages <= 0:
                return chosen
        return []

    def enter(self, slot: int, sequence: Sequence, hit: Hit, end: int) -> list[list[int]]:
        """Hold a hit's pages, and grow towards `end`. Returns the pages, by group."""
        self.pool.hold(hit.held)
        if self.states and hit.wish:
            self.states.enter(slot, sequence, hit.length, hit.wish, spare=len(self._groups))
        first = [group.first_read(hit.length) for group in self._groups]
        published = hit.length // self.page_size
        parting = hit.parting if hit.parting <= sequence.prompt_length else 0
        holding = Holding(hit.pages, first, published, parting)
        self._holdings[slot] = holding
        self._extend(slot, end)
        self._note_next_trim(slot)
        return [list(pages) for pages in holding.pages]

    def reach(self, slot: int) -> int:
        """How far it could grow now."""
        return (len(self._holdings[slot].pages[0]) + self.free_blocks) * self.page_size

    def grow(self, slot: int, end: int) -> int:
        """Cover the positions up to `end`, or as many as the free pages allow. Returns how many."""
        holding = self._holdings[slot]
        start = len(holding.pages[0])
        capacity = self._extend(slot, end)
        for group, pages in enumerate(holding.pages):
            for place in range(start, len(pages)):
                self._changes[slot].append(PageChange(slot, group, place, pages[place]))
        return capacity

    def unpublished(self, slot: int, end: int) -> range:
        """The places of the full pages before position `end` that `publish` has not had."""
        return range(self._holdings[slot].published, end // self.page_size)

    def publish(
        self, slot: int, places: range, hashes: list[bytes], scores: Mapping[int, np.ndarray]
    ) -> None:
        """Make pages findable. Prompt scores, by place, go with the first group's."""
        holding = self._holdings[slot]
        for group, pages in zip(self._groups, holding.pages, strict=True):
            for place in places:
                if pages[place] != NO_PAGE:
                    self.pool.publish(pages[place], group.key(hashes[place]), scores.get(place))
            scores = {}
        holding.published = places.stop

    def scores(self, digest: bytes, k: int) -> np.ndarray | None:
        """The prompt scores that a page keeps of its tokens, if it has at least k candidates."""
        return self.pool.scores_of(self._groups[0].key(digest), k)

    def trim(self, slot: int, position: int) -> None:
        """Free the pages that no token from `position` on reads. Publish them first."""
        holding = self._holdings[slot]
        for number, group in enumerate(self._groups):
            pages = holding.pages[number]
            to_keep = range(group.first_read(holding.parting), holding.parting // self.page_size)
            for place in range(holding.first[number], group.first_read(position)):
                if place in to_keep:
                    holding.kept.append(pages[place])
                else:
                    self.pool.release([pages[place]])
                pages[place] = NO_PAGE
                self._changes[slot].append(PageChange(slot, number, place, NO_PAGE))
                holding.first[number] = place + 1
        self._note_next_trim(slot)

    def give_up_parting(self, slot: int) -> None:
        holding = self._holdings[slot]
        self.pool.release(holding.kept)
        holding.kept = []
        holding.parting = 0
        if self.states:
            self.states.give_up_snapshots(slot)

    def release(self, slot: int) -> None:
        if self.states:
            self.states.release(slot)
        self.pool.release(self._holdings.pop(slot).held)
        self._changes.pop(slot, None)

    def forget(self) -> None:
        """Empty the prefix cache. Running sequences keep their pages."""
        self.pool.forget()

    def take_changes(self) -> list[PageChange]:
        """What `grow` and `trim` did to the slots that are still held."""
        changes = [change for own in self._changes.values() for change in own]
        self._changes.clear()
        return changes

    def _look_up_pages(self, hashes: list[bytes]) -> Hit:
        parting = 0
        while True:
            pages = []
            for group in self._groups:
                pages.append(group.look_up(hashes))
                hashes = hashes[: len(pages[-1])]
            parting = max(parting, len(pages[0]) * self.page_size)
            # Otherwise a later group has cut it short, and a window may lack pages at the new end.
            if len(pages[0]) == len(hashes):
                held = [page for own in pages for page in own if page != NO_PAGE]
                return Hit(len(hashes) * self.page_size, pages, held, parting)

    def _extend(self, slot: int, end: int) -> int:
        by_group = self._holdings[slot].pages
        count = min(ceil_div(end, self.page_size) - len(by_group[0]), self.free_blocks)
        for pages in by_group:
            pages += self.pool.take(count)
        self.capacity[slot] = capacity = len(by_group[0]) * self.page_size
        return capacity

    def _note_next_trim(self, slot: int) -> None:
        firsts = zip(self._groups, self._holdings[slot].first, strict=True)
        self.trim_from[slot] = min(group.unread_from(first) for group, first in firsts)


def _make_pool(layout: CacheLayout, blocks: int, host_blocks: int, chunk: int) -> PagePool:
    groups = len(layout.groups)
    if not host_blocks:
        return PagePool(blocks * groups, layout.state_pages)
    a_step = ceil_div(chunk, layout.page_size) * groups + layout.state_pages
    # One step's pages are taken while the next one's are saved.
    return TieredPool(blocks * groups, layout.state_pages, host_blocks * groups, margin=2 * a_step)
