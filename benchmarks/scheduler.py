"""The driver's own time for each turn, with workers that compute nothing. It needs no GPU."""

import argparse
import json
import random
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.shapes import save_shape
from engine import EngineConfig, SamplingParams
from engine.driver.loop import Driver
from engine.frontend.intake import Intake
from engine.frontend.model_info import ModelInfo
from engine.protocol.commands import Command, Receipt
from engine.protocol.messages import SCORE, Request
from engine.protocol.steps import Guidance, Step, StepResult
from engine.protocol.worker_setup import WorkerSetup

SLOTS = 256
ROOMY_BLOCKS = 60_000
TIGHT_BLOCKS = 6_000
# Requests, their least and most tokens of prompt and of output, and the pool.
LOADS = {
    "decode": (256, (128, 128), (1024, 1024), ROOMY_BLOCKS),
    "mixed": (1000, (100, 1024), (100, 1024), ROOMY_BLOCKS),
    "short": (4000, (16, 64), (1, 16), ROOMY_BLOCKS),
    "tight": (500, (100, 1024), (100, 1024), TIGHT_BLOCKS),
}
# The tenant and call of a request, by its number.
SENDERS: dict[str, Callable[[int], tuple[str, str]]] = {
    "one call": lambda number: ("a", "a"),
    "a call each": lambda number: ("a", str(number)),
    "8 tenants": lambda number: (str(number % 8), str(number)),
}


class IdleWorkers:
    def __init__(self, setup: WorkerSetup, blocks: int) -> None:
        self.blocks = blocks
        self.slots = setup.slots
        self._samples: deque[int] = deque()

    def send(self, message: Step | Guidance) -> None:
        assert isinstance(message, Step)
        self._samples.append(int(message.samples.sum()))

    def collect(self) -> StepResult:
        return StepResult(np.zeros((self._samples.popleft(), 1), SCORE), [])

    def check(self) -> None:
        pass

    def control(self, command: Command) -> Receipt:
        return Receipt([])

    def close(self) -> None:
        pass


def make_requests(info: ModelInfo, load: str, senders: str) -> list[Request]:
    count, prompt_lengths, output_lengths, _ = LOADS[load]
    draw = random.Random(0)
    intake = Intake(info, info.setup.max_model_len)
    requests = []
    for number in range(count):
        prompt = draw.choices(range(10_000), k=draw.randint(*prompt_lengths))
        params = SamplingParams(max_tokens=draw.randint(*output_lengths), ignore_eos=True)
        tenant, call = SENDERS[senders](number)
        requests.append(replace(intake.request(prompt, params), tenant=tenant, call=call))
    return requests


def measure(info: ModelInfo, requests: list[Request], blocks: int) -> dict[str, float]:
    driver = Driver(info.driver_setup, lambda setup: IdleWorkers(setup, blocks))
    start = time.thread_time()
    for request in requests:
        driver.add(request)
    while driver.busy:
        driver.turn()
    seconds = time.thread_time() - start
    stats = driver.stats()
    driver.close()
    return {
        "us_per_turn": round(1e6 * seconds / stats.steps, 1),
        "steps": stats.steps,
        "computed_tokens": stats.computed_tokens,
        "preemptions": stats.preemptions,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--senders", nargs="+", choices=SENDERS, default=list(SENDERS))
    parser.add_argument("--repeats", type=int, default=3, help="the quickest is reported")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = str(save_shape("1b", Path(folder)))
        config = EngineConfig(
            model=model, skip_tokenizer_init=True, max_num_seqs=SLOTS, max_model_len=4096
        )
        info = ModelInfo.load(config, "cuda")
    for load in options.loads:
        for senders in options.senders:
            requests = make_requests(info, load, senders)
            runs = [measure(info, requests, LOADS[load][-1]) for _ in range(options.repeats)]
            best = min(runs, key=lambda run: run["us_per_turn"])
            print(json.dumps({"load": load, "senders": senders} | best), flush=True)


if __name__ == "__main__":
    main()
