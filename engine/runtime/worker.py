"""One rank: it loads its shard, sizes its pool, warms up, and then follows the driver's steps."""

import gc
import logging
from dataclasses import replace

import torch

from engine.errors import StartupError
from engine.kernels.choose import choose_ops
from engine.kernels.ops import Ops
from engine.models.adapted import Seats
from engine.models.checkpoint.drafts import load_drafter
from engine.models.checkpoint.weights import load_weights
from engine.models.decoder import Decoder
from engine.models.drafters import Drafter, make_drafter
from engine.models.parallel import Group
from engine.protocol.commands import Command, DropAdapter, HoldAdapter, Receipt, Sleep, WakeUp
from engine.protocol.steps import Guidance, Step, StepResult
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.cache import block_bytes
from engine.runtime.host_pages import HostPages
from engine.runtime.memory import GIB, Memory, count_blocks, count_slots
from engine.runtime.runner import Runner
from engine.runtime.sleeper import Sleeper
from engine.runtime.updater import Updater
from engine.runtime.warmup import record_graphs, run_largest_steps

log = logging.getLogger("quire")
BFLOAT16_CAPABILITY = (8, 0)


def checked_ops(setup: WorkerSetup) -> Ops:
    """The device's kernels, or the reason that it can't run these settings."""
    device = torch.device(setup.device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise StartupError("device is 'cuda', and torch finds no GPU; use device 'cpu'")
        if setup.dtype == "bfloat16" and torch.cuda.get_device_capability() < BFLOAT16_CAPABILITY:
            raise StartupError("bfloat16 needs compute capability 8.0; use dtype 'float16'")
    return choose_ops(setup.config, device)


class Worker:
    """The `Workers` of a single rank, on the current CUDA device or the CPU."""

    def __init__(self, setup: WorkerSetup, group: Group | None = None) -> None:
        try:
            self._start(setup, group or Group())
        except RuntimeError as error:
            is_full = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
            if not is_full:
                raise
            raise StartupError(
                f"out of memory while loading {setup.config.model}; free the device, or use a "
                "smaller model or pool or a larger tensor_parallel_size"
            ) from None

    @torch.inference_mode()
    def send(self, message: Step | Guidance) -> None:
        if self._device.type == "cuda":
            # The current device belongs to the thread, and a caller may come on any.
            torch.cuda.set_device(self._device)
        if isinstance(message, Step):
            if self._host and message.copies:
                self._host.follow(message.copies, self.runner.cache.pool)
            self.runner.forward(message)
        else:
            self.runner.sample(message)

    @property
    def has_result(self) -> bool:
        """Whether `collect` would return at once."""
        return self.runner.has_result

    def collect(self) -> StepResult:
        result = self.runner.collect()
        return replace(result, copied=self._host.last_over()) if self._host else result

    def check(self) -> None:
        """A worker in the driver's process can't die alone."""

    def control(self, command: Command) -> Receipt:
        if isinstance(command, Sleep | WakeUp):
            return self._sleeper.obey(command, self._decoder.shard, self.runner)
        if isinstance(command, HoldAdapter | DropAdapter) and self.runner.usher:
            return self.runner.usher.obey(command)
        return self._updater.obey(command)

    def close(self) -> None:
        self._updater.leave()
        if self._host:
            self._host.wait()
        del self._host, self.runner, self._decoder, self._updater
        if self._device.type == "cuda":
            gc.collect()
            del self._sleeper  # After the graphs that lie in its pools.
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def _start(self, setup: WorkerSetup, group: Group) -> None:
        config = setup.config
        ops = checked_ops(setup)
        memory = Memory(setup, uses_nccl=group.backend == "nccl")
        self._host = HostPages(setup, group) if config.kv_offloading_size else None
        self._sleeper = Sleeper(setup)
        with self._sleeper.weights.holding():
            self._decoder, drafter = _make_models(setup, ops, group)
        self._device = self._decoder.embedding.device
        self._updater = Updater(self._decoder, config)

        self.slots = group.minimum(config.max_num_seqs or count_slots(setup, memory.unused_bytes()))
        setup = setup.with_settings(max_num_seqs=self.slots)
        with self._sleeper.weights.holding():
            self.runner = Runner(setup, self._decoder, self._device, drafter)
        self._load(setup, drafter)
        if setup.device == "cuda":
            self._warm_up(setup)

        self.blocks = group.minimum(
            config.num_gpu_blocks_override
            or count_blocks(setup, memory.pool_bytes(graphs=bool(self.runner.shapes.samples)))
        )
        self._allocate_pool()
        record_graphs(self.runner)
        self._announce(setup)

    def _load(self, setup: WorkerSetup, drafter: Drafter | None) -> None:
        log.info("Loading the weights of %s", setup.config.model)
        load_weights(self._decoder, setup.config)
        if setup.draft and drafter:
            load_drafter(drafter, setup.draft, setup.config.load_format)

    def _warm_up(self, setup: WorkerSetup) -> None:
        """The pool is sized by the peak of memory that this leaves on record."""
        log.info("Warming up; the first start also compiles kernels, for up to a minute")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run_largest_steps(self.runner, setup)

    def _allocate_pool(self) -> None:
        region = self._sleeper.kv_cache
        with region.holding():
            self.runner.cache.allocate(self.blocks)
        region.hold_graphs(self.runner.graphs)
        if self._host:
            self._host.warm_up(self.runner.cache.pool)

    def _announce(self, setup: WorkerSetup) -> None:
        longest = setup.cache_layout.longest_sequence(self.blocks, setup.max_model_len)
        if longest < setup.max_model_len:
            level = logging.WARNING if setup.config.max_model_len else logging.INFO
            log.log(level, "The KV pool limits a sequence to %s tokens", f"{longest:,}")
        log.info(
            "The KV pool holds %s tokens (%.1f GiB) for up to %s sequences; attention runs on %s",
            f"{self.blocks * setup.config.block_size:,}",
            self.blocks * block_bytes(setup) / GIB,
            f"{self.slots:,}",
            self.runner.cache.backend_name,
        )
        if self._host:
            tokens = setup.host_blocks * setup.config.block_size
            log.info("The prefix cache has a host tier of %s tokens", f"{tokens:,}")


def _make_models(setup: WorkerSetup, ops: Ops, group: Group) -> tuple[Decoder, Drafter | None]:
    """Their weights have room, and no values yet."""
    dtype = getattr(torch, setup.dtype)
    length = setup.max_model_len
    decoder = Decoder(setup.spec, ops, group, setup.device, dtype, length, Seats.of(setup.config))
    return decoder, make_drafter(setup.draft, decoder, length) if setup.draft else None
