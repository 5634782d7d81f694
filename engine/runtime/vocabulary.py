"""Draws and scores tokens from a rank's logits: the whole vocabulary's, or a slice's."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.ops import Ops
from engine.kernels.reference.slices import LOWEST
from engine.kernels.slices import MOST_LISTED, Draws, Shortlist
from engine.kernels.slot_table import Setting, SlotTable
from engine.models.parallel import Group
from engine.params import SamplingParams

DIGIT_BITS = 4  # Of a floor, found by one exchange.
FLOAT_BITS = 32
SIGN = 1 << (FLOAT_BITS - 1)
INFINITY_BITS = 0x7F800000


class Need(IntEnum):
    """What a step's ranks exchange. Each level includes those before it, and has its own graphs."""

    TOKENS = 0
    SCORES = 1
    TOP_P_FLOOR = 2  # A draw can do without it, but processed scores can't.
    TOP_K_FLOOR = 3  # For a k that is too large for a ballot.


class Whole:
    """One rank has every logit. One graph serves any request, so it knows one `Need`."""

    needs: tuple[Need, ...] = (Need.TOP_K_FLOOR,)

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def need_of(self, params: SamplingParams) -> Need:
        return Need.TOP_K_FLOOR

    def draw(self, draws: Draws, results: Tensor, need: Need) -> None:
        logits, table, slots, positions, _, columns = draws
        self._ops.draw(logits, table, slots, positions, results, columns)

    def score(
        self,
        logits: Tensor,
        table: SlotTable,
        slots: Tensor,
        positions: Tensor,
        ks: Tensor,
        results: Tensor,
    ) -> None:
        self._ops.score(logits, table, slots, positions, ks, results)


class Slices:
    """Each rank has `width` logits of a row, and all get the results that `Whole` would give.

    Ranks decide from the same gathered numbers, so they can't disagree.
    """

    needs: tuple[Need, ...] = tuple(Need)

    def __init__(self, ops: Ops, group: Group, *, width: int, vocab: int, sampled: int) -> None:
        self._ops = ops.slices
        self._group = group
        self._width = width
        self._held = min(max(vocab - group.rank * width, 0), width)  # The rest is padding.
        self._sampled = sampled

    def need_of(self, params: SamplingParams) -> Need:
        if MOST_LISTED < params.top_k < self._sampled:
            return Need.TOP_K_FLOOR
        if params.logprobs is None:
            return Need.TOKENS
        has_floor = params.logprobs_mode == "processed" and params.top_p < 1
        return Need.TOP_P_FLOOR if has_floor else Need.SCORES

    def draw(self, draws: Draws, results: Tensor, need: Need) -> None:
        """Two exchanges, and eight more for each floor that it needs."""
        ops = self._ops
        shortlist = ops.shortlist(draws, self._group.all_gather(ops.nominate(draws)))
        if need >= Need.TOP_K_FLOOR:
            k = _setting(draws, Setting.TOP_K)
            self._raise_floor(draws, shortlist, k > MOST_LISTED, k, best=None)
        masses = self._weigh(draws, shortlist.floors, shortlist.best)
        if need >= Need.TOP_P_FLOOR:
            top_p = _setting(draws, Setting.TOP_P).view(torch.float32)
            is_wanted = (top_p < 1) & (_setting(draws, Setting.PROCESSED) != 0)
            self._raise_floor(draws, shortlist, is_wanted, top_p * masses[:, 0], shortlist.best)
        ops.elect(draws, shortlist, masses, results)

    def score(
        self,
        logits: Tensor,
        table: SlotTable,
        slots: Tensor,
        positions: Tensor,
        ks: Tensor,
        results: Tensor,
    ) -> None:
        """Two exchanges: the token's logit, and then the tallies."""
        entries = results.shape[1]
        own_tokens = table.tokens[slots, positions][:, None]
        own = pick(logits, own_tokens.clamp(min=0).long(), self._group)
        tally = self._ops.tally(logits[:, : self._held], own[:, 0], ks, entries)
        tally[..., 0] += self._group.rank * self._width
        tokens, values, counts = self._group.all_gather(tally).unbind(-1)  # [ranks, rows, entries]

        best = values[..., -1:].amax(0)
        log_total = (counts[..., -1:] * (values[..., -1:] - best).exp()).sum(0).log()
        top_tokens, top_values, top_ranks = _largest(
            tokens[..., 1:-1], values[..., 1:-1], counts[..., 1:-1]
        )
        values = torch.cat([own, top_values], dim=1)
        logprobs = torch.where(values <= LOWEST, -torch.inf, values - best - log_total)
        results = results[: len(slots)]
        results[..., 0] = torch.cat([own_tokens, top_tokens], dim=1)
        results[..., 1] = logprobs.view(torch.int32)
        results[..., 2] = torch.cat([counts[..., :1].sum(0), top_ranks], dim=1)

    def _weigh(self, draws: Draws, floors: Tensor, best: Tensor | None) -> Tensor:
        return self._group.all_gather(self._ops.weigh(draws, floors, best)).sum(0)

    def _raise_floor(
        self,
        draws: Draws,
        shortlist: Shortlist,
        is_wanted: Tensor,  # [rows]
        weight: Tensor,  # [rows]
        best: Tensor | None,
    ) -> None:
        """To the highest that leaves at least `weight`, a few of its bits at a time."""
        is_wanted = is_wanted & (_setting(draws, Setting.TEMPERATURE) != 0)
        digits = torch.arange(1 << DIGIT_BITS, device=weight.device)
        # Other rows start beyond infinity, where nothing is weighed.
        order = torch.where(is_wanted, -SIGN, SIGN)[:, None]
        for shift in reversed(range(0, FLOAT_BITS, DIGIT_BITS)):
            floors = _float_at(order.add(digits, alpha=1 << shift))
            is_enough = self._weigh(draws, floors, best)[:, 1:] >= weight[:, None]
            order = order.add(is_enough.sum(1, keepdim=True), alpha=1 << shift)
        floor = shortlist.floors[:, 0]
        floor.copy_(torch.where(is_wanted, floor.maximum(_float_at(order[:, 0])), floor))


def pick(logits: Tensor, tokens: Tensor, group: Group) -> Tensor:
    """The logits of [rows, count] int64 tokens, from whichever rank has them."""
    width = logits.shape[1]
    columns = tokens - group.rank * width
    held = columns.clamp(0, width - 1)
    return group.all_reduce(logits.gather(1, held).masked_fill_(held != columns, 0))


def _setting(draws: Draws, setting: Setting) -> Tensor:
    return draws.table.rows[:, setting].index_select(0, draws.slots)


def _float_at(order: Tensor) -> Tensor:
    """The float32 that is `order` steps from 0, or an infinity."""
    size = order.abs().clamp(max=INFINITY_BITS).int().view(torch.float32)
    return size.copysign(order)


def _largest(tokens: Tensor, values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merge each rank's k largest, [ranks, rows, k], with how many of its logits are as large."""
    k = values.shape[-1]
    # Each adds to its rank's count, so the first of a tie stands also for those that are left out.
    added = (counts - functional.pad(counts, (1, 0))[..., :k]).clamp(min=0)
    tokens, values, added = (each.transpose(0, 1).flatten(1) for each in (tokens, values, added))
    negated, order = (-values).sort(stable=True)
    top = negated[:, :k].contiguous()
    last_tied = torch.searchsorted(negated, top, right=True) - 1
    ranks = added.gather(1, order).cumsum(1).gather(1, last_tied.clamp(min=0))
    return tokens.gather(1, order[:, :k]), -top, ranks
