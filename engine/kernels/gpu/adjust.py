"""Penalties, biases and grammar masks, applied to a copy of the rows that have any."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import slot_table
from engine.kernels.slot_table import Setting, SlotTable

BLOCK = tl.constexpr(4096)
FEW = tl.constexpr(1024)  # Tokens or biases at once. It must cover all of a slot's stop ids.
REPETITION = tl.constexpr(Setting.REPETITION.value)
FREQUENCY = tl.constexpr(Setting.FREQUENCY.value)
PRESENCE = tl.constexpr(Setting.PRESENCE.value)
PROMPT_LENGTH = tl.constexpr(Setting.PROMPT_LENGTH.value)
MIN_LENGTH = tl.constexpr(Setting.MIN_LENGTH.value)
STOP_COUNT = tl.constexpr(Setting.STOP_COUNT.value)
BIAS_COUNT = tl.constexpr(Setting.BIAS_COUNT.value)
PENALISED = tl.constexpr(Setting.PENALISED.value)
GUIDED = tl.constexpr(Setting.GUIDED.value)
ADJUSTED = tl.constexpr(Setting.ADJUSTED.value)
STOPS = tl.constexpr(slot_table.STOPS)
BIAS_IDS = tl.constexpr(slot_table.BIAS_IDS)
BIAS_VALUES = tl.constexpr(slot_table.BIAS_VALUES)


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
    _adjust[(len(slots),)](
        logits[0], logits[1], logits.stride(1), table.rows, table.tokens, table.width,
        slots, positions, mask_rows, masks, masks.shape[1], vocab, first, num_warps=16,
    )  # fmt: skip


@triton.jit
def load_float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _adjust(
    raw_ptr, out_ptr, stride, rows_ptr, history_ptr, width, slots_ptr, positions_ptr,
    mask_rows_ptr, masks_ptr, WORDS: tl.constexpr, VOCAB: tl.constexpr, FIRST: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    state_ptr = rows_ptr + slot * width
    if tl.load(state_ptr + ADJUSTED) == 0:
        return
    raw_ptr += row * stride
    out_ptr += row * stride
    position = tl.load(positions_ptr + row)
    penalised = tl.load(state_ptr + PENALISED) != 0
    if penalised:
        prompt_length = tl.load(state_ptr + PROMPT_LENGTH)
        _count_tokens(out_ptr, history_ptr + slot * width, prompt_length, position, VOCAB, FIRST)
    repetition = load_float(state_ptr + REPETITION)
    frequency = load_float(state_ptr + FREQUENCY)
    presence = load_float(state_ptr + PRESENCE)
    mask_row = tl.where(tl.load(state_ptr + GUIDED) != 0, tl.load(mask_rows_ptr + row), -1)
    masks_ptr += mask_row * WORDS
    for start in range(0, VOCAB, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(raw_ptr + at, at < VOCAB, 0.0)
        if penalised:
            seen = tl.load(out_ptr + at, at < VOCAB, 0.0, cache_modifier=".cg")
            x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
            x -= frequency * tl.floor(seen) + tl.where(seen >= 1, presence, 0.0)
        word = tl.load(masks_ptr + (FIRST + at) // 32, at < tl.where(mask_row >= 0, VOCAB, 0), -1)
        is_allowed = (word >> (FIRST + at) % 32) & 1 != 0
        tl.store(out_ptr + at, tl.where(is_allowed, x, -float("inf")), at < VOCAB)

    tl.debug_barrier()
    biases = tl.load(state_ptr + BIAS_COUNT)
    for start in range(0, biases, FEW):
        few = start + tl.arange(0, FEW)
        bias = tl.load(state_ptr + BIAS_VALUES + few, few < biases).to(tl.float32, bitcast=True)
        biased = tl.load(state_ptr + BIAS_IDS + few, few < biases, -1) - FIRST
        tl.atomic_add(out_ptr + biased, bias, (biased >= 0) & (biased < VOCAB))
    tl.debug_barrier()
    if position < tl.load(state_ptr + MIN_LENGTH):
        is_stop = tl.arange(0, FEW) < tl.load(state_ptr + STOP_COUNT)
        stops = tl.load(state_ptr + STOPS + tl.arange(0, FEW), is_stop, -1) - FIRST
        tl.store(out_ptr + stops, -float("inf"), (stops >= 0) & (stops < VOCAB))


@triton.jit
def _count_tokens(
    counts_ptr, history_ptr, prompt_length, length, VOCAB: tl.constexpr, FIRST: tl.constexpr
):
    """Count from the tokens themselves, so that no state can go stale: the prompt adds a half."""
    for start in range(0, VOCAB, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(counts_ptr + at, 0.0, at < VOCAB)
    tl.debug_barrier()
    for start in range(0, prompt_length, FEW):
        few = start + tl.arange(0, FEW)
        column = tl.load(history_ptr + few, few < prompt_length, -1) - FIRST
        tl.store(counts_ptr + column, 0.5, (column >= 0) & (column < VOCAB))
    tl.debug_barrier()
    for start in range(prompt_length, length, FEW):
        few = start + tl.arange(0, FEW)
        column = tl.load(history_ptr + few, few < length, -1) - FIRST
        tl.atomic_add(counts_ptr + column, 1.0, (column >= 0) & (column < VOCAB))
    tl.debug_barrier()
