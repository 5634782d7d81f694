"""One rank: it loads its shard, sizes its pool, warms up, and then follows the driver's steps."""

import gc
import logging
from dataclasses import replace
from typing import Any

import torch

from engine.errors import StartupError
from engine.kernels.choose import choose_ops
from engine.models.checkpoint.weights import load_weights, update_weights
from engine.models.decoder import Decoder
from engine.models.parallel import Group
from engine.protocol.steps import Guidance, Step, StepResult, WorkerSetup
from engine.runtime.memory import GIB, Memory, count_pages
from engine.runtime.runner import Runner
from engine.runtime.warmup import record_graphs, run_largest_steps

log = logging.getLogger("quire")


class Worker:
    """The `Workers` of a single rank, on the current CUDA device or the CPU."""

    def __init__(self, setup: WorkerSetup, group: Group | None = None) -> None:
        if setup.device == "cuda" and not torch.cuda.is_available():
            raise StartupError("device is 'cuda', and torch finds no GPU; use device 'cpu'")
        is_old_card = setup.device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
        if is_old_card and setup.dtype == "bfloat16":
            raise StartupError("bfloat16 needs compute capability 8.0; use dtype 'float16'")
        try:
            self._start(setup, group or Group())
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(
                error
            ):
                raise
            raise StartupError(
                f"out of memory while loading {setup.config.model}; free the device, or use a "
                "smaller model or pool or a larger tensor_parallel_size"
            ) from None

    @torch.inference_mode()
    def send(self, message: Step | Guidance) -> None:
        self._enter_device()
        if isinstance(message, Step):
            self.runner.forward(message)
        else:
            self.runner.sample(message)

    @property
    def has_result(self) -> bool:
        """Whether `collect` would return at once."""
        return self.runner.has_result

    def collect(self) -> StepResult:
        return self.runner.collect()

    def check(self) -> None:
        """A worker in the driver's process can't die alone."""

    def update_weights(self, weights: Any) -> None:
        update_weights(self._decoder, weights)

    def close(self) -> None:
        on_gpu = self.runner.cache.is_cuda
        del self.runner, self._decoder
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def _enter_device(self) -> None:
        """The current device belongs to the thread, and a caller may come on any."""
        if (cache := self.runner.cache).is_cuda:
            torch.cuda.set_device(cache.device)

    @torch.inference_mode()
    def _start(self, setup: WorkerSetup, group: Group) -> None:
        config, device, memory = setup.config, torch.device(setup.device), Memory(setup)
        spec = replace(setup.spec, fp8=setup.spec.fp8 or config.quantization == "fp8")
        ops, dtype = choose_ops(config, device, spec.fp8), getattr(torch, setup.dtype)
        self._decoder = Decoder(spec, ops, group, device, dtype, setup.max_model_len)
        runner = self.runner = Runner(setup, self._decoder, device)
        log.info("Loading the weights of %s", config.model)
        load_weights(self._decoder, config)
        if device.type == "cuda":
            log.info("Warming up; the first start also compiles kernels, for up to a minute")
            torch.cuda.reset_peak_memory_stats()
            run_largest_steps(runner, setup)
        page_bytes = runner.cache.nbytes
        self.pages = group.minimum(
            config.num_gpu_blocks_override
            or count_pages(setup, memory.pool_bytes(bool(runner.shapes.samples)), page_bytes)
        )
        if (pool_tokens := self.pages * config.block_size) < setup.max_model_len:
            level = logging.WARNING if config.max_model_len else logging.INFO
            log.log(level, "The KV pool limits a sequence to %s tokens", f"{pool_tokens:,}")
        runner.make_pool(self.pages)
        record_graphs(runner)
        log.info(
            "The KV pool holds %s tokens (%.1f GiB); attention runs on %s",
            f"{pool_tokens:,}",
            self.pages * page_bytes / GIB,
            runner.attention.name,
        )
