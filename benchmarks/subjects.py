"""The engines that are timed: each at its own defaults, on dummy weights and with no tokenizer."""

import json
import tempfile
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.shapes import Shape
from benchmarks.workloads import Batch, Workloads

SETTINGS: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
EMBEDDING_GAIN = 1000  # Brings dummy embeddings to about ±1.


class Subject:
    """An engine with vLLM's interface, loaded at one shape."""

    package: str

    def __init__(self, shape: Shape, **settings: Any) -> None:
        self.module = import_module(self.package)
        # A fixed place, since vLLM keys its compile cache on the model's path.
        folder = shape.save(Path(tempfile.gettempdir(), "quire-shapes", shape.name))
        self.llm = self.module.LLM(str(folder), **SETTINGS | settings)
        self.workloads = Workloads(shape.vocab_size)

    def describe(self) -> dict[str, Any]:
        """What its defaults came to."""
        raise NotImplementedError

    def call_options(self, batch: Batch) -> dict[str, Any]:
        """Further arguments of `generate`."""
        return {}

    def run(self, batch: Batch) -> tuple[float, int]:
        """Seconds, and tokens generated."""
        seconds, results = self.generate(batch)
        return seconds, _count_tokens(results)

    def generate(self, batch: Batch) -> tuple[float, list[Any]]:
        """Seconds, and the engine's results."""
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
        params = [self.module.SamplingParams(ignore_eos=True, **each) for _, each in batch]
        options = self.call_options(batch)
        start = time.perf_counter()
        results = self.llm.generate(prompts, params, use_tqdm=False, **options)
        seconds = time.perf_counter() - start
        assert _count_tokens(results) == sum(each.n * each.max_tokens for each in params)
        return seconds, results


def _count_tokens(results: list[Any]) -> int:
    return sum(len(output.token_ids) for result in results for output in result.outputs)


class Quire(Subject):
    """Its dummy weights spread tokens over all experts as they are."""

    package = "engine"

    def describe(self) -> dict[str, Any]:
        config = self.llm.config
        pool_tokens = self.llm.get_stats().pages * config.block_size
        return {"pool_tokens": pool_tokens, "max_num_seqs": config.max_num_seqs}


class Vllm(Subject):
    package = "vllm"

    def __init__(self, shape: Shape, **settings: Any) -> None:
        if shape.has_experts:
            settings["worker_extension_cls"] = f"{__name__}.{SpreadTokens.__name__}"
        super().__init__(shape, **settings)
        if shape.has_experts:
            self.llm.collective_rpc(SpreadTokens.spread_tokens.__name__)

    def describe(self) -> dict[str, Any]:
        config = self.llm.llm_engine.vllm_config
        return {
            "pool_tokens": config.cache_config.num_gpu_blocks * config.cache_config.block_size,
            "max_num_seqs": config.scheduler_config.max_num_seqs,
            "version": version("vllm"),
        }


class SpreadTokens:
    """Mixed into vLLM's worker, whose dummy biases would send every token to the same experts."""

    def spread_tokens(self: Any) -> None:
        for name, weight in self.get_model().named_parameters():
            if name.endswith("bias"):
                weight.data.zero_()
            elif "embed" in name:
                weight.data.mul_(EMBEDDING_GAIN)


ENGINES: dict[str, type[Subject]] = {"quire": Quire, "vllm": Vllm}


def setting(text: str) -> tuple[str, Any]:
    """A `--set NAME=VALUE`, where the value is JSON or else text."""
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
