"""Times `LLM.generate` on dummy weights, for Quire or vLLM. Prints a JSON line for each workload.

A time covers one call with every request given at once, the building of its results included.
"""

import argparse
import json
import statistics
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from benchmarks.shapes import SHAPES, save_shape
from benchmarks.workloads import NAMES, Batch, Workloads

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "max_model_len": 4096,
}


class Subject:
    """An engine with vLLM's interface, loaded at one shape."""

    def __init__(self, package: str, shape: str, **settings: Any) -> None:
        self.module = import_module(package)
        # A fixed place, since vLLM keys its compile cache on the model's path.
        folder = save_shape(shape, Path(tempfile.gettempdir(), "quire-shapes", shape))
        self.llm = self.module.LLM(str(folder), **SETTINGS | settings)
        self.workloads = Workloads(SHAPES[shape]["vocab_size"])

    def run(self, batch: Batch) -> tuple[float, int]:
        """Seconds, and tokens generated."""
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
        params = [self.module.SamplingParams(ignore_eos=True, **each) for _, each in batch]
        start = time.perf_counter()
        results = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        assert tokens == sum(each.n * each.max_tokens for each in params)
        return seconds, tokens

    def measure(self, name: str, runs: int | None) -> dict[str, Any]:
        make, is_long = getattr(self.workloads, name), name.startswith(("mixed", "prefixed"))
        self.run(make(shrink=8) if is_long else make())
        timings = [self.run(make()) for _ in range(runs or (1 if is_long else 3))]
        seconds, tokens = statistics.median(s for s, _ in timings), timings[0][1]
        return {
            "seconds": round(seconds, 4),
            "runs": [round(s, 4) for s, _ in timings],
            "tokens_per_s": round(tokens / seconds),
            "ms_per_token": round(1000 * seconds / tokens, 4),
        }


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("workloads", nargs="*", help=f"default: {', '.join(NAMES)}")
    parser.epilog = (
        "Also: mixed_short, at a quarter of the lengths; and startup, which always runs."
    )
    parser.add_argument("--engine", choices=["quire", "vllm"], default="quire")
    parser.add_argument(
        "--runs", type=int, help="timed runs (default: 1 for mixed and prefixed, else 3)"
    )
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    options = parser.parse_intermixed_args()
    if unknown := set(options.workloads) - {"startup", "mixed_short", *NAMES}:
        parser.error(f"no such workload: {', '.join(unknown)}")

    def report(name: str, figures: dict[str, Any]) -> None:
        label = {"engine": options.engine, "shape": options.shape, **dict(options.set)}
        print(json.dumps(label | {"workload": name} | figures), flush=True)

    package = "engine" if options.engine == "quire" else "vllm"
    subject = Subject(package, options.shape, **dict(options.set))
    subject.run([(subject.workloads.prompt(128), {"temperature": 0, "max_tokens": 1})])
    # Both count from boot, which spares us the coarse wall-clock time of the boot itself.
    started = psutil.Process().create_time() - psutil.boot_time()
    figures = {"seconds": round(time.clock_gettime(time.CLOCK_BOOTTIME) - started, 1)}
    if options.engine == "quire":
        figures["pool_tokens"] = subject.llm.get_stats().pages * subject.llm.config.block_size
    report("startup", figures)
    for name in options.workloads or NAMES:
        if name != "startup":
            report(name, subject.measure(name, options.runs))


if __name__ == "__main__":
    main()
