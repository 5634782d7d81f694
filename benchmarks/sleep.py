"""Measures what sleep frees and how long waking takes, beside a trainer in the same process.

The engine starts from the trainer's random weights, so its first scores are a fresh load's.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.offline import card_name
from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.updates import SCORED, distance, scores_of
from benchmarks.workloads import Workloads
from engine import LLM, SamplingParams

GIB = 2**30


def used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / GIB


def measure(shape: Shape, folder: Path, runs: int, share: float) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(shape.save(folder))
    torch.cuda.synchronize()
    context = used_gib()
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    torch.cuda.empty_cache()
    trainers = used_gib()
    settings = {"skip_tokenizer_init": True, "gpu_memory_utilization": share}
    llm = LLM(str(folder), enable_sleep_mode=True, **settings)
    workloads = Workloads(shape.vocab_size)
    prompt = workloads.prompt(256)
    figures: dict[str, list[float]] = defaultdict(list)

    def scores() -> list[float]:
        return scores_of(llm.generate(prompt, SCORED, use_tqdm=False)[0])

    def timed(name: str, call: Callable[..., Any], *arguments: Any) -> None:
        start = time.perf_counter()
        call(*arguments)
        figures[f"{name}_s"].append(time.perf_counter() - start)

    fresh = scores()
    for level in [2] * runs + [1] * runs:
        rollouts = [workloads.prompt(256) for _ in range(64)]
        llm.generate(rollouts, SamplingParams(max_tokens=8), use_tqdm=False)
        figures["awake_gib"].append(used_gib() - trainers)
        timed(f"sleep_{level}", llm.sleep, level)
        figures["asleep_gib"].append(used_gib() - trainers)
        timed(f"wake_weights_{level}", llm.wake_up, ["weights"])
        if level == 2:
            timed("update", llm.update_weights, dict(model.named_parameters()))
        timed("wake_kv_cache", llm.wake_up, ["kv_cache"])
        figures["distance"].append(distance(scores(), fresh))
    llm.close()
    print(json.dumps({name: [round(x, 3) for x in all] for name, all in figures.items()}))
    medians = {name: round(statistics.median(values), 3) for name, values in figures.items()}
    return medians | {
        "distance": max(figures["distance"]),
        "freed": round(1 - max(figures["asleep_gib"]) / min(figures["awake_gib"]), 4),
        "closed_gib": round(used_gib() - trainers, 3),
        "context_gib": round(context, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("--runs", type=int, default=3, help="of each level; default: %(default)s")
    parser.add_argument(
        "--gpu-memory-utilization", type=float, default=0.6, help="default: %(default)s"
    )
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(options.shape, Path(folder), options.runs, options.gpu_memory_utilization)
    print(json.dumps({"card": card_name(), "shape": options.shape.name} | figures))


if __name__ == "__main__":
    main()
