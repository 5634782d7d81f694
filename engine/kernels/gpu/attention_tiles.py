"""The tiles of Triton's attention: tuned on an H100, and shrunk to fit other cards."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton

from engine.errors import StartupError
from engine.kernels.attention import AttentionSetup
from engine.kernels.gpu.card import LEAST_DOT, Card, describe_card

SCRATCH_BYTES = 1 << 10  # Of shared memory, for sums across warps.
WIDEST_HEAD = 512
WIDEST_ROWS = 64  # The sums of more such heads would not fit the registers.
# Triton's interpreter runs one program at a time, so it stands in for a small card.
INTERPRETER = Card(capability=(8, 9), processors=8, shared_bytes=99 << 10)


class AttentionTile(NamedTuple):
    rows: int  # Tokens times the query heads of one KV head.
    keys: int  # In one step of the loop.
    warps: int
    stages: int


LATENT_TILES = {  # On an H100, by their rows.
    16: AttentionTile(rows=16, keys=16, warps=2, stages=2),
    32: AttentionTile(rows=32, keys=32, warps=4, stages=2),
    64: AttentionTile(rows=64, keys=64, warps=8, stages=2),
}


# Twice as many of these run at once as of the usual tile for such heads. So all the pieces of a
# middling batch fit one wave, and no thin second wave leaves the card's bandwidth unused.
LIGHT_TILE = AttentionTile(rows=16, keys=32, warps=2, stages=3)
LIGHT_HEAD = 128
LIGHT_BATCHES = range(32, 641)  # Decodes times KV heads.


class MergeTile(NamedTuple):
    heads: int
    pieces: int  # In one step of the loop.
    warps: int


# The fewer the tokens, the more pieces each comes in.
LONE_TOKENS = 8
FEW_TOKENS = 32
LONE_TOKENS_MERGE = MergeTile(heads=1, pieces=64, warps=8)
FEW_TOKENS_MERGE = MergeTile(heads=4, pieces=8, warps=4)
MANY_TOKENS_MERGE = MergeTile(heads=4, pieces=2, warps=1)
WIDEST_MERGE = MergeTile(heads=1, pieces=8, warps=4)  # One such head is work enough for a program.


def attention_card(device: torch.device) -> Card:
    return INTERPRETER if device.type == "cpu" else describe_card(device)


def with_head_groups(setup: AttentionSetup, card: Card) -> AttentionSetup:
    """No tile holds all heads of a large latent model, so groups of them pose as KV heads."""
    if not setup.latent:
        return setup
    most = WIDEST_ROWS if card.is_hopper and setup.dtype.itemsize == 2 else LEAST_DOT
    group = max(size for size in range(1, most + 1) if setup.heads % size == 0)
    return replace(setup, kv_heads=setup.heads // group)


def choose_tiles(
    setup: AttentionSetup, card: Card, *, deterministic: bool
) -> tuple[AttentionTile, AttentionTile]:
    """For decodes and for prefills."""
    least_rows = max(triton.next_power_of_2(setup.heads // setup.kv_heads), LEAST_DOT)
    block = triton.next_power_of_2(setup.value_dim)
    key_bytes = block * setup.dtype.itemsize
    is_widest = block == WIDEST_HEAD and setup.dtype.itemsize == 2 and least_rows <= WIDEST_ROWS
    if card.is_hopper and key_bytes <= 512:
        keys = 128 if setup.fp8_cache and key_bytes <= 256 else 64
        warps = 2 if key_bytes * keys <= 8192 else 4
        decode = AttentionTile(least_rows, keys, warps, stages=2)
        prefill = AttentionTile(max(least_rows, 128), keys=64, warps=8, stages=3)
        if key_bytes <= 256:
            prefill = AttentionTile(max(least_rows, 64), keys=64, warps=4, stages=2)
    elif card.is_hopper and is_widest and setup.latent:
        decode = LATENT_TILES[least_rows]
        prefill = LATENT_TILES[WIDEST_ROWS]
    elif card.is_hopper and is_widest:
        decode = AttentionTile(least_rows, keys=32, warps=4, stages=2)
        prefill = AttentionTile(WIDEST_ROWS, keys=32, warps=8, stages=2)
    else:
        decode = AttentionTile(least_rows, keys=64 if key_bytes <= 128 else 32, warps=4, stages=2)
        prefill = decode._replace(rows=max(least_rows, 64 if key_bytes <= 512 else LEAST_DOT))
        decode = _shrunk(decode, setup, card, least_rows=least_rows)
        prefill = _shrunk(prefill, setup, card, least_rows=least_rows)
    if deterministic:  # Only the same tile gives the same bits.
        rows = max(least_rows, min(prefill.rows, 64))
        decode = prefill = prefill._replace(rows=rows, warps=prefill.warps if is_widest else 4)
    return decode, prefill


def suits_light_tile(setup: AttentionSetup, card: Card) -> bool:
    is_light = setup.head_dim == LIGHT_HEAD and setup.heads // setup.kv_heads <= LIGHT_TILE.rows
    has_16_bits = setup.dtype.itemsize == 2 and not setup.fp8_cache
    return card.is_hopper and is_light and has_16_bits and not setup.latent


def merge_tile(tokens: int, block: int) -> MergeTile:
    if block >= WIDEST_HEAD:
        return WIDEST_MERGE
    if tokens < LONE_TOKENS:
        return LONE_TOKENS_MERGE
    return FEW_TOKENS_MERGE if tokens < FEW_TOKENS else MANY_TOKENS_MERGE


def _shrunk(
    tile: AttentionTile, setup: AttentionSetup, card: Card, *, least_rows: int
) -> AttentionTile:
    """Halves its rows, and then its keys, until it fits the card's shared memory."""
    block = triton.next_power_of_2(setup.value_dim)
    rotated = setup.head_dim - setup.value_dim
    # Triton leaves the tensor cores of older cards unused, and multiplies in float32.
    dtype = setup.dtype if card.capability >= (8, 0) else torch.float32
    while True:
        # The queries, one step's keys and values, and its weights.
        cells = (tile.rows + 2 * tile.keys) * (block + rotated) + tile.rows * tile.keys
        if cells * dtype.itemsize + SCRATCH_BYTES <= card.shared_bytes:
            return tile
        if tile.rows > least_rows:
            tile = tile._replace(rows=tile.rows // 2)
        elif tile.keys > LEAST_DOT:
            tile = tile._replace(keys=tile.keys // 2)
        else:
            raise StartupError(
                f"attention with heads of size {setup.head_dim}, {setup.heads // setup.kv_heads} "
                f"to a KV head, needs more than this card's {card.shared_bytes:,} bytes of shared "
                "memory; use attention_backend 'torch', or a larger card"
            )


def block_for(dim: int) -> int:
    return max(triton.next_power_of_2(dim), LEAST_DOT)
