"""Times a full update by CUDA IPC, and compares the scores after it with a fresh load's.

This process is the trainer, with a model of random weights. The engine is another on the same card.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.offline import card_name
from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.workloads import Workloads
from engine import AsyncLLM, IpcSender, RequestOutput, SamplingParams

SETTINGS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 16,
    "num_gpu_blocks_override": 1024,
}
SCORED = SamplingParams(
    temperature=0, max_tokens=32, ignore_eos=True, logprobs=0, prompt_logprobs=0
)


async def scores(llm: AsyncLLM, prompt: list[int]) -> list[float]:
    *_, result = [output async for output in llm.generate(prompt, SCORED)]
    return scores_of(result)


def scores_of(result: RequestOutput) -> list[float]:
    entries = (result.prompt_logprobs or []) + (result.outputs[0].logprobs or [])
    return [next(iter(entry.values())).logprob for entry in entries if entry]


def distance(some: list[float], others: list[float]) -> float:
    return max(abs(one - other) for one, other in zip(some, others, strict=True))


def time_updates(sender: IpcSender, model: Any, runs: int) -> list[float]:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        sender.send(model.named_parameters())
        seconds.append(round(time.perf_counter() - start, 4))
    return seconds


async def measure(shape: Shape, folder: Path, runs: int) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(shape.save(folder))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompt = Workloads(shape.vocab_size).prompt(256)
    async with AsyncLLM(str(folder), load_format="dummy", **SETTINGS) as llm:
        before = await scores(llm, prompt)
        with IpcSender(llm.blocking) as sender:
            seconds = await asyncio.to_thread(time_updates, sender, model, runs)
        print(json.dumps({"runs": seconds}), flush=True)
        after = await scores(llm, prompt)
    model.save_pretrained(folder)
    async with AsyncLLM(str(folder), **SETTINGS) as fresh:
        expected = await scores(fresh, prompt)
    return {
        "gib": round(sum(weight.nbytes for weight in model.parameters()) / 2**30, 2),
        "seconds": statistics.median(seconds),
        "runs": seconds,
        "distance_before": distance(before, expected),
        "distance_after": distance(after, expected),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("--runs", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(measure(options.shape, Path(folder), options.runs))
    print(json.dumps({"card": card_name(), "shape": options.shape.name} | figures))


if __name__ == "__main__":
    main()
