"""Sampling and scoring, one row at a time.

A row's `position` is that of the token being chosen or scored. `logits` is [2, rows, vocab]: the
model's own, then a changed copy for the rows whose slot is ADJUSTED. `results` is
[rows, 1 + max k, 3] int32, laid out as `SCORE`.
"""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.slot_table import BIAS_IDS, BIAS_VALUES, STOPS, Setting, SlotTable
from engine.protocol.steps import NO_TOKEN


def adjust(
    logits: Tensor,
    table: SlotTable,
    slots: Tensor,
    positions: Tensor,
    mask_rows: Tensor,
    masks: Tensor,
    vocab: int,
    first: int = 0,
) -> None:
    """Apply penalties, then biases, then bans, to the `vocab` tokens from `first` on."""
    held = slice(first, first + vocab)

    def columns(tokens: Tensor) -> Tensor:
        return tokens[(tokens >= held.start) & (tokens < held.stop)] - first

    for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        state = table.rows[slot]
        setting = settings_of(table, slot)
        if not setting[Setting.ADJUSTED]:
            continue
        x = logits[0, row].clone()
        if setting[Setting.PENALISED]:
            history = table.tokens[slot, :position]
            seen = columns(history)
            penalty = setting[Setting.REPETITION]
            x[seen] = torch.where(x > 0, x / penalty, x * penalty)[seen]
            output = columns(history[int(setting[Setting.PROMPT_LENGTH]) :])
            counts = output.bincount(minlength=len(x))
            x -= setting[Setting.FREQUENCY] * counts + setting[Setting.PRESENCE] * (counts > 0)
        biased = state[BIAS_IDS:][: int(setting[Setting.BIAS_COUNT])]
        biases = state[BIAS_VALUES:][: len(biased)].view(torch.float32)
        x[columns(biased)] += biases[(biased >= held.start) & (biased < held.stop)]
        if position < setting[Setting.MIN_LENGTH]:
            x[columns(state[STOPS:][: int(setting[Setting.STOP_COUNT])])] = -torch.inf
        if setting[Setting.GUIDED] and mask_rows[row] >= 0:
            bits = masks[mask_rows[row], :, None] >> torch.arange(32, device=x.device) & 1
            x[:vocab].masked_fill_(bits.flatten()[held] == 0, -torch.inf)
        logits[1, row] = x


def draw(
    logits: Tensor, table: SlotTable, slots: Tensor, positions: Tensor, results: Tensor, vocab: int
) -> None:
    """Write each row's token to `results` and its slot, and its distribution if PROCESSED."""
    for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        setting = settings_of(table, slot)
        x = logits[int(setting[Setting.ADJUSTED]), row, :vocab].clone()
        token = NO_TOKEN
        if x.max().isfinite():
            noise: Tensor | float = 0.0
            if temperature := setting[Setting.TEMPERATURE]:
                x = _filter(x / temperature, setting)
                key = int(setting[Setting.KEY_LOW]), int(setting[Setting.KEY_HIGH])
                noise = torch.from_numpy(gumbel_noise(*key, position, vocab)).to(x.device)
            token = int((x + noise).argmax())
        results[row, 0, 0] = table.tokens[slot, position] = token
        if setting[Setting.PROCESSED]:
            logits[0, row] = -torch.inf
            logits[0, row, :vocab] = x


def score(
    logits: Tensor, table: SlotTable, slots: Tensor, positions: Tensor, ks: Tensor, results: Tensor
) -> None:
    """Score the slot's token and the k best, where k is 0 or more. `logits` is [rows, vocab]."""
    tokens = table.tokens[slots, positions]
    for row, k in enumerate(ks.tolist()):
        if k >= 0:
            x = logits[row]
            ids = torch.cat([tokens[row, None].clamp(min=0), x.topk(k).indices.int()])
            results[row, : 1 + k, 0] = ids
            results[row, : 1 + k, 1] = (x[ids] - x.logsumexp(0)).view(torch.int32)
            results[row, : 1 + k, 2] = (x >= x[ids, None]).sum(-1)
            results[row, 0, 0] = tokens[row]


def gumbel_noise(
    key_low: int, key_high: int, position: int, vocab: int, first_token: int = 0
) -> np.ndarray:
    """Noise that depends on the key, the position and the token alone: no generator has state."""
    first = _mix(np.array([(key_low + position * 0x9E3779B1) % 2**32], np.uint32))
    second = _mix((first ^ np.uint32(key_high % 2**32)) * np.uint32(0x9E3779B1))
    tokens = np.arange(first_token, first_token + vocab, dtype=np.uint32)
    bits = _mix(_mix(tokens + first) ^ second)
    # Small values win, and float32 is finest there, so rare tokens keep their true odds.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2**-32), 1 - 2**-24)
    return -np.log(-np.log1p(-uniform))


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _filter(x: Tensor, setting: list[float]) -> Tensor:
    """Top-k, then top-p, then min-p, as transformers orders them. Tied tokens share their fate."""
    if k := int(setting[Setting.TOP_K]):
        x = x.masked_fill(x < x.topk(k).values[-1], -torch.inf)
    if setting[Setting.TOP_P] < 1:
        ordered = x.sort(descending=True).values
        odds = ordered.double().softmax(0)
        kept = odds.cumsum(0) - odds < setting[Setting.TOP_P]
        x = x.masked_fill(x < ordered[kept][-1], -torch.inf)
    return x.masked_fill((x - x.max()).exp() < setting[Setting.MIN_P], -torch.inf)


def settings_of(table: SlotTable, slot: int) -> list[float]:
    """By `Setting`, with the floats' bits read as floats."""
    row = table.rows[slot, : len(Setting)]
    return row[: Setting.TOP_K].view(torch.float32).tolist() + row[Setting.TOP_K :].tolist()
