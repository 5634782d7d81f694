"""What passes between the driver and its workers, and how the driver reaches them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from engine.params import SamplingParams
from engine.protocol.commands import Command, Receipt
from engine.protocol.worker_setup import WorkerSetup

NO_TOKEN = -1  # Sampled when the logits hold a NaN or leave no token possible.
NO_PAGE = -1  # Stands where a page was, or would be, behind a sliding window.
NO_STATE = -1  # It reads as zeros, and what is written to it is dropped.
MASK_BITS = 32  # Tokens in one word of a grammar's mask.


@dataclass(frozen=True, slots=True)
class Admission:
    """The whole state of a slot, so that preemption and recovery need no other message."""

    slot: int
    tokens: np.ndarray
    computed: int  # Leading tokens whose KV is in `pages` already.
    pages: list[list[int]]  # By cache group.
    prompt_length: int
    params: SamplingParams
    key: int  # 64 bits, from the seed and the choice.
    early_stop_ids: list[int]  # Banned until `min_tokens`.
    long_rope: bool
    guided: bool


@dataclass(frozen=True, slots=True)
class PromptScoring:
    """Score the `count` tokens that follow positions `start` onwards of a step's row."""

    row: int
    start: int
    count: int
    k: int


@dataclass(frozen=True, slots=True)
class PromptPooling:
    """Add up the hidden states of `count` positions of a step's row, from `start` on."""

    row: int
    start: int
    count: int
    by_position: bool


class PageChange(NamedTuple):
    slot: int
    group: int
    place: int  # In the slot's list of that group's pages.
    page: int


class TokenChange(NamedTuple):
    slot: int
    position: int
    token: int


class Snapshot(NamedTuple):
    """A copy of a row's recurrent state, as it is after `length` tokens of the sequence."""

    row: int
    length: int
    state: int


@dataclass(frozen=True, slots=True)
class StateMoves:
    """Where a step's rows read and write their recurrent states, which go by number.

    A row's target gets the state before its draft, so a wrong guess has nothing to undo.
    """

    sources: np.ndarray  # [rows]
    targets: np.ndarray  # [rows]
    snapshots: list[Snapshot]  # By row, and then by length.
    new_states: dict[int, list[int]]  # The pages of those that no earlier step has used.


class PageCopy(NamedTuple):
    """Whole pages, between the pool and the host tier. None is written twice."""

    number: int
    to_host: bool
    pages: list[int]
    host_pages: list[int]


class Copies(NamedTuple):
    """They run in order, once the steps before theirs have ended, and beside that and the next."""

    new: list[PageCopy]
    awaited: int  # The step starts only when those up to this number are over.


class Drafting(NamedTuple):
    """Once a step has sampled, guess so many further tokens for some of its rows."""

    rows: np.ndarray
    length: int


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass: a row for each sequence, and what changed in the slots."""

    slots: np.ndarray  # [rows]
    starts: np.ndarray  # [rows] Position of the first token to compute.
    counts: np.ndarray  # [rows] Tokens to compute.
    samples: np.ndarray  # [rows] How many of the last positions sample a token.
    guided: np.ndarray  # [rows] Whether the row's sample waits for a `Guidance`.
    admissions: list[Admission] = field(default_factory=list)
    new_pages: list[PageChange] = field(default_factory=list)
    new_tokens: list[TokenChange] = field(default_factory=list)
    scorings: list[PromptScoring] = field(default_factory=list)
    poolings: list[PromptPooling] = field(default_factory=list)
    states: StateMoves | None = None  # None if no row has a state.
    adapters: np.ndarray | None = None  # [rows] Their numbers. None if no row has one.
    drafting: Drafting | None = None
    copies: Copies | None = None  # None without a host tier.

    @property
    def first_sampled(self) -> np.ndarray:
        """By row, the position of its first sample's token."""
        return self.starts + self.counts - self.samples + 1


@dataclass(frozen=True, slots=True)
class Guidance:
    """The second half of a step that has guided rows. It lists them in the step's order."""

    masks: np.ndarray  # [masks, ceil(sampled_vocab / MASK_BITS)] int32; a set bit allows a token.
    mask_rows: np.ndarray  # [guided samples] int32: its row of `masks`, or -1 for none.
    processors: dict[int, Callable[[Any], Any]]  # By guided sample; only for a worker in process.


@dataclass(frozen=True, slots=True)
class StepResult:
    """Tables of `SCORE`. A sample that asked for no scores has only its token filled in."""

    samples: np.ndarray  # [samples, 1 + k]
    prompt_scores: list[np.ndarray]  # For each `PromptScoring`, [count, 1 + k].
    pooled: list[np.ndarray] = field(default_factory=list)  # For each `PromptPooling`, in float64.
    # By row. A step that checks a drafter's guesses first gives a result with only these.
    drafts: dict[int, np.ndarray] = field(default_factory=dict)
    copied: int = 0  # The number of the last `PageCopy` that is over, on the first rank.


class WorkersLost(Exception):
    """A rank died, failed or hung. The driver closes these workers and launches new ones."""


class Workers(Protocol):
    """All ranks of one model, loaded and ready. Any method but `close` may raise `WorkersLost`."""

    blocks: int  # The pool's size, the same on every rank.
    slots: int

    def send(self, message: Step | Guidance) -> None:
        """Start the work on every rank, in order, and return without waiting for it.

        The caller may then reuse the message's arrays.
        """

    def collect(self) -> StepResult:
        """Wait for the oldest step whose result has not been collected."""

    def check(self) -> None:
        """Raise if a rank is gone or hung. The driver calls this while idle."""

    def control(self, command: Command) -> Receipt:
        """Have every rank obey, or every rank refuse."""

    def close(self) -> None: ...


# Raises `StartupError` when the workers can't start.
Launcher = Callable[[WorkerSetup], Workers]
