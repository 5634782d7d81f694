"""Lets a kernel start while the one before it ends (Hopper's programmatic dependent launch).

A decode step is hundreds of kernels of a few microseconds, so the gaps between them count.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from engine.kernels.gpu.card import describe_card

LINE_BITS = tl.constexpr(1024)  # Of the L2 cache.


@cache
def overlapped(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel that calls `await_inputs(OVERLAP)`."""
    if device.type != "cpu" and describe_card(device).capability >= (9, 0):
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program must get here, and may only read weights before it does."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def fetch_ahead(rows, first, WIDTH: tl.constexpr, LINES: tl.constexpr):
    """Start to bring the lines from `first` on into the L2 cache. `rows` is [1, rows] pointers."""
    a_line: tl.constexpr = LINE_BITS // rows.dtype.element_ty.primitive_bitwidth
    lines = rows + tl.minimum(first + tl.arange(0, LINES) * a_line, WIDTH - 1)[:, None]
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1
    )
