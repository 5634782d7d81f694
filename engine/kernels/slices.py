"""Sampling and scoring when each rank has a slice of the vocabulary (vocabulary-parallel).

Every filter keeps the logits from some floor up, and the token is the kept one with the best score,
which is its scaled logit plus its noise. So only a *contender* can win: a token that outscores all
that are likelier. The n-th likeliest is one with a chance of 1/n at most, whatever the logits, so a
row has about ln(vocab) of them at worst. Ranks exchange those, and then the mass above each.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.slot_table import SlotTable

# A row of a million tokens needs more with a chance below 1e-20, and then it gets NO_TOKEN.
PLACES = 64
MOST_LISTED = 256  # For a top-k up to this, a ballot lists the slice's k largest logits.
BALLOT = 3 * PLACES + MOST_LISTED  # The contenders' logits, scores and tokens; then that list.


class Draws(NamedTuple):
    """Tokens to draw, as one rank sees them."""

    logits: Tensor  # [2, rows, width] float32: the model's own, then those that `adjust` changed.
    table: SlotTable
    slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    first: int  # The token of the first column.
    columns: int  # The leading ones, which may be drawn.


class Shortlist(NamedTuple):
    """A row's contenders on all ranks, by falling score and so by rising logit, from place 1."""

    floors: Tensor  # [rows, PLACES] Top-k's floor; then the float above each logit, or infinity.
    tokens: Tensor  # [rows, PLACES] int32
    best: Tensor  # [rows] The largest logit, if the row has a filter.


class SliceOps(Protocol):
    """A module of kernels. `reference.slices` defines each one."""

    def nominate(self, draws: Draws) -> Tensor:
        """This rank's ballots: [rows, BALLOT] float32."""

    def shortlist(self, draws: Draws, ballots: Tensor) -> Shortlist:
        """From every rank's: [ranks, rows, BALLOT]."""

    def weigh(self, draws: Draws, floors: Tensor, best: Tensor | None) -> Tensor:
        """The slice's mass from each of [rows, 8n] rising floors up; with no `best`, its count."""

    def elect(self, draws: Draws, shortlist: Shortlist, masses: Tensor, results: Tensor) -> None:
        """Write the first contender that the filters keep to `results` and its slot."""

    def tally(self, logits: Tensor, own: Tensor, ks: Tensor, entries: int) -> Tensor:
        """The slice's share of each row's scores: [rows, entries + 1, 3] float32."""
