"""The Triton and FlashInfer back ends against the torch reference, on padded and exact shapes."""

import numpy as np
import pytest
import torch

from engine.kernels.attention import AttentionSpec
from engine.kernels.reference.attention import TorchAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging
from engine.protocol.steps import Step
from engine.runtime import sharing
from engine.runtime.layout import lay_out
from engine.runtime.shapes import Shapes

PAGE, SLOTS, LENGTH = 16, 16, 640
# (start, count) for each row.
DECODES = [(600, 1), (0, 1), (15, 1), (16, 1), (90, 3)]
MIXED = [(0, 40), *DECODES, (130, 70)]


def attend(kind, rows, device, *, padded, shared=0, heads=(6, 2, 64), cap=None, window=None):
    on_gpu = device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    shapes = Shapes(SLOTS, 256, padded, True)
    spec = AttentionSpec(
        heads=heads[0], kv_heads=heads[1], head_dim=heads[2], scale=0.2, cap=cap, windows=(window,),
        dtype=dtype, max_tokens=256, max_decodes=shapes.max_decodes, max_prefills=SLOTS,
    )  # fmt: skip
    table, per_slot = SlotTable(SLOTS, LENGTH, PAGE, torch.device(device)), LENGTH // PAGE
    pages = np.random.default_rng(0).permutation((SLOTS + 1) * per_slot).reshape(SLOTS + 1, -1)
    pages[1:5, :shared], pages[6:10, :shared] = pages[0, :shared], pages[5, :shared]
    table.pages[:, :per_slot] = torch.from_numpy(pages)
    finder = sharing.Sharing(pages, PAGE)
    starts, counts = np.array(rows).T
    layout, _ = lay_out(Step(np.arange(len(rows)), starts, counts, None, None), shapes, finder)
    assert layout.shape.shares == bool(shared)

    torch.manual_seed(0)
    cache = torch.randn(2, pages.size, PAGE, *heads[1:], device=device).to(dtype)
    qkv = torch.randn(layout.shape.tokens, heads[0] + 2, heads[2], device=device).to(dtype)
    outputs = []
    for attention in (_build(kind, spec, table), TorchAttention(spec, table)):
        staging = Staging(1 << 16, torch.device(device))
        attention.plan(layout, staging)
        staging.upload()
        attention.prepare()
        outputs.append(attention.run(0, qkv[:, : heads[0]], cache)[: len(layout.slots)].cpu())
    torch.testing.assert_close(*outputs, atol=0.03 if on_gpu else 2e-5, rtol=0.01 if on_gpu else 0)


def _build(kind, spec, table):
    from engine.kernels.gpu.triton_attention import TritonAttention

    triton = TritonAttention(spec, table, deterministic=kind == "deterministic")
    if kind not in ("flashinfer", "auto"):
        return triton
    pytest.importorskip("flashinfer")
    from engine.kernels.gpu.flashinfer_attention import FlashInferAttention

    return FlashInferAttention(spec, table, triton, decodes=kind == "flashinfer")


FLASHINFER = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("flashinfer", "auto")]


@pytest.mark.parametrize("kind", ["triton", *FLASHINFER])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("rows", [DECODES, MIXED, [(3, 20)]], ids=["decodes", "mixed", "prefill"])
def test_a_back_end_equals_the_reference(kernel_device, kind, rows, padded):
    attend(kind, rows, kernel_device, padded=padded)


@pytest.mark.parametrize("kind", ["triton", "deterministic", *FLASHINFER])
def test_cap_and_window_are_applied(kernel_device, kind):
    attend(kind, MIXED, kernel_device, padded=True, heads=(2, 1, 128), cap=2.0, window=50)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["triton", "flashinfer"])
@pytest.mark.parametrize("window", [None, 200])
def test_head_size_256_with_a_cap(kernel_device, kind, window):
    attend(kind, MIXED, kernel_device, padded=True, heads=(4, 2, 256), cap=2.0, window=window)


@pytest.mark.parametrize("size", [80, 96])
def test_triton_takes_any_head_size(kernel_device, size):
    attend("triton", MIXED, kernel_device, padded=False, heads=(1, 1, size))


@pytest.mark.parametrize("kind", ["triton", *FLASHINFER])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("prefills", [[], [(20, 40)]], ids=["decodes", "mixed"])
def test_shared_prefixes_are_read_once_with_the_same_result(
    kernel_device, kind, padded, prefills, monkeypatch
):
    monkeypatch.setattr(sharing, "LEAST_SAVING", 1)
    rows = [(330 + 7 * row, 1 + (row == 2)) for row in range(11)]
    attend(kind, rows + prefills, kernel_device, padded=padded, shared=20)
