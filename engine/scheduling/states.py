"""The cache's policy for recurrent layers: a state for each running sequence, and snapshots.

A state can't roll back or be shared while it is written. So a sequence starts by reading a snapshot
and writing a state of its own, and its rows write further snapshots as they pass. A snapshot exists
only once its step has run, and those that could use it wait for that.
"""

from dataclasses import dataclass, field

import numpy as np

from engine.arithmetic import round_up
from engine.protocol.steps import NO_STATE, Snapshot, StateMoves
from engine.scheduling.pages import PagePool
from engine.scheduling.partings import Partings, Wish
from engine.scheduling.sequence import NEVER, Sequence

# An answer's end is known too late for a snapshot, so it keeps its latest of one every so often.
STRIDE = 64
TAG = b"state"  # Pages of the same tokens have keys too.


@dataclass(slots=True)
class StateHolding:
    sequence: Sequence
    live: int
    promised: dict[int, bytes]  # By length: the snapshots of its prompt that are yet to be found.
    reserved: dict[int, int] = field(default_factory=dict)  # By length: room for one of them.
    written: dict[int, int] = field(default_factory=dict)  # By length, until they are published.
    keys: list[bytes] = field(default_factory=list)  # Of the snapshots on its way.
    latest: bytes | None = None  # The key of its answer's.


