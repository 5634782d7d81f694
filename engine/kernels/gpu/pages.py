"""Copies whole pages between the KV pool and pinned host memory, which it reaches in place.

A page lies in every plane of the pool, so a copy engine would need a call for each page or a buffer
in between. A few programs fill the bus, and leave the other multiprocessors to the step.
"""

import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 2  # On an H100, more gain little on the bus and take more from the step.
WARPS = 32
BLOCK = 16384


def copy_pages(pool: Tensor, host: Tensor, pairs: Tensor, *, to_host: bool) -> None:
    planes, _, words = pool.shape
    _copy_pages[(PROGRAMS,)](
        pool, pool.stride(0), host, pairs, len(pairs),
        PLANES=planes, WORDS=words, TO_HOST=to_host, BLOCK=BLOCK, num_warps=WARPS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _copy_pages(
    pool_ptr, plane_stride, host_ptr, pairs_ptr, count,
    PLANES: tl.constexpr, WORDS: tl.constexpr, TO_HOST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for pair in range(tl.program_id(0), count, tl.num_programs(0)):
        page_ptr = pool_ptr + tl.load(pairs_ptr + 2 * pair).to(tl.int64) * WORDS
        host_page_ptr = host_ptr + tl.load(pairs_ptr + 2 * pair + 1).to(tl.int64) * PLANES * WORDS
        for start in range(0, PLANES * WORDS, BLOCK):
            at = start + tl.arange(0, BLOCK)
            inside = at < PLANES * WORDS
            in_pool = page_ptr + (at // WORDS).to(tl.int64) * plane_stride + at % WORDS
            if TO_HOST:
                tl.store(host_page_ptr + at, tl.load(in_pool, inside), inside)
            else:
                tl.store(in_pool, tl.load(host_page_ptr + at, inside), inside)
