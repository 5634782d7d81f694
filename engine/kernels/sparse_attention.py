"""The interface of a back end whose tokens read only what an indexer chooses for them.

The indexer has one key for each token in the pool, half in the keys' plane and half in the values'.
A bundle's last token holds the bundle's key in place of its own: the mean of its tokens' keys,
normalised, and rotated as its first token. So a place depends on no later token, and pages can be
shared, and drafts overwritten, just as keys and values are.

A bundle's score is the sum over the indexer's heads of `relu(query @ key)`. Of equal scores, the
earliest wins.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.attention import NOTHING_LEARNED, AttentionBackend, Learned


class IndexerInputs(NamedTuple):
    projected: Tensor  # [tokens, width]: each head's query, then the key. It may be overwritten.
    locations: Tensor  # [tokens] int32, as for keys and values.
    rope_table: Tensor
    rope_rows: Tensor  # [tokens] int32
    query_norm: Tensor  # [head_dim]. Both scale by 1 + weight.
    key_norm: Tensor
    eps: float


class AttendChosen(Protocol):
    def __call__(self, queries: Tensor, kv_scales: Tensor | None, chosen: Tensor) -> Tensor: ...


class IndexedCache(NamedTuple):
    """A `LayerCache` for a layer with an indexer."""

    pages: Tensor
    locations: Tensor
    attend: AttendChosen
    select: Callable[[IndexerInputs], Tensor]


class SparseBackend(AttentionBackend, Protocol):
    def select(self, group: int, index: Tensor, inputs: IndexerInputs) -> Tensor:
        """Write the step's keys to `index`, [2, pages, page_size, head_dim / 2], and choose.

        The result is [tokens, kept + 1] int32: each token's bundles in order, of which the last is
        the unfinished one. A back end may leave out the rows of tokens that read everything.
        """

    def run(
        self,
        group: int,
        cache: Tensor,
        queries: Tensor,
        learned: Learned = NOTHING_LEARNED,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Attention over the bundles that `select` has chosen."""
