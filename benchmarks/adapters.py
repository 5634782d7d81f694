"""What LoRA costs: offline workloads with their requests spread evenly over random adapters.

With `--adapters 0` the engine is started without LoRA, which is the figure to compare with.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.offline import card_name, measure
from benchmarks.profile import describe
from benchmarks.results import RESULTS, record
from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.subjects import Quire, setting
from benchmarks.workloads import NAMES, Batch
from engine import LoRARequest
from engine.kernels.ops import Ops
from engine.models.adapted import Seats
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.parallel import Group

SPREAD = 1e-3


class Adapted(Quire):
    """Each adapter is on every linear layer that can have one."""

    def __init__(self, shape: Shape, adapters: int, rank: int, **settings: Any) -> None:
        room = {"enable_lora": True, "max_loras": adapters, "max_lora_rank": rank}
        super().__init__(shape, **(room if adapters else {}) | settings)
        self.adapters: list[LoRARequest] = []
        self.load_seconds = 0.0  # Of the last.
        modules = _modules(Path(self.llm.config.model))
        for id in range(1, adapters + 1):
            tensors = {}
            for module, (outputs, inputs) in modules.items():
                tensors[f"{module}.lora_A.weight"] = _random(rank, inputs)
                tensors[f"{module}.lora_B.weight"] = _random(outputs, rank)
            adapter = LoRARequest(f"lora-{id}", id, peft_config={"r": rank}, lora_tensors=tensors)
            start = time.perf_counter()
            self.llm.add_lora(adapter)
            self.load_seconds = time.perf_counter() - start
            self.adapters.append(adapter)

    def call_options(self, batch: Batch) -> dict[str, Any]:
        if not self.adapters:
            return {}
        return {"lora_request": [self.adapters[i % len(self.adapters)] for i in range(len(batch))]}


def _modules(folder: Path) -> dict[str, tuple[int, int]]:
    seats = Seats(count=1, max_rank=1)
    Decoder(read_spec(folder), Ops(), Group(), "meta", torch.bfloat16, 1, seats)
    return seats.modules


def _random(*shape: int) -> torch.Tensor:
    return torch.empty(shape).uniform_(-SPREAD, SPREAD).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("workloads", nargs="+", choices=NAMES)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--unused", action="store_true", help="also time it with none in use")
    parser.add_argument("--profile", action="store_true", help="also say where the time goes")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: the committed file")
    options = parser.parse_args()
    settings = dict(options.set)
    subject = Adapted(options.shape, options.adapters, options.rank, **settings)
    if options.adapters:
        print(f"An adapter loads in {subject.load_seconds:.2f} s", flush=True)
    for used in [subject.adapters, []] if options.unused else [subject.adapters]:
        subject.adapters = used
        lora = {"adapters": options.adapters, "in_use": len(used), "rank": options.rank}
        label = {"card": card_name(), "shape": options.shape.name, "settings": settings | lora}
        for workload in options.workloads:
            figures = measure(subject, workload, options.runs)
            result = label | {"engine": "quire", "workload": workload} | figures
            print(json.dumps(result), flush=True)
            record(result, options.results)
            if options.profile and used:
                print(describe(subject, subject.workloads.batch(workload)), flush=True)


if __name__ == "__main__":
    main()
