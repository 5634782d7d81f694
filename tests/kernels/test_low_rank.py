"""The Triton LoRA kernels against their torch twins."""

import numpy as np
import pytest
import torch

from engine.kernels.low_rank import NO_ROW, TILE, Tiles
from engine.kernels.ops import Ops
from engine.kernels.reference import low_rank as twin
from engine.kernels.staging import Staging
from engine.models.adapted import ByHead, Fused, Seats
from engine.models.parts import Part, Piece

pytest.importorskip("triton")
from engine.kernels.gpu import low_rank

BANDS = [2, 0, 1]  # By seat.
HALF = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)


def fused(inputs, *sizes, names="abcd"):
    pieces = [Piece(name, Part.whole(size)) for name, size in zip(names, sizes, strict=False)]
    return Fused(pieces, Part.whole(inputs))


LAYOUTS = {
    "one module, in three splits": fused(2100, 150),
    "whole tiles": fused(64, 256, 256, 256),
    "a module on both sides of others": fused(72, 40, 4, 100, 40, names="abca"),
    "keys by head": ByHead("a", Part.whole(3), Part(36, slice(0, 12)), 48, is_transposed=True),
    "values by head": ByHead("a", Part.whole(3), Part(36, slice(12, 36)), 48),
}


def tiles_of(seats, device, tokens=None):
    staging = Staging(1 << 16, torch.device(device))
    tiles = Tiles.stage(np.array(seats), tokens or len(seats), (len(BANDS), max(BANDS)), staging)
    staging.upload()
    return tiles


def case(layout, device, dtype, tokens=70):
    """Bands that are not in use hold NaNs."""
    torch.manual_seed(0)
    seats = Seats(len(BANDS), max_rank=32)
    site = seats.add(layout, Ops())
    seats.allocate(torch.device(device), dtype)
    bank = site.bank
    _, _, heads, _, inputs = bank.down.shape
    seats.memory.normal_(std=inputs**-0.5)
    for seat, bands in enumerate(BANDS):
        seats.memory[seat, bands:] = torch.nan
        bank.bands[seat] = bands
    by_token = np.random.default_rng(0).choice([-1, 0, 0, 0, 0, 1, 2], tokens)
    x = torch.randn(tokens, heads, inputs + 8, device=device, dtype=dtype)[..., 8:]
    out = torch.randn(tokens, heads, len(bank.owners), device=device, dtype=dtype)
    return bank, by_token, x, out


def assert_close(ours, theirs):
    bound = 1e-4 if ours.dtype == torch.float32 else 6e-2
    torch.testing.assert_close(ours, theirs, atol=bound, rtol=bound / 3)


@pytest.mark.parametrize("seats", [[0], [-1] * 5, [2, -1, 0, 1] * 3, [0] * 33 + [1] * 33 + [-1, 2]])
def test_every_token_is_in_one_tile_of_its_seat(seats):
    tokens = len(seats) + 3
    rows, by_tile, _ = tiles_of(seats, "cpu", tokens)
    is_real = rows != NO_ROW
    order = rows[is_real].argsort()
    assert rows[is_real][order].tolist() == list(range(tokens))
    assert by_tile[:, None].expand(-1, TILE)[is_real][order].tolist() == [*seats, -1, -1, -1]


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_products_equal_their_twins(kernel_device, layout, dtype):
    bank, by_token, x, out = case(LAYOUTS[layout], kernel_device, dtype)
    tiles = tiles_of(by_token, kernel_device)
    expected = out.clone()
    twin.expand(twin.shrink(x, bank, tiles), bank, tiles, expected)
    assert not torch.equal(out, expected)
    low_rank.expand(low_rank.shrink(x, bank, tiles), bank, tiles, out)
    assert_close(out, expected)
    assert not tiles.counters.any()


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("layout", "kind", "limit"),
    [(fused(64, 256, 256), "silu", None), (fused(64, 150, 150), "clamped", 1.0),
     (fused(64, 300), "gelu_tanh", None)],
)  # fmt: skip
def test_the_gated_expansion_equals_its_twin(kernel_device, layout, kind, limit, dtype):
    bank, by_token, x, out = case(layout, kernel_device, dtype)
    tiles = tiles_of(by_token, kernel_device)
    arguments = twin.shrink(x, bank, tiles), bank, tiles, out[:, 0], kind, limit
    assert_close(low_rank.expand_gated(*arguments), twin.expand_gated(*arguments))


@pytest.mark.gpu
def test_a_tokens_bits_depend_neither_on_the_batch_nor_on_which_split_ends_last():
    bank, by_token, x, out = case(fused(14336, 4096), "cuda", torch.bfloat16, tokens=3000)

    def run(rows):
        tiles = tiles_of(by_token[rows], "cuda")
        result = out[rows].clone()
        low_rank.expand(low_rank.shrink(x[rows], bank, tiles), bank, tiles, result)
        return result

    whole = run(slice(None))
    for rows in [slice(None), slice(5, 6), slice(7, 600)] * 30:
        assert torch.equal(run(rows), whole[rows])
