"""Sizes the slots and the KV pool, from the memory that everything else leaves."""

import psutil
import torch

from engine.arithmetic import ceil_div, round_up
from engine.config import FULL_BATCH
from engine.errors import StartupError
from engine.kernels.slot_table import SlotTable
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.cache import OWN_PAGES, block_bytes
from engine.runtime.shapes import GRAPH_TOKENS

GIB = 1 << 30
CPU_POOL = 2 * GIB
CONTEXT = 640 << 20  # The most that a CUDA context takes before we can measure anything.
GRAPH_BYTES_A_LAYER = 12 << 20  # The driver's own memory for all recorded graphs.
ADAPTED_GRAPH_BYTES_A_LAYER = 20 << 20  # The same for those of steps with LoRA adapters.
HEADROOM = 256 << 20  # For kernels loaded later, and for fragmentation.
# NCCL's buffers lie outside torch. It makes some as the ranks join, before we can measure, and more
# whenever a size or a graph first calls for another algorithm.
NCCL_AT_JOIN = 1 * GIB
NCCL_LATER = 512 << 20
MOST_SLOTS = 1024
SHORT_SEQUENCE = 256  # Tokens. A slot is worth having if the pool holds that many more.
SLOTS_SHARE = 0.05  # Of the pool's memory, for the slots beyond a full batch.


class Memory:
    """Make one before the model is allocated."""

    def __init__(self, setup: WorkerSetup, *, uses_nccl: bool) -> None:
        self._setup = setup
        self._uses_nccl = uses_nccl
        if setup.device == "cuda":
            torch.cuda.empty_cache()
            self._free_at_start = torch.cuda.mem_get_info()[0]

    def unused_bytes(self) -> int:
        """What is left now of `gpu_memory_utilization`."""
        fraction = self._setup.config.gpu_memory_utilization
        if self._setup.device == "cpu":
            return min(CPU_POOL, int(psutil.virtual_memory().available * fraction))
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        most_at_start = bytes_at_start(uses_nccl=self._uses_nccl)
        at_start = min(total - self._free_at_start, most_at_start)  # The rest is others'.
        ours = at_start + self._free_at_start - free
        return min(int(total * fraction) - ours, free)

    def pool_bytes(self, *, graphs: bool) -> int:
        """Ask once the largest step has run, since torch's peak was last reset."""
        setup = self._setup
        if setup.device == "cpu":
            return self.unused_bytes()
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        reserve = reserve_bytes(setup, activations, graphs=graphs, uses_nccl=self._uses_nccl)
        return self.unused_bytes() - reserve


def bytes_at_start(*, uses_nccl: bool) -> int:
    """The most that a rank takes of its GPU before it allocates anything."""
    return CONTEXT + (NCCL_AT_JOIN if uses_nccl else 0)


def reserve_bytes(setup: WorkerSetup, activations: int, *, graphs: bool, uses_nccl: bool) -> int:
    """What a GPU's pool leaves free, given the bytes that the largest step needs."""
    # Steps of odd sizes leave the allocator with blocks that the largest can't use.
    reserve = 2 * activations + HEADROOM + (NCCL_LATER if uses_nccl else 0)
    if graphs:
        reserve += activations * min(GRAPH_TOKENS, setup.token_budget) // setup.token_budget
        reserve += GRAPH_BYTES_A_LAYER * len(setup.layers)
        if setup.config.enable_lora:
            reserve += ADAPTED_GRAPH_BYTES_A_LAYER * len(setup.spec.layers)
    return reserve


def count_slots(setup: WorkerSetup, unused_bytes: int) -> int:
    """The default `max_num_seqs`: whole batches, as many as the pool can fill and afford."""
    if setup.device == "cpu":
        return FULL_BATCH
    config = setup.config
    blocks = config.num_gpu_blocks_override or unused_bytes // block_bytes(setup)
    fillable = blocks * config.block_size // SHORT_SEQUENCE
    if (layout := setup.cache_layout).state_pages:  # Here the pool is the limit, so round up.
        fillable = round_up(blocks // layout.blocks_for(SHORT_SEQUENCE), FULL_BATCH)
    promised = max(config.num_gpu_blocks_override or 0, _blocks_for(setup, config.max_model_len))
    spare_bytes = unused_bytes - promised * block_bytes(setup)
    affordable = FULL_BATCH + int(SLOTS_SHARE * spare_bytes) // slot_bytes(setup)
    most = min(MOST_SLOTS, fillable, affordable, setup.token_budget)
    return max(most // FULL_BATCH, 1) * FULL_BATCH


def blocks_in(setup: WorkerSetup, pool_bytes: int) -> int:
    return max(pool_bytes // block_bytes(setup) - OWN_PAGES, 0)


def count_blocks(setup: WorkerSetup, pool_bytes: int) -> int:
    """`blocks_in`, or the reason that they are too few."""
    layout = setup.cache_layout
    blocks = blocks_in(setup, pool_bytes)
    if blocks < layout.blocks_for(1):
        raise StartupError(
            "no memory is left for the KV cache; raise gpu_memory_utilization, or lower "
            "max_num_batched_tokens or max_num_seqs"
        )
    wanted = setup.config.max_model_len
    if wanted and (longest := layout.longest_sequence(blocks, wanted)) < wanted:
        needed = _blocks_for(setup, wanted) * block_bytes(setup)
        remedy = "gpu_memory_utilization" if setup.device == "cuda" else "num_gpu_blocks_override"
        raise StartupError(
            f"max_model_len {wanted} needs {needed / GIB:.1f} GiB of KV cache and "
            f"{pool_bytes / GIB:.1f} GiB is free; lower it to {longest} or raise {remedy}"
        )
    return blocks


def _blocks_for(setup: WorkerSetup, length: int | None) -> int:
    return setup.cache_layout.blocks_for(length) if length else 0


def slot_bytes(setup: WorkerSetup) -> int:
    """Nearly all of it is a row of the slot table, and the sampler's two rows of logits."""
    groups = len(setup.cache_layout.groups)
    table = SlotTable(0, setup.max_model_len, setup.config.block_size, torch.device("meta"), groups)
    width = ceil_div(setup.spec.vocab_size, setup.config.tensor_parallel_size)
    return table.rows.nbytes + 2 * width * torch.float32.itemsize
