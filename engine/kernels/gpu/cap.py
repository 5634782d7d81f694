"""The soft cap on final logits, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, vocab = logits.shape
    _soft_cap[rows, triton.cdiv(vocab, BLOCK)](logits, logits.stride(0), vocab, cap, BLOCK)


@triton.jit
def _soft_cap(logits, stride, vocab, cap, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits + tl.program_id(0).to(tl.int64) * stride + columns
    values = tl.load(cells, columns < vocab)
    tanh = 2 * tl.sigmoid(values * (2 / cap)) - 1
    tl.store(cells, cap * tanh, columns < vocab)
