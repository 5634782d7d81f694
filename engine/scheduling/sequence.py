"""A sequence, and the arrays that hold the counters of the running ones."""

from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from engine.protocol.messages import Request


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of a request. While it has a slot, its tokens and counters are in `Slots`."""

    request: Request
    choice: int
    rank: tuple[int, int, int]  # (priority, arrival, choice): the lowest is served first.
    tokens: np.ndarray  # The prompt and the output, as of when it last had no slot.
    prompt_hashes: dict[bool, list[bytes]]  # By RoPE regime; the choices of a request share it.
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    published: int = 0  # Leading pages that are in the prefix cache.
    cached_tokens: int | None = None  # What its first admission found there.
    prompt_scores: np.ndarray | None = None  # [prompt tokens, 1 + k], until they are sent.
    scored: int = 1  # The first prompt token whose score no step has been asked for.
    crashes: int = 0
    pause: int = 0  # Tokens to go without a draft after its last one.
    guess_from: int = 0

    def __lt__(self, other: "Sequence") -> bool:
        return self.rank < other.rank

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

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
        self.capacity = np.zeros(size, np.int64)  # Positions that its pages hold.
        self.prompt_length = np.zeros(size, np.int64)
        self.limit = np.zeros(size, np.int64)
        self.regime_end = np.zeros(size, np.int64)  # Past this length its RoPE factors change.
        self.epoch = np.zeros(size, np.int64)  # Results planned under another epoch are stale.
        self.guided = np.zeros(size, bool)
        self.watched = np.zeros(size, bool)
        self.wants_scores = np.zeros(size, bool)
        self._order: np.ndarray | None = None

    @property
    def order(self) -> np.ndarray:
        """The occupied slots, most urgent first."""
        if self._order is None:
            slots = sorted(self.sequences, key=lambda slot: self.sequences[slot].rank)
            self._order = np.array(slots, np.int64)
        return self._order

    def enter(self, sequence: Sequence, computed: int, capacity: int, regime_end: int) -> int:
        slot = sequence.slot = self.vacant.pop()
        self.sequences[slot], self._order = sequence, None
        self.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        self.known[slot] = self.length[slot] = len(sequence.tokens)
        self.computed[slot] = computed
        self.capacity[slot] = capacity
        self.prompt_length[slot] = sequence.prompt_length
        self.limit[slot] = sequence.limit
        self.regime_end[slot] = regime_end
        self.guided[slot] = sequence.guided
        self.watched[slot] = sequence.watched
        self.wants_scores[slot] = sequence.request.params.logprobs is not None
        return slot

    def leave(self, slot: int) -> None:
        sequence, self._order = self.sequences.pop(slot), None
        sequence.tokens = self.tokens[slot, : self.known[slot]].copy()
        sequence.slot = None
        self.epoch[slot] += 1
        self.vacant.append(slot)

    def tokens_of(self, sequence: Sequence) -> np.ndarray:
        """The committed tokens of any sequence, running or not."""
        if sequence.slot is None:
            return sequence.tokens
        return self.tokens[sequence.slot, : self.known[sequence.slot]]
