"""Sparse attention on Triton against its torch twin, in a pool whose unused places hold NaN."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.kernels.attention import AttentionSetup, Learned
from engine.kernels.packed import FP8
from engine.kernels.reference.sparse_attention import TorchSparseAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.sparse_attention import IndexerInputs
from engine.kernels.staging import Staging
from engine.models.rope import rope_table
from engine.protocol.spec import IndexerSpec, Rope
from engine.protocol.steps import Step
from engine.runtime.layout import lay_out
from engine.runtime.shapes import Shapes

pytest.importorskip("triton")
from engine.kernels.gpu import triton_sparse_attention
from engine.kernels.gpu.triton_sparse_attention import TritonSparseAttention

SMALL = IndexerSpec(heads=3, head_dim=24, bundle=4, kept=17)  # Position 71 is the first to choose.
REAL = IndexerSpec(heads=4, head_dim=128, bundle=4, kept=512)
# (start, count) for each row.
DECODES = [(299, 1), (3, 1), (70, 2)]
MIXED = [(64, 14), *DECODES, (150, 11)]


class Batch:
    """Random caches up to each row's start, and one step's inputs."""

    def __init__(
        self, rows, device, spec=SMALL, *, heads=(2, 1, 32), page=16, padded=False, fp8=False
    ):
        self.device = device = torch.device(device)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        starts, counts = np.array(rows).T
        length = int((starts + counts).max())
        shapes = Shapes(8, 512, graphs=padded, shares=False)
        self.setup = AttentionSetup(
            heads=heads[0], kv_heads=heads[1], head_dim=heads[2], scale=heads[2] ** -0.5, cap=None,
            window=None, indexer=spec, dtype=dtype, fp8_cache=fp8, max_tokens=512,
            max_decodes=shapes.max_decodes, max_prefills=8,
        )  # fmt: skip
        self.layout, _ = lay_out(
            Step(np.arange(len(rows)), starts, counts, None, None), shapes, None
        )
        self.table = SlotTable(len(rows), length, page, device, groups=2)
        each = length // page + 1
        torch.manual_seed(0)
        pages = 1 + torch.randperm(len(rows) * each, device=device).view(len(rows), each)
        self.table.pages[1][:-1, :each] = pages

        def filled(ends, *shape):
            pool = torch.randn(2, pages.numel() + 1, page, *shape, device=device)
            for own, end in zip(pages, ends, strict=True):
                unused = torch.arange(int(end), each * page, device=device)
                pool[:, own[unused // page], unused % page] = torch.nan
            return pool

        self.index = filled(starts, spec.head_dim // 2).to(dtype)
        self.cache = filled(starts + counts, *heads[1:]).to(FP8 if fp8 else dtype)
        self.scales = 0.5 + torch.rand(2, heads[1], device=device) / 2 if fp8 else None
        tokens = self.layout.shape.tokens
        self.live = live = len(self.layout.slots)
        positions, locations = torch.zeros(2, tokens, dtype=torch.int32, device=device)
        positions[:live] = torch.from_numpy(self.layout.positions)
        own = positions[:live]
        locations[:live] = (
            pages[torch.from_numpy(self.layout.slots), own // page] * page + own % page
        )
        self.chooses = positions >= spec.dense_length
        # A few keys then take most of the weight, so that a wrong one shows.
        queries = 3 * torch.randn(tokens, heads[0] + 2, heads[2], device=device)
        self.queries = queries.to(dtype)[:, :-2]
        projected = torch.randn(tokens, (spec.heads + 1) * spec.head_dim + 16, device=device)
        norms = (torch.randn(2, spec.head_dim, device=device) / 4).to(dtype)
        rope = rope_table(Rope(dim=8, theta=1e4), length, device)
        self.inputs = IndexerInputs(projected.to(dtype), locations, rope, positions, *norms, 1e-6)

    def planned(self, kind, **options):
        backend = kind(self.setup, self.table, **options)
        staging = Staging(1 << 16, self.device)
        backend.plan(self.layout, staging)
        staging.upload()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return backend

    def select(self, backend):
        """The choice, and the index and the projections as the back end leaves them."""
        index, projected = self.index.clone(), self.inputs.projected.clone()
        return backend.select(1, index, self.inputs._replace(projected=projected)), index, projected

    def attend(self, backend, chosen):
        return backend.run(1, self.cache, self.queries, Learned(self.scales), chosen)[
            : self.live
        ].float()


def check(batch, **options):
    ours, twin = (
        batch.planned(TritonSparseAttention, **options),
        batch.planned(TorchSparseAttention),
    )
    chosen, index, projected = batch.select(ours)
    expected, expected_index, _ = batch.select(twin)
    tolerance = 1e-5 if index.dtype == torch.float32 else 4e-2
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(index[:, 1:], expected_index[:, 1:], equal_nan=True, **close)
    if index.dtype == torch.float32:
        assert torch.equal(chosen[batch.chooses], expected[batch.chooses])
    else:  # Rounding decides near ties.
        check_choices_are_the_best(batch, chosen, index, projected)
        pairs = zip(chosen[batch.chooses], expected[batch.chooses], strict=True)
        assert torch.stack([torch.isin(*pair) for pair in pairs]).float().mean() > 0.9
    expected[batch.chooses] = chosen[batch.chooses]
    torch.testing.assert_close(batch.attend(ours, chosen), batch.attend(twin, expected), **close)


def check_choices_are_the_best(batch, chosen, index, projected):
    """By the queries and keys that the kernels themselves have rounded."""
    spec, page = batch.setup.indexer, batch.table.page_size
    for token in batch.chooses.nonzero()[:, 0].tolist():
        slot, position = int(batch.layout.slots[token]), int(batch.layout.positions[token])
        lasts = torch.arange(spec.bundle - 1, position + 1, spec.bundle, device=batch.device)
        halves = index[:, batch.table.pages[1][slot, lasts // page], lasts % page]
        queries = projected[token, : spec.heads * spec.head_dim].view(spec.heads, -1)
        scores = (queries.double() @ torch.cat(halves.unbind(), 1).double().T).relu().sum(0)
        assert (chosen[token].diff() > 0).all()
        assert chosen[token, -1] == len(lasts)
        assert scores[chosen[token, :-1]].min() >= scores.topk(spec.kept).values[-1] - 1e-3


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (DECODES, {"padded": True}),
        (MIXED, {"padded": True, "page": 5, "spec": replace(SMALL, bundle=3, kept=23)}),
    ],
)
def test_choices_and_results_equal_the_twins(kernel_device, rows, settings):
    check(Batch(rows, kernel_device, **settings))


def test_scores_are_held_for_a_few_tokens_at_a_time(kernel_device, monkeypatch):
    monkeypatch.setattr(triton_sparse_attention, "PICKED_AT_ONCE", 32)
    monkeypatch.setattr(triton_sparse_attention, "SCORES_BYTES", 5 * 64 * 4)
    check(Batch([(200, 12)], kernel_device), deterministic=True)


def test_the_scores_of_the_longest_context_stay_within_their_bound():
    setup = replace(Batch(DECODES, "cpu").setup, indexer=REAL, max_tokens=16384)
    backend = TritonSparseAttention(setup, SlotTable(1, 262144, 16, torch.device("cpu")))
    assert backend._scores.shape == (1024, 65536)


def test_the_earliest_of_equal_scores_win(kernel_device):
    batch = Batch([(299, 1), (200, 1)], kernel_device)
    batch.index[:] = 0  # All scores tie, but for those of the few keys that are put back.
    pages = batch.table.pages[1][:2, 9:11].flatten()
    batch.index[:, pages] = torch.randn_like(batch.index[:, pages])
    for kind in TritonSparseAttention, TorchSparseAttention:
        chosen, *_ = batch.select(batch.planned(kind))
        for row in chosen[:, :-1].tolist():
            tied = [bundle for bundle in row if bundle < 36]
            assert 8 <= len(tied) < SMALL.kept
            assert tied == list(range(len(tied)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "spec", "fp8"),
    [
        ([(2040, 200), (70_001, 1), (5, 1), (9000, 3), (0, 40)], REAL, False),
        ([(262_000, 1), (2051, 1)], REAL, False),
        ([(5000, 1), (2049, 3)], replace(REAL, heads=16, head_dim=256), True),
    ],
)
def test_published_sizes_equal_the_twin(rows, spec, fp8):
    check(Batch(rows, "cuda", spec, heads=(24, 2, 256), padded=True, fp8=fp8))
