"""Builds FlashInfer's usual bf16 attention kernels where there is no GPU, as in `docker build`.

FLASHINFER_CUDA_ARCH_LIST names the card. `quire warmup` builds the rest, for one model, on a GPU.
"""

import os
from types import SimpleNamespace

import torch

from engine.kernels.gpu.flashinfer_modules import _module

# (head size, soft cap, window): Llama, Mistral, Qwen and Gemma. Only the presence of the last two
# makes another kernel.
VARIANTS = [
    (64, None, None),
    (128, None, None),
    (128, None, 4096),
    (256, 50.0, None),
    (256, 50.0, 4096),
]

if __name__ == "__main__":
    has_hopper = "9.0" in os.environ["FLASHINFER_CUDA_ARCH_LIST"]
    for head_dim, cap, window in VARIANTS:
        setup = SimpleNamespace(dtype=torch.bfloat16, head_dim=head_dim, cap=cap, window=window)
        for kernel in ("fa2", "fa3") if has_hopper else ("fa2",):
            _module(kernel, setup).build()
