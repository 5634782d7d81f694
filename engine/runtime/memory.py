"""Sizes the KV pool from the memory that is left once everything else has been at its peak."""

import psutil
import torch

from engine.errors import StartupError
from engine.protocol.steps import WorkerSetup
from engine.runtime.shapes import GRAPH_TOKENS

GIB = 1 << 30
CPU_POOL = 2 * GIB
CONTEXT = 640 << 20  # The most that a CUDA context takes before we can measure anything.
GRAPH_BYTES_A_LAYER = 12 << 20  # The driver's own memory for all recorded graphs.
HEADROOM = 256 << 20  # For kernels loaded later, and for fragmentation.


class Memory:
    """Make one before the model loads, and ask for `pool_bytes` after the largest step has run."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        if setup.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self._free_at_start = torch.cuda.mem_get_info()[0]

    def pool_bytes(self, graphs: bool) -> int:
        setup, fraction = self._setup, self._setup.config.gpu_memory_utilization
        if setup.device == "cpu":
            return min(CPU_POOL, int(psutil.virtual_memory().available * fraction))
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        ours = self._free_at_start - free + min(total - self._free_at_start, CONTEXT)
        # Steps of odd sizes leave the allocator with blocks that the largest can't use.
        reserve = 2 * activations + HEADROOM
        if graphs:
            reserve += activations * min(GRAPH_TOKENS, setup.token_budget) // setup.token_budget
            reserve += GRAPH_BYTES_A_LAYER * setup.spec.layers
        return min(int(total * fraction) - ours, free) - reserve


def count_pages(setup: WorkerSetup, pool_bytes: int, page_bytes: int) -> int:
    config, pages = setup.config, pool_bytes // page_bytes - 1
    if pages < 1:
        raise StartupError(
            "no memory is left for the KV cache; raise gpu_memory_utilization, or lower "
            "max_num_batched_tokens or max_num_seqs"
        )
    if config.max_model_len and config.max_model_len > pages * config.block_size:
        needed = config.max_model_len / config.block_size * page_bytes
        remedy = "gpu_memory_utilization" if setup.device == "cuda" else "num_gpu_blocks_override"
        raise StartupError(
            f"max_model_len {config.max_model_len} needs {needed / GIB:.1f} GiB of KV cache and "
            f"{pool_bytes / GIB:.1f} GiB is free; lower it to {pages * config.block_size} or "
            f"raise {remedy}"
        )
    return pages
