"""Times `LLM.generate` for Quire or vLLM, each at its own defaults, and records the figures.

A time covers one call with every request given at once, the building of its results included.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import RESULTS, record
from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.subjects import ENGINES, Subject, setting
from benchmarks.workloads import NAMES

# These take long, and none is so near a tie that it needs a median.
RUN_ONCE = ("short", "mixed_logprobs", "prefixed", "choices")


def measure(subject: Subject, workload: str, runs: int | None) -> dict[str, Any]:
    runs = runs or (1 if workload in RUN_ONCE else 3)
    subject.run(subject.workloads.warm_up(workload))
    timings = [subject.run(subject.workloads.batch(workload)) for _ in range(runs)]
    seconds = [round(seconds, 4) for seconds, _ in timings]
    return {"seconds": statistics.median(seconds), "runs": seconds, "tokens": timings[0][1]}


def seconds_since_start() -> float:
    # Both count from boot, which spares us the coarse wall-clock time of the boot itself.
    started = psutil.Process().create_time() - psutil.boot_time()
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) - started, 1)


def card_name() -> str:
    import torch  # The engine has imported it by now, inside the start-up that is timed.

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("workloads", nargs="*", help=f"default: all of startup, {', '.join(NAMES)}")
    parser.add_argument("--engine", choices=ENGINES, default="quire")
    parser.add_argument("--runs", type=int, help=f"default: 3, or 1 for {', '.join(RUN_ONCE)}")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--results", type=Path, default=RESULTS, help="default: the committed file")
    options = parser.parse_intermixed_args()
    workloads = options.workloads or ["startup", *NAMES]
    if unknown := set(workloads) - {"startup", *NAMES}:
        parser.error(f"no such workload: {', '.join(unknown)}")
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be at least 1")

    settings = dict(options.set)
    subject = ENGINES[options.engine](options.shape, **settings)
    subject.run([(subject.workloads.prompt(128), {"temperature": 0, "max_tokens": 1})])
    startup = {"seconds": seconds_since_start()} | subject.describe()
    label = {
        "card": card_name(),
        "shape": options.shape.name,
        "settings": settings,
        "engine": options.engine,
    }
    for workload in workloads:
        figures = startup if workload == "startup" else measure(subject, workload, options.runs)
        result = label | {"workload": workload} | figures
        print(json.dumps(result), flush=True)
        record(result, options.results)


if __name__ == "__main__":
    main()
