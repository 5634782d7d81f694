"""A sequence, and the arrays that hold the counters of the running ones."""

from bisect import bisect_left
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from engine.protocol.messages import Request
from engine.scheduling.hashes import Chain

NEVER = 2**62  # A position that no sequence reaches.


class Urgency(NamedTuple):
    """The lowest is served first."""

    priority: int
    arrival: int
    choice: int


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of a request. While it has a slot, its tokens and counters are in `Slots`."""

    request: Request
    choice: int
    urgency: Urgency
    tokens: np.ndarray  # The prompt and the output, as of when it last had no slot.
    chain: Chain
    slot: int | None = None
    cached_tokens: int | None = None  # What its first admission found in the prefix cache.
    prompt_scores: np.ndarray | None = None  # [prompt tokens, 1 + k], until they are sent.
    scored: int = 1  # The first prompt token whose score is not yet on its way.
    pooled: list[np.ndarray] = field(default_factory=list)  # The sum so far, once there is one.
    pooled_to: int = 0  # The end of the positions that are in it, or on their way.
    resumed: int = 0  # Output tokens that it arrived with.
    suspicions: int = 0  # How often it has come under suspicion of crashing the workers.
    cleared_at: int = 0  # The length that ends the latest one.
    charged: int = 0  # While it runs, the length that counts against its caller's share.
    pause: int = 0  # Tokens to go without a draft after its last one.
    guess_from: int = 0

    def __lt__(self, other: "Sequence") -> bool:
        return self.urgency < other.urgency

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @property
    def given_length(self) -> int:
        """Its length when it arrived."""
        return self.prompt_length + self.resumed

    @property
    def scoring(self) -> np.ndarray | None:
        """`prompt_scores`, unless it came back with output: then they are final, in any regime."""
        return self.prompt_scores if len(self.tokens) == self.prompt_length else None

    @property
    def limit(self) -> int:
        """Its final length. Scoring alone samples one token too, which is then dropped."""
        return self.prompt_length + max(self.request.max_tokens, 1)

    @property
    def key(self) -> int:
        """The key of its sampling noise."""
        digest = blake2b(f"{self.request.seed} {self.choice}".encode(), digest_size=8).digest()
        return int.from_bytes(digest)

    @property
    def guided(self) -> bool:
        """Whether the driver has a say in each of its samples."""
        return self.request.grammar is not None or bool(self.request.params.logits_processors)

    @property
    def watched(self) -> bool:
        """Whether each new token needs the driver, rather than only the last."""
        params = self.request.params
        return bool(self.guided or self.request.stream or params.stop or params.stop_token_ids)


class Slots:
    """The running sequences as columns, so that a step of plain decoding has no loop over them."""

    def __init__(self, size: int, max_length: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.vacant = list(reversed(range(size)))
        self.tokens = np.zeros((size, max_length + 1), np.int32)
        self.known = np.zeros(size, np.int64)  # Committed tokens.
        self.length = np.zeros(size, np.int64)  # Those, and one that a step is still sampling.
        self.computed = np.zeros(size, np.int64)  # Positions whose KV a planned step writes.
        self.prompt_length = np.zeros(size, np.int64)
        self.given_length = np.zeros(size, np.int64)
        self.limit = np.zeros(size, np.int64)
        self.longest = np.zeros(size, np.int64)  # Past this length it samples no more here.
        self.epoch = np.zeros(size, np.int64)  # Results planned under another epoch are stale.
        self.guided = np.zeros(size, bool)
        self.watched = np.zeros(size, bool)
        self.wants_scores = np.zeros(size, bool)
        self._urgencies: list[Urgency] = []  # Of the running sequences, sorted.
        self._ranked: list[int] = []  # The slot of each.
        self._order: np.ndarray | None = None

    @property
    def order(self) -> np.ndarray:
        """The occupied slots, most urgent first."""
        if self._order is None:
            self._order = np.array(self._ranked, np.int64)
        return self._order

    def enter(self, sequence: Sequence, *, computed: int, regime_end: int) -> int:
        slot = sequence.slot = self.vacant.pop()
        self.sequences[slot] = sequence
        rank = bisect_left(self._urgencies, sequence.urgency)
        self._urgencies.insert(rank, sequence.urgency)
        self._ranked.insert(rank, slot)
        self._order = None
        self.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        self.known[slot] = self.length[slot] = len(sequence.tokens)
        self.computed[slot] = computed
        self.prompt_length[slot] = sequence.prompt_length
        self.given_length[slot] = sequence.given_length
        self.limit[slot] = sequence.limit
        self.longest[slot] = min(sequence.limit - 1, regime_end)
        self.guided[slot] = sequence.guided
        self.watched[slot] = sequence.watched
        self.wants_scores[slot] = sequence.request.params.logprobs is not None
        return slot

    def leave(self, slot: int) -> None:
        sequence = self.sequences.pop(slot)
        sequence.tokens = self.tokens[slot, : self.known[slot]].copy()
        sequence.slot = None
        rank = bisect_left(self._urgencies, sequence.urgency)
        del self._urgencies[rank], self._ranked[rank]
        self._order = None
        self.epoch[slot] += 1
        self.vacant.append(slot)

    def rewind(self, slot: int) -> None:
        """Forget what was planned from its last committed token on."""
        self.length[slot] = self.known[slot]
        self.computed[slot] = self.known[slot] - 1

    def behind(self, sequence: Sequence) -> int:
        """How many positions of a running sequence no step has been planned for."""
        return int(self.length[sequence.slot] - self.computed[sequence.slot])

    def settled(self, slot: int) -> int:
        """The leading positions whose KV stands. The last may have been computed for a guess."""
        trusted = max(self.known[slot] - 1, self.prompt_length[slot])
        return int(min(self.computed[slot], trusted))

    def tokens_of(self, sequence: Sequence) -> np.ndarray:
        """The committed tokens of any sequence, running or not."""
        if sequence.slot is None:
            return sequence.tokens
        return self.tokens[sequence.slot, : self.known[sequence.slot]]
