"""Where a prompt's recurrent state is worth a snapshot: wherever others are likely to part from it.

A hit can end only at a snapshot, and one costs as much memory as thousands of tokens' keys and
values. So they are few, and the waiting prompts are looked at before the first of them is computed.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.scheduling.sequence import Sequence

LOOK_AHEAD = 1024  # Requests.
LOOK_AHEAD_PAGES = 1 << 17  # Different ones. No step is launched while they are hashed.
MOST_SHARED = 4  # Snapshots that one prompt takes for those that wait.
# A chat template may spell a prompt's last tokens otherwise in the next turn, as when it drops the
# opening of the model's thinking.
UNSURE_TAIL = 16
INTERVAL = 8192  # Tokens between the snapshots of a long prompt.


class Wish(NamedTuple):
    """The snapshots that a sequence should take of its prompt."""

    digests: dict[int, bytes]  # By length, in order.
    shared: int | None  # The length of the one that saves waiting requests the most.


@dataclass(slots=True)
class Entrant:
    """A request with choices that have not begun."""

    sequences: set[Sequence]
    hashes: list[bytes]


class Partings:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._seen: dict[int, Entrant] = {}  # By arrival.
        self._unseen: dict[int, set[Sequence]] = {}
        self._counts: Counter[bytes] = Counter()  # The seen requests that could skip each page.

    def expect(self, sequences: list[Sequence]) -> None:
        """The choices of a new request."""
        for sequence in sequences:
            self._unseen.setdefault(sequence.urgency.arrival, set()).add(sequence)

    def forget(self, sequence: Sequence) -> None:
        """It has begun, or has gone."""
        arrival = sequence.urgency.arrival
        if entrant := self._seen.get(arrival):
            entrant.sequences.discard(sequence)
            if not entrant.sequences:
                self._uncount(self._seen.pop(arrival).hashes)
        elif sequences := self._unseen.get(arrival):
            sequences.discard(sequence)
            if not sequences:
                del self._unseen[arrival]

    def look_again(self) -> None:
        """The waiting prompts have other hashes now."""
        seen = {arrival: entrant.sequences for arrival, entrant in self._seen.items()}
        self._unseen = seen | self._unseen
        self._seen.clear()
        self._counts.clear()

    def is_wanted(self, digest: bytes) -> bool:
        return digest in self._counts

    def skippable(self, sequence: Sequence) -> list[bytes]:
        """The hashes of its prompt's pages, short of the token that is always computed."""
        places = (sequence.prompt_length - 1) // self._page_size
        return sequence.chain.covering(sequence.tokens)[:places]

    def wish(self, sequence: Sequence, start: int, parting: int) -> Wish:
        """For one that begins at `start`, and left the cache's keys and values at `parting`."""
        size = self._page_size
        hashes = self.skippable(sequence)
        # The token after a shared prefix is scored from inside it.
        back = int(sequence.scoring is not None)
        shared = [
            place - back for place in self._shared(sequence, hashes) if place - back > start // size
        ][:MOST_SHARED]
        places = {
            *shared,
            (sequence.prompt_length - max(UNSURE_TAIL, size * back)) // size,
            self._end_of_first_turn(sequence) // size - back,
            *(length // size for length in range(INTERVAL, sequence.prompt_length, INTERVAL)),
        }
        if parting > start + min(start, 4 * UNSURE_TAIL):  # Else it is just past a snapshot.
            places.add(parting // size)
        useful = sorted(place for place in places if start // size < place <= len(hashes))
        digests = {place * size: hashes[place - 1] for place in useful}
        return Wish(digests, shared=shared[0] * size if shared else None)

    def _shared(self, sequence: Sequence, hashes: list[bytes]) -> list[int]:
        """The pages that waiting requests have in common with it, by how much each saves."""
        arrival = sequence.urgency.arrival
        if arrival in self._unseen:
            self._see(arrival)
        while self._unseen and self._may_look_further():
            self._see(next(iter(self._unseen)))
        own = self._seen.get(arrival)
        is_alone = own is not None and own.sequences == {sequence}
        sharers = np.array([self._counts.get(digest, 0) - is_alone for digest in hashes] + [0])
        leaving = -np.diff(sharers.clip(min=0))
        places = np.flatnonzero(leaving) + 1
        return places[np.argsort(-places * leaving[places - 1], kind="stable")].tolist()

    def _may_look_further(self) -> bool:
        return len(self._seen) < LOOK_AHEAD and len(self._counts) < LOOK_AHEAD_PAGES

    def _end_of_first_turn(self, sequence: Sequence) -> int:
        """Mostly that of a system prompt, which requests that come later will share."""
        prompt = sequence.tokens[self._page_size : sequence.prompt_length]
        ends = np.flatnonzero(np.isin(prompt, list(sequence.request.stop_ids)))
        return self._page_size + int(ends[0]) if len(ends) else 0

    def _see(self, arrival: int) -> None:
        sequences = self._unseen.pop(arrival)
        hashes = self.skippable(next(iter(sequences)))
        self._seen[arrival] = Entrant(sequences, hashes)
        self._counts.update(hashes)

    def _uncount(self, hashes: list[bytes]) -> None:
        for digest in hashes:
            if (count := self._counts.pop(digest)) > 1:
                self._counts[digest] = count - 1
