"""What ranks exchange in order to sample and score one step, counted on the CPU."""

import argparse
import json
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from benchmarks.shapes import Shape
from engine import SamplingParams
from engine.config import EngineConfig
from engine.frontend.model_info import ModelInfo
from engine.models.parallel import Group
from engine.protocol.steps import Admission, PromptScoring, Step
from engine.runtime.worker import Worker

ROWS = 256
# The 8B shape's vocabulary. The layers' own collectives are not counted, so they can be tiny.
LAYERS = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
SAMPLES: dict[str, dict[str, Any]] = {
    "tokens": {"top_k": 50, "top_p": 0.9},
    "logprobs": {"top_p": 0.9, "logprobs": 5},
    "processed logprobs with top_p": {"top_p": 0.9, "logprobs": 5, "logprobs_mode": "processed"},
    "top_k above 256": {"top_k": 1000},
}


@dataclass(frozen=True)
class CountedGroup(Group):
    """Notes the bytes of each collective's result."""

    gathered: list[int] = field(default_factory=list)

    def all_reduce(self, x: Tensor) -> Tensor:
        self.gathered.append(x.nbytes)
        return super().all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        self.gathered.append(x.nbytes * self.size)
        return super().all_gather(x)

    def broadcast(self, x: Tensor) -> None:
        self.gathered.append(x.nbytes)
        super().broadcast(x)


def step_of(params: SamplingParams, *, samples: int) -> Step:
    """Each row computes the first of its two tokens, or samples after it."""
    rows = np.arange(ROWS)
    admissions = [
        Admission(
            slot=row,
            tokens=np.array([row, row + 1], np.int32),
            computed=0,
            pages=[[row]],
            prompt_length=2 - samples,
            params=params,
            key=row,
            early_stop_ids=[],
            long_rope=False,
            guided=False,
        )
        for row in range(ROWS)
    ]
    ones = np.ones_like(rows)
    return Step(rows, 0 * ones, ones, samples * ones, np.zeros(ROWS, bool), admissions)


def run_rank(rank: int, ranks: int, folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    config = EngineConfig(
        model=str(folder),
        device="cpu",
        load_format="dummy",
        skip_tokenizer_init=True,
        tensor_parallel_size=ranks,
        max_model_len=16,
        max_num_batched_tokens=ROWS,
        num_gpu_blocks_override=ROWS,
    )
    group = CountedGroup(rank, ranks, "gloo")
    worker = Worker(ModelInfo.load(config).setup, group)

    def exchanges(step: Step) -> list[int]:
        group.gathered.clear()
        worker.send(step)
        worker.collect()
        return list(group.gathered)

    forward = step_of(SamplingParams(), samples=0)
    steps = {name: step_of(SamplingParams(**each), samples=1) for name, each in SAMPLES.items()}
    scorings = [PromptScoring(row, start=0, count=1, k=5) for row in range(ROWS)]
    steps["prompt scores"] = replace(forward, scorings=scorings)
    of_layers = len(exchanges(forward))
    for name, step in steps.items():
        sizes = exchanges(step)[of_layers:]
        if rank == 0:
            print(json.dumps({"step": name, "collectives": len(sizes), "bytes": sum(sizes)}))
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        Shape("exchange", Shape.find("8b").config | LAYERS).save(Path(folder))
        torch.multiprocessing.spawn(run_rank, (ranks, Path(folder)), nprocs=ranks)


if __name__ == "__main__":
    main()