class States:
    def __init__(self, pool: PagePool, page_size: int, slots: int) -> None:
        self.partings = Partings(page_size)
        self._pool = pool
        self._page_size = page_size
        self._stride = round_up(STRIDE, page_size)
        self._holdings: dict[int, StateHolding] = {}
        self._live = np.full(slots, NO_STATE)
        self._sources = np.full(slots, NO_STATE)
        self._due = np.full(slots, NEVER)  # The length of each slot's next snapshot.
        self._writers: set[int] = set()  # Slots with snapshots to publish.
        self._promises: dict[bytes, Sequence] = {}
        # By slot. A full pool would evict the snapshot that waiting requests are about to need.
        self._kept: dict[int, tuple[bytes, int]] = {}
        self._read: dict[int, int] = {}  # By slot: the snapshot that its first row will read.
        self._new: dict[int, list[int]] = {}

    @property
    def writers(self) -> list[int]:
        return list(self._writers)

    def look_up(self, hashes: list[bytes]) -> tuple[int, int]:
        """How many pages the latest snapshot among them covers, and its state."""
        for place in range(len(hashes), 0, -1):
            if (state := self._pool.locate(hashes[place - 1] + TAG)) is not None:
                return place, state
        return 0, NO_STATE

    def is_promised(self, sequence: Sequence) -> bool:
        """Whether one at least as urgent is about to take a snapshot that it could start from."""
        if not self._promises:
            return False
        hashes = self.partings.skippable(sequence)
        if not (promised := self._promises.keys() & hashes):
            return False
        cached, _ = self.look_up(hashes)
        makers = (self._promises[digest] for digest in promised.intersection(hashes[cached:]))
        return any(maker.request.priority <= sequence.request.priority for maker in makers)

    def held_by(self, slot: int) -> list[int]:
        holding = self._holdings[slot]
        kept = [self._kept[slot][1]] if slot in self._kept else []
        read = [self._read[slot]] if slot in self._read else []
        return [holding.live, *holding.reserved.values(), *holding.written.values(), *kept, *read]

    def announce(self, state: int) -> None:
        """Tell the workers a new state's pages, with the next step."""
        self._new[state - self._pool.size] = self._pool.pages_in([state])

    def enter(self, slot: int, sequence: Sequence, start: int, wish: Wish, spare: int) -> None:
        """Begin at the snapshot of `start` tokens. Any reserve leaves `spare` pages free."""
        self.partings.forget(sequence)
        source = NO_STATE
        keys = [digest + TAG for digest in wish.digests.values()]
        if start:
            digest = sequence.chain.covering(sequence.tokens)[start // self._page_size - 1]
            _, source = self.look_up([digest])
            self._pool.hold([source])
            self._read[slot] = source
            self._keep_if_wanted(slot, digest)
            keys.insert(0, digest + TAG)
        missing = {
            length: digest
            for length, digest in wish.digests.items()
            if self._pool.find(digest + TAG) is None
        }
        holding = self._holdings[slot] = StateHolding(sequence, self._take(), missing, keys=keys)
        if wish.shared in missing and self._pool.free >= self._pool.state_pages + spare:
            holding.reserved[wish.shared] = self._take()
        self._promises |= dict.fromkeys(missing.values(), sequence)
        self._live[slot] = holding.live
        self._sources[slot] = source
        self._note_due(slot, start)

    def move(self, slots: np.ndarray, ends: np.ndarray) -> StateMoves:
        """For a step that has all its pages, and whose rows bring their states to `ends`."""
        snapshots = [
            Snapshot(row, length, state - self._pool.size)
            for row in np.flatnonzero(ends >= self._due[slots]).tolist()
            for length, state in self._snapshot(int(slots[row]), int(ends[row]))
        ]
        sources = np.maximum(self._sources[slots] - self._pool.size, NO_STATE)
        moves = StateMoves(sources, self._live[slots] - self._pool.size, snapshots, self._new)
        self._sources[slots] = self._live[slots]
        if self._read:
            begun = [slot for slot in self._read if self._sources[slot] == self._live[slot]]
            self._pool.release([self._read.pop(slot) for slot in begun])
        self._new = {}
        return moves

    def publish(self, slot: int, end: int, hashes: list[bytes]) -> None:
        """Make the snapshots up to `end` findable. Their step must have been launched."""
        holding = self._holdings[slot]
        for length in [length for length in holding.written if length <= end]:
            state = holding.written.pop(length)
            digest = hashes[length // self._page_size - 1]
            self._pool.publish(state, digest + TAG, scores=None)
            self._end_promise(holding, length)
            self._keep_if_wanted(slot, digest)
            self._pool.release([state])
            if length > holding.sequence.prompt_length:
                if holding.latest is not None:
                    self._pool.discard(holding.latest)
                holding.latest = digest + TAG
                self._pool.mark_fleeting(holding.latest)
        if not holding.written:
            self._writers.discard(slot)

    def release_unwanted(self) -> None:
        wanted = self.partings.is_wanted
        for slot in [slot for slot, (digest, _) in self._kept.items() if not wanted(digest)]:
            self._stop_keeping(slot)

    def give_up_snapshots(self, slot: int) -> None:
        """Leave it only its own state."""
        holding = self._holdings[slot]
        for length in list(holding.promised):
            self._end_promise(holding, length)
        self._pool.release([*holding.reserved.values(), *holding.written.values()])
        holding.reserved.clear()
        holding.written.clear()
        self._writers.discard(slot)
        self._stop_keeping(slot)

    def release(self, slot: int) -> None:
        """Its snapshots then age with its pages, however long ago it took them."""
        self.give_up_snapshots(slot)
        holding = self._holdings.pop(slot)
        self._pool.release([holding.live])
        if slot in self._read:
            self._pool.release([self._read.pop(slot)])
        for key in filter(None, [holding.latest, *reversed(holding.keys)]):
            self._pool.refresh(key)

    def _snapshot(self, slot: int, end: int) -> list[tuple[int, int]]:
        """The lengths and states of a row's snapshots. Those that find no room are left out."""
        holding = self._holdings[slot]
        due = int(self._due[slot])
        lengths = [length for length in holding.promised if due <= length <= end]
        in_answer = end // self._stride * self._stride
        if in_answer > holding.sequence.prompt_length and in_answer >= due:
            lengths.append(in_answer)
        taken = []
        for length in lengths:
            if length in holding.reserved:
                taken.append((length, holding.reserved.pop(length)))
            elif self._pool.free >= self._pool.state_pages + len(self._holdings):  # A page each.
                taken.append((length, self._take()))
            else:
                self._end_promise(holding, length)
        holding.written.update(taken)
        self._writers.add(slot)
        self._note_due(slot, end)
        return taken

    def _note_due(self, slot: int, position: int) -> None:
        holding = self._holdings[slot]
        in_answer = round_up(max(position, holding.sequence.prompt_length) + 1, self._stride)
        self._due[slot] = next((at for at in holding.promised if at > position), in_answer)

    def _take(self) -> int:
        state = self._pool.take_state()
        self.announce(state)
        return state

    def _end_promise(self, holding: StateHolding, length: int) -> None:
        digest = holding.promised.pop(length, None)
        if digest is not None and self._promises.get(digest) is holding.sequence:
            del self._promises[digest]

    def _keep_if_wanted(self, slot: int, digest: bytes) -> None:
        """It keeps one, the latest. If another wrote the same first, the cache has that one."""
        if self.partings.is_wanted(digest):
            _, state = self.look_up([digest])
            self._pool.hold([state])
            self._stop_keeping(slot)
            self._kept[slot] = digest, state

    def _stop_keeping(self, slot: int) -> None:
        if kept := self._kept.pop(slot, None):
            self._pool.release([kept[1]])
