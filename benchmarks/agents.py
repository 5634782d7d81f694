"""Times the `agents` workload: conversations that together outgrow the pool, turn by turn.

Run it with and without `--set kv_offloading_size=32`, which both engines take. A time covers every
turn's `generate` call, and the median run is recorded.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.offline import card_name
from benchmarks.results import RESULTS, record
from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.subjects import ENGINES, Subject, setting
from benchmarks.workloads import SAMPLED

CONVERSATIONS = 16
TURNS = 10
READ = 1536  # The task at first, and then a tool's result.
ANSWER = 64  # A tool call.
RUNS = 3
POOL_TOKENS = 100_000
BLOCK_SIZE = 16
HELD = {
    "block_size": BLOCK_SIZE,
    "num_gpu_blocks_override": POOL_TOKENS // BLOCK_SIZE,
    "max_model_len": 16_384,
}


def converse(subject: Subject, turns: int) -> dict[str, Any]:
    """They take their turns in a fixed order, as they would in a queue."""
    subject.llm.reset_prefix_cache()
    contexts: list[list[int]] = [[] for _ in range(CONVERSATIONS)]
    by_turn = []
    prompt_tokens = 0
    cached_tokens = 0
    for _ in range(turns):
        contexts = [context + subject.workloads.prompt(READ) for context in contexts]
        batch = [(context, SAMPLED | {"max_tokens": ANSWER}) for context in contexts]
        seconds, results = subject.generate(batch)
        by_turn.append(round(seconds, 4))
        prompt_tokens += sum(map(len, contexts))
        cached_tokens += sum(result.num_cached_tokens for result in results)
        answers = [list(result.outputs[0].token_ids) for result in results]
        contexts = [context + answer for context, answer in zip(contexts, answers, strict=True)]
    return {
        "seconds": round(sum(by_turn), 4),
        "turns": by_turn,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("--engine", choices=ENGINES, default="quire")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: the committed file")
    options = parser.parse_args()
    settings = dict(options.set)
    subject = ENGINES[options.engine](options.shape, **HELD | settings)
    converse(subject, turns=1)  # A warm-up, on other prompts.
    runs = [converse(subject, TURNS) for _ in range(RUNS)]
    seconds = [run["seconds"] for run in runs]
    median = runs[seconds.index(statistics.median_low(seconds))]
    result = {
        "card": card_name(),
        "shape": options.shape.name,
        "settings": settings,
        "engine": options.engine,
        "workload": "agents",
        **median,
        "runs": seconds,
    }
    print(json.dumps(result), flush=True)
    record(result, options.results)


if __name__ == "__main__":
    main()
