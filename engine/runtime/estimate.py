"""Foretells a rank's weights and KV pool from the model's description, and allocates nothing.

The arithmetic is the worker's. What the worker measures is counted on the "meta" device or guessed.
"""

import math
from dataclasses import dataclass

import torch

from engine.kernels.ops import Ops
from engine.models.adapted import Seats
from engine.models.decoder import Decoder
from engine.models.drafters import make_drafter
from engine.models.formats.host_table import HostTable
from engine.models.parallel import Group
from engine.models.shard import Shard
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime import memory
from engine.runtime.cache import block_bytes

# Both are fitted to the pools that an H100 had, in benchmarks/results.jsonl.
WORKSPACES = 720 << 20  # Of the driver, cuBLAS, attention and staging.
HIDDEN_COPIES = 4  # Tensors of the hidden size that are alive beside a step's widest.


@dataclass(frozen=True)
class Estimate:
    """Of the rank that holds the most."""

    weight_bytes: int  # On its device, with any adapters' seats.
    host_bytes: int  # Tables that a GPU reads from host memory.
    blocks: int  # 0 if the model doesn't load.
    longest_sequence: int


def estimate(setup: WorkerSetup, room: int) -> Estimate:
    """`room` is the bytes that one rank may use of its device."""
    config = setup.config
    ranks = config.tensor_parallel_size
    last = Group(ranks - 1, ranks)  # It has more whole experts, if they don't divide evenly.
    dtype = getattr(torch, setup.dtype)
    seats = Seats.of(config)
    decoder = Decoder(setup.spec, Ops(), last, "meta", dtype, setup.max_model_len, seats)
    shard = decoder.shard
    on_gpu = setup.device == "cuda"
    host_bytes = sum(table.rows.nbytes for table in shard.host_tables) if on_gpu else 0
    weight_bytes = sum(tensor.nbytes for tensor in shard.tensors) - host_bytes
    if seats:
        weight_bytes += seats.memory.nbytes
    if setup.draft:
        drafter = make_drafter(setup.draft, decoder, setup.max_model_len)
        weight_bytes += sum(tensor.nbytes for tensor in drafter.shard.tensors)
    ropes = {attention.rope for attention in setup.spec.attentions}
    unused = room - weight_bytes - sum(shard.rotation(rope).table.nbytes for rope in ropes if rope)

    pool_bytes = _gpu_pool_bytes(setup, shard, unused) if on_gpu else min(unused, memory.CPU_POOL)
    blocks = memory.blocks_in(setup, pool_bytes)
    if wanted := config.num_gpu_blocks_override:
        most = pool_bytes if on_gpu else unused
        blocks = wanted if wanted * block_bytes(setup) <= most else 0
    longest = setup.cache_layout.longest_sequence(blocks, setup.max_model_len)
    return Estimate(weight_bytes, host_bytes, blocks if longest else 0, longest)


def _gpu_pool_bytes(setup: WorkerSetup, shard: Shard, unused: int) -> int:
    config = setup.config
    has_own_card = config.ranks_per_gpu == 1
    uses_nccl = has_own_card and config.tensor_parallel_size > 1
    graphs = has_own_card and not config.enforce_eager and config.attention_backend != "torch"
    unused -= memory.bytes_at_start(uses_nccl=uses_nccl)
    slots = config.max_num_seqs or memory.count_slots(setup, unused)
    activations = _activation_bytes(shard, setup.token_budget)
    reserve = memory.reserve_bytes(setup, activations, graphs=graphs, uses_nccl=uses_nccl)
    return unused - slots * memory.slot_bytes(setup) - WORKSPACES - reserve


def _activation_bytes(shard: Shard, tokens: int) -> int:
    """The widest product's result, and beside it either its gated half or its widened matrix."""
    top_k = max((mixture.top_k for mixture in shard.spec.mixtures), default=1)
    peak = 0
    for weight in shard.weights:
        shape = weight.shape
        if len(shape) < 2 or shape[0] == shard.vocab_rows or isinstance(weight, HostTable):
            continue
        is_stack = len(shape) == 3
        result = tokens * shape[-2] * (top_k if is_stack else 1)
        is_widened = not (is_stack or weight.is_wide or weight.name == "fp8")
        peak = max(peak, result + max(result // 2, math.prod(shape) if is_widened else 0))
    return (peak + HIDDEN_COPIES * tokens * shard.spec.hidden_size) * shard.dtype.itemsize
