"""The Triton and FlashInfer back ends against the torch reference, on padded and exact shapes."""

import numpy as np
import pytest
import torch

from engine.kernels.attention import AttentionSetup, Learned
from engine.kernels.reference.attention import TorchAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging
from engine.protocol.spec import BlockPattern
from engine.protocol.steps import Step
from engine.runtime import sharing
from engine.runtime.layout import lay_out
from engine.runtime.shapes import Shapes

PAGE, SLOTS, LENGTH = 16, 16, 640
# (start, count) for each row.
DECODES = [(600, 1), (0, 1), (15, 1), (16, 1), (90, 3)]
MIXED = [(0, 40), *DECODES, (130, 70)]


def attend(
    kind, rows, device, *, padded, shared=0, heads=(6, 2, 64), cap=None, window=None,
    fp8=False, first_page=0, gap=0, blind=False, **unusual,
):  # fmt: skip
    """The cache is the second group's. It begins at `first_page`, with `gap` between its pages."""
    on_gpu = device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    shapes = Shapes(SLOTS, 256, graphs=padded, shares=True)
    spec = AttentionSetup(
        heads=heads[0], kv_heads=heads[1], head_dim=heads[2], scale=0.2, cap=cap, window=window,
        dtype=dtype, fp8_cache=fp8, max_tokens=256, max_decodes=shapes.max_decodes,
        max_prefills=SLOTS, **unusual,
    )  # fmt: skip
    table, per_slot = SlotTable(SLOTS, LENGTH, PAGE, torch.device(device), groups=2), LENGTH // PAGE
    pages = np.random.default_rng(0).permutation((SLOTS + 1) * per_slot).reshape(SLOTS + 1, -1)
    pages[1:5, :shared], pages[6:10, :shared] = pages[0, :shared], pages[5, :shared]
    blank = first_page + pages.size
    pages += first_page
    table.pages[1][:, :per_slot] = torch.from_numpy(pages)
    finder = sharing.Sharing(pages, PAGE)
    starts, counts = np.array(rows).T
    layout, _ = lay_out(Step(np.arange(len(rows)), starts, counts, None, None), shapes, finder)
    assert layout.shape.shares == bool(shared)

    torch.manual_seed(0)
    page = torch.Size([PAGE, heads[1], heads[2] // 2 if spec.latent else heads[2]])
    kept = torch.float8_e4m3fn if fp8 else dtype
    pool = torch.zeros(2, blank + 1, page.numel() + gap, dtype=kept, device=device)
    cache = pool[..., : page.numel()].unflatten(-1, page)
    cache[:, first_page:blank] = torch.randn(2, pages.size, *page, device=device).to(kept)
    if window:  # What lies behind it is freed, and may hold anything.
        for slot, (start, _) in enumerate(rows):
            behind = max(start + 1 - window, 0) // PAGE
            cache[:, pages[slot, :behind]] = torch.nan
            table.pages[1][slot, :behind] = blank
    qkv = torch.randn(layout.shape.tokens, heads[0] + 2, heads[2], device=device).to(dtype)
    scales = 0.5 + torch.rand(2, heads[1], device=device) / 2 if fp8 and not spec.latent else None
    sinks = 3 + torch.randn(heads[0], device=device) if spec.has_sinks else None
    outputs = []
    for attention in (_build(kind, spec, table), TorchAttention(spec, table)):
        staging = Staging(1 << 16, torch.device(device))
        attention.plan(layout, staging)
        staging.upload()
        if blind and not outputs:
            known = torch.tensor(np.array([layout.slots, layout.positions]), dtype=torch.int32)
            attention.plan_on_device(*(column.to(device).clone() for column in known))
        attention.prepare()
        outputs.append(
            attention.run(1, cache, qkv[:, : heads[0]], Learned(scales, sinks))[
                : len(layout.slots)
            ].cpu()
        )
    assert outputs[1].abs().max() > 0.2
    if fp8 and not on_gpu:  # Triton multiplies in float16 then.
        return torch.testing.assert_close(*outputs, atol=4e-3, rtol=0)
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


@pytest.mark.gpu
@pytest.mark.parametrize("how", [{}, {"window": 37, "cap": 2.0}, {"blind": True}], ids=str)
def test_the_light_tile_equals_the_reference(kernel_device, how, monkeypatch):
    triton = pytest.importorskip("engine.kernels.gpu.triton_attention")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("is tuned for Hopper")
    tiles, launch = [], triton.Launch
    monkeypatch.setattr(triton, "Launch", lambda *a, **k: tiles.append(a[0]) or launch(*a, **k))
    attend("triton", DECODES, kernel_device, padded=False, heads=(32, 8, 128), **how)
    assert set(tiles) == {triton.LIGHT_TILE}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_long_prefills_are_read_from_a_copy_in_a_row(kernel_device, size, monkeypatch):
    flashinfer = pytest.importorskip("engine.kernels.gpu.flashinfer_attention")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs fa3")
    copies, unpage = [], flashinfer.unpage
    monkeypatch.setattr(flashinfer, "unpage", lambda *given: copies.append(unpage(*given)))
    monkeypatch.setattr(flashinfer, "LEAST_READERS", 1)
    attend("auto", MIXED, kernel_device, padded=False, heads=(6, 2, size), gap=PAGE * size)
    assert len(copies) == 1


@pytest.mark.parametrize("kind", ["triton", "deterministic", *FLASHINFER])
def test_cap_and_window_are_applied(kernel_device, kind):
    attend(kind, MIXED, kernel_device, padded=True, heads=(2, 1, 128), cap=2.0, window=50)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["triton", "flashinfer"])
@pytest.mark.parametrize("window", [None, 200])
def test_a_cap_is_applied_at_head_size_256(kernel_device, kind, window):
    attend(kind, MIXED, kernel_device, padded=True, heads=(4, 2, 256), cap=2.0, window=window)


@pytest.mark.parametrize("kind", ["triton", *FLASHINFER])
@pytest.mark.parametrize("size", [64, 128])
def test_a_window_reads_no_freed_page_and_pages_may_lie_apart(kernel_device, kind, size):
    attend(kind, MIXED, kernel_device, padded=True, heads=(2, 1, size), window=37, gap=PAGE * size)


@pytest.mark.parametrize("size", [64, 128])
def test_triton_reads_an_fp8_cache(kernel_device, size):
    attend("triton", MIXED, kernel_device, padded=True, heads=(4, 2, size), fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["triton", "flashinfer", "auto"])
def test_pages_past_two_to_the_31_elements_are_read(kernel_device, kind):
    first_page = 2**31 // (PAGE * 2 * 64)
    attend(kind, MIXED, kernel_device, padded=True, first_page=first_page)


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


UNUSUAL = {
    "sinks": {"has_sinks": True},
    "sinks in a window": {"has_sinks": True, "window": 37},
    "blocks": {"pattern": BlockPattern(24, 2, 8, 1), "first_head": 6},
    "blocks with heads far apart": {"pattern": BlockPattern(64, 1, 16, 2)},
    "blocks alike for all heads": {"pattern": BlockPattern(16, 3, 4, 0)},
    "latent": {"heads": (3, 1, 56), "latent": 48},
    "latent in groups of heads": {"heads": (20, 1, 80), "latent": 64},
    "latent in FP8": {"heads": (2, 1, 80), "latent": 64, "fp8": True},
}
AT_FULL_SIZE = {
    "gemma4": {"heads": (16, 2, 512)},
    "gemma4 in FP8": {"heads": (16, 2, 512), "fp8": True},
    "latent in FP8": {"heads": (16, 1, 576), "latent": 512, "fp8": True},
    **{f"latent {n}": {"heads": (n, 1, 576), "latent": 512} for n in (16, 20, 128)},
}
SHARING = [(330 + 7 * row, 1) for row in range(4)]


@pytest.mark.parametrize("name", UNUSUAL)
def test_sinks_blocks_and_latents_hold_in_every_piece(kernel_device, name, monkeypatch):
    """A sink counts once however a decode is cut, and a head may see nothing of a piece."""
    monkeypatch.setattr(sharing, "LEAST_SAVING", 1)
    shared = 0 if "window" in name else 20
    rows = [*SHARING, (320, 1), (600, 1), (0, 1), (100, 20)]
    attend("triton", rows, kernel_device, padded=False, shared=shared, **UNUSUAL[name])


@pytest.mark.parametrize("name", ["sinks in a window", "latent"])
@pytest.mark.parametrize("kind", ["triton", "deterministic"])
def test_decodes_that_the_device_plans_equal_the_reference(kernel_device, kind, name):
    rows = [(0, 1), (70, 1), (600, 1)]
    attend(kind, rows, kernel_device, padded=False, blind=True, **UNUSUAL[name])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["triton", "deterministic"])
@pytest.mark.parametrize("name", AT_FULL_SIZE)
def test_the_widest_heads_equal_the_reference(kernel_device, kind, name):
    attend(kind, MIXED, kernel_device, padded=True, **AT_FULL_SIZE[name])


@pytest.mark.parametrize("page", [5, 40])
def test_triton_takes_any_page_size(kernel_device, page, monkeypatch):
    monkeypatch.setitem(globals(), "PAGE", page)
    attend("triton", MIXED, kernel_device, padded=False, heads=(2, 1, 64))
