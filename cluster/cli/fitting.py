"""`quire doctor MODEL`: whether the model loads, on how many cards, and with how much context."""

from collections.abc import Iterator
from dataclasses import replace

import psutil
import torch

from cluster.cli.findings import FAIL, GIB, MOST_RANKS, NOTE, OK, Finding
from engine.config import EngineConfig
from engine.errors import StartupError
from engine.frontend.model_info import ModelInfo
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.estimate import Estimate, estimate
from engine.runtime.worker import checked_ops


def fit_findings(config: EngineConfig, card_gib: float | None) -> Iterator[Finding]:
    """`card_gib` stands for as many cards of that size as it takes."""
    config = replace(config, load_format="dummy")  # So that no weights are fetched.
    device = "cuda" if card_gib else None
    try:
        setup = ModelInfo.load(config, device).setup
    except StartupError as error:  # If only the tokenizer is at fault, the rest can still be said.
        setup = _setup_without_tokenizer(config, device, error)
        yield FAIL, "tokenizer", str(error)
    layers = len(setup.spec.layers)
    yield OK, "model", f"{layers} layers, {setup.max_model_len:,} positions, {setup.dtype}"

    cards = 0 if card_gib else torch.cuda.device_count()
    if not card_gib:
        checked_ops(setup)
        ranks = config.tensor_parallel_size
        if setup.device == "cuda" and ranks > cards * config.ranks_per_gpu:
            advice = "lower --tensor-parallel-size, or add nodes"
            yield FAIL, "GPUs", f"too few for {ranks} ranks; {advice}"
    room = _room(setup, card_gib)
    found = estimate(setup, room)
    if found.host_bytes:
        yield _host_finding(found.host_bytes * config.tensor_parallel_size, is_here=not card_gib)
    if config.kv_offloading_size:
        yield _tier_finding(setup, found, is_here=not card_gib)
    yield _memory_finding(setup, found, room)
    if setup.device == "cpu":
        yield NOTE, "cards", "that is for the CPU; --card-gib N fits the model to GPUs of N GiB"
    elif config.ranks_per_gpu == 1:
        yield from _card_findings(setup, found, room, cards)


def _setup_without_tokenizer(
    config: EngineConfig, device: str | None, error: StartupError
) -> WorkerSetup:
    try:
        return ModelInfo.load(replace(config, skip_tokenizer_init=True), device).setup
    except StartupError:
        raise error from None


def _room(setup: WorkerSetup, card_gib: float | None) -> int:
    """The bytes that a rank may use."""
    config = setup.config
    share = config.gpu_memory_utilization
    if setup.device == "cpu":
        return int(psutil.virtual_memory().available * share / config.tensor_parallel_size)
    free, total = (card_gib * GIB, card_gib * GIB) if card_gib else torch.cuda.mem_get_info()
    return int(min(free, total * share) / config.ranks_per_gpu)


def _host_finding(table_bytes: int, *, is_here: bool) -> Finding:
    taken = f"the n-gram tables take {table_bytes / GIB:.1f}"
    if not is_here:
        return NOTE, "host memory", f"{taken} GiB"
    free = psutil.virtual_memory().available
    sizes = f"{taken} of {free / GIB:.1f} GiB"
    if table_bytes > free:
        return FAIL, "host memory", f"{sizes}; free memory, or use a checkpoint with them in FP8"
    return OK, "host memory", sizes


def _tier_finding(setup: WorkerSetup, found: Estimate, *, is_here: bool) -> Finding:
    config = setup.config
    size = config.kv_offloading_size or 0
    holds = f"{size:g} GiB hold {setup.host_blocks * config.block_size:,} tokens"
    if setup.host_blocks < setup.cache_layout.blocks_for(1):
        return FAIL, "host tier", f"{size:g} GiB hold no prefix; raise --kv-offloading-size"
    if not is_here:
        return NOTE, "host tier", holds
    free = psutil.virtual_memory().available - found.host_bytes * config.tensor_parallel_size
    sizes = f"{holds}, and {max(free, 0) / GIB:.1f} GiB is free"
    if size * GIB > free:
        return FAIL, "host tier", f"{sizes}; lower --kv-offloading-size"
    return OK, "host tier", sizes


def _memory_finding(setup: WorkerSetup, found: Estimate, room: int) -> Finding:
    config = setup.config
    sizes = f"a rank's weights take {found.weight_bytes / GIB:.1f} of {room / GIB:.1f} GiB"
    if not found.blocks:
        remedy = "raise --tensor-parallel-size" if setup.device == "cuda" else "use a smaller model"
        if config.num_gpu_blocks_override:
            remedy = "change --num-gpu-blocks-override"
        return FAIL, "memory", f"{sizes}, which leaves no KV pool; free memory, or {remedy}"
    if found.longest_sequence == setup.max_model_len:
        return OK, "memory", f"{sizes}, which leaves {_context(setup, found)}"
    # The engine refuses a length that was asked for, unless the pool's size was too.
    verdict = FAIL if config.max_model_len and not config.num_gpu_blocks_override else NOTE
    advice = f"set --max-model-len below {found.longest_sequence:,}"
    return verdict, "memory", f"{sizes}, which leaves {_context(setup, found)}; {advice}"


def _card_findings(
    setup: WorkerSetup, as_given: Estimate, room: int, cards: int
) -> Iterator[Finding]:
    """Each count that loads the model, up to `cards` and on until a whole sequence fits."""
    loads = False
    is_enough = False
    for ranks in range(1, MOST_RANKS + 1):
        if is_enough and ranks > cards:
            return
        found = as_given
        if ranks != setup.config.tensor_parallel_size:
            try:
                found = estimate(setup.with_settings(tensor_parallel_size=ranks), room)
            except StartupError:  # So many ranks can't share its layers.
                continue
        if found.blocks:
            loads = True
            is_enough = found.longest_sequence == setup.max_model_len
            weights = f"{found.weight_bytes / GIB:.1f} GiB of weights on each"
            subject = "1 card" if ranks == 1 else f"{ranks} cards"
            yield NOTE, subject, f"{weights}, and {_context(setup, found)}"
    if not loads:
        yield NOTE, "cards", f"no number of them up to {MOST_RANKS} loads it with these settings"


def _context(setup: WorkerSetup, found: Estimate) -> str:
    pool = f"a pool of about {found.blocks * setup.config.block_size:,} tokens"
    if any(group.cache.window for group in setup.cache_layout.groups):
        pool += " (more once they leave the sliding window)"
    if found.longest_sequence == setup.max_model_len:
        return f"room for a whole sequence in {pool}"
    return f"room for a sequence of {found.longest_sequence:,} in {pool}"
