"""Sampling and scoring on a slice of the vocabulary, one row at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.kernels.reference.sampling import gumbel_noise, settings_of
from engine.kernels.slices import BALLOT, MOST_LISTED, PLACES, Draws, Shortlist
from engine.kernels.slot_table import Setting
from engine.protocol.steps import NO_TOKEN

LOWEST = -3e38  # In a tally it stands for minus infinity, which marks what is absent.
SPOILED = torch.tensor([[torch.inf], [torch.inf], [NO_TOKEN]])  # It outscores every token.


def nominate(draws: Draws) -> Tensor:
    """Empty places hold minus infinity."""
    ballots = draws.logits.new_full((len(draws.slots), BALLOT), -torch.inf)
    tokens = torch.arange(draws.first, draws.first + draws.columns, device=ballots.device)
    for row, x, setting in _rows(draws):
        scores = x
        if temperature := setting[Setting.TEMPERATURE]:
            key = int(setting[Setting.KEY_LOW]), int(setting[Setting.KEY_HIGH])
            noise = gumbel_noise(*key, int(draws.positions[row]), draws.columns, draws.first)
            scores = x / temperature + torch.from_numpy(noise).to(x.device)
        is_sound = (x < torch.inf).all()
        found = _contenders(torch.stack([x, scores, tokens]), setting) if is_sound else SPOILED
        ballots[row, : 3 * PLACES].view(3, PLACES)[:, : found.shape[1]] = found
        if (k := int(setting[Setting.TOP_K])) <= MOST_LISTED:
            largest = x.topk(min(k, len(x))).values
            ballots[row, 3 * PLACES :][: len(largest)] = largest
    return ballots


def shortlist(draws: Draws, ballots: Tensor) -> Shortlist:
    floors = ballots.new_full((len(draws.slots), PLACES), torch.inf)
    floors[:, 0] = -torch.inf
    tokens = torch.full_like(floors, NO_TOKEN, dtype=torch.int32)
    best = torch.full_like(floors[:, 0], -torch.inf)
    for row, _, setting in _rows(draws):
        entries = torch.cat(ballots[:, row, : 3 * PLACES].unflatten(1, (3, PLACES)).unbind(), dim=1)
        values, _, ids = _contenders(entries, setting).to(ballots.device)
        if len(values):
            floors[row, 1 : 1 + len(values)] = values.nextafter(values.new_tensor(torch.inf))
            tokens[row, 1 : 1 + len(values)] = ids
            best[row] = values[-1]
        if 0 < (k := int(setting[Setting.TOP_K])) <= MOST_LISTED and setting[Setting.TEMPERATURE]:
            floors[row, 0] = ballots[:, row, 3 * PLACES :].flatten().topk(k).values[-1]
    return Shortlist(floors, tokens, best)


def weigh(draws: Draws, floors: Tensor, best: Tensor | None) -> Tensor:
    """Only top-p needs masses, so other rows get zeros."""
    weights = torch.zeros_like(floors)
    for row, x, setting in _rows(draws):
        temperature = setting[Setting.TEMPERATURE]
        if best is None:
            each = (x > LOWEST).double()
        elif temperature and setting[Setting.TOP_P] < 1:
            each = ((x - best[row]) / temperature).exp().double()
        else:
            continue
        is_used = floors[row] < torch.inf
        weights[row, is_used] = ((x >= floors[row, is_used, None]).double() @ each).float()
    return weights


def elect(draws: Draws, shortlist: Shortlist, masses: Tensor, results: Tensor) -> None:
    """`masses` are the whole row's. A PROCESSED row's distribution replaces its own logits."""
    for row, x, setting in _rows(draws):
        floors = shortlist.floors[row]
        floor = floors[0]
        temperature = setting[Setting.TEMPERATURE]
        if temperature:
            least = temperature * floor.new_tensor(setting[Setting.MIN_P]).log()
            floor = floor.fmax(shortlist.best[row] + least)
        is_kept = (floors > floor) & (floors < torch.inf)
        if temperature and setting[Setting.TOP_P] < 1:
            is_kept &= masses[row] < setting[Setting.TOP_P] * masses[row, 0]
        token = shortlist.tokens[row, is_kept.int().argmax()]  # Place 0 has NO_TOKEN.
        results[row, 0, 0] = draws.table.tokens[draws.slots[row], draws.positions[row]] = token
        if setting[Setting.PROCESSED]:
            kept = x.masked_fill(x < floor, -torch.inf) / (temperature or 1)
            draws.logits[0, row] = -torch.inf
            draws.logits[0, row, : draws.columns] = kept


def tally(logits: Tensor, own: Tensor, ks: Tensor, entries: int) -> Tensor:
    """An entry is a column, its logit, and how many of the slice's logits are as large.

    The first is for the logit `own`, and the next k for the largest. The last has the largest logit
    and the mass relative to that instead. Rows with a k below 0 are left undefined.
    """
    tallies = logits.new_zeros(len(logits), entries + 1, 3)
    tallies[..., 1] = -torch.inf
    for row, k in enumerate(ks.tolist()):
        if k >= 0:
            x = logits[row].clamp(min=LOWEST)
            largest = x.topk(min(k, len(x)))
            values = torch.cat([own[row, None].clamp(min=LOWEST), largest.values])
            tallies[row, 1 : len(values), 0] = largest.indices
            tallies[row, : len(values), 1] = values
            tallies[row, : len(values), 2] = (x >= values[:, None]).sum(1)
            tallies[row, -1, 1] = best = x.max() if len(x) else LOWEST
            tallies[row, -1, 2] = (x - best).exp().sum()
    return tallies


def _rows(draws: Draws) -> Iterator[tuple[int, Tensor, list[float]]]:
    for row, slot in enumerate(draws.slots.tolist()):
        setting = settings_of(draws.table, slot)
        yield row, draws.logits[int(setting[Setting.ADJUSTED]), row, : draws.columns], setting


def _contenders(entries: Tensor, setting: list[float]) -> Tensor:
    """Of [3, count] logits, scores and tokens. With no filter, only the first can win."""
    is_filtered = setting[Setting.TOP_K] or setting[Setting.TOP_P] < 1 or setting[Setting.MIN_P]
    found = entries[:, :0]
    entries = entries[:, entries[0] > LOWEST]
    while entries.shape[1] and (is_filtered or not found.shape[1]):
        if found.shape[1] == PLACES - 1:
            return SPOILED
        tied = entries[:, entries[1] == entries[1].max()]
        winner = tied[:, tied[0].argmax()]
        found = torch.cat([found, winner[:, None]], dim=1)
        entries = entries[:, entries[0] > winner[0]]
    return found
