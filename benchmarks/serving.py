"""Streams through Ray Serve and through `--standalone`: throughput, and latency under load.

    python -m benchmarks.serving 1b --rates 20 60 100 --plot serving.png

MODEL is a shape from `benchmarks.shapes`, with dummy weights, or a folder. Flags that aren't listed
here go to `quire serve`.
"""

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.load import Load, run_load
from benchmarks.server import serving

TARGETS = {"standalone": ["--standalone"], "serve": []}
LEAD_TIME_S = 1.0  # For every load process to build its requests before the first is due.


def measure(
    pool: Executor,
    url: str,
    options: argparse.Namespace,
    requests: int,
    rate: float | None,
    run: int = 0,
) -> dict[str, Any]:
    parts = options.processes
    start = time.monotonic() + LEAD_TIME_S
    loads = [
        Load(
            url,
            len(range(part, requests, parts)),
            max(1, len(range(part, options.streams, parts))),
            rate and rate / parts,
            options.prompt_tokens,
            options.output_tokens,
            start,
            seed=hash((part, requests, rate or 0, run)),  # The same arrivals for every target.
        )
        for part in range(parts)
    ]
    timings = [timing for part in pool.map(run_load, loads) for timing in part]
    if not (good := [timing for timing in timings if timing.ok]):
        sys.exit(f"no request to {url} succeeded")
    seconds = max(timing.last for timing in good) - start
    row = {
        "rate": rate,
        "requests": len(timings),
        "failed": len(timings) - len(good),
        "tokens_per_s": round(len(good) * options.output_tokens / seconds),
        "reads_per_s": round(sum(timing.reads for timing in good) / seconds),
    }
    latencies = {
        "first_token": [t.first - t.due for t in good],
        "per_token": [(t.last - t.first) / max(options.output_tokens - 1, 1) for t in good],
    }
    for name, values in latencies.items():
        for rank in (50, 99):
            row[f"{name}_p{rank}_ms"] = round(1e3 * float(np.percentile(values, rank)), 2)
    return row


def plot(rows: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("first_token", "per_token"), strict=True):
        for index, target in enumerate(dict.fromkeys(row["target"] for row in rows)):
            own = [row for row in rows if row["target"] == target and row["rate"]]
            for rank, line in ((50, "o-"), (99, "o--")):
                points = [row["rate"] for row in own], [row[f"{name}_p{rank}_ms"] for row in own]
                axes.plot(*points, line, color=f"C{index}", label=f"{target}, p{rank}")
        axes.set(xlabel="requests a second", ylabel=f"{name.replace('_', ' ')}, ms", ylim=0)
        axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a shape, a folder, or the URL of a running server")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--streams", type=int, default=256, help="for the throughput run")
    parser.add_argument("--rounds", type=int, default=6, help="requests for each stream")
    parser.add_argument("--runs", type=int, default=3, help="of throughput; the median is kept")
    parser.add_argument("--rates", nargs="*", type=float, default=[10, 40, 80])
    parser.add_argument("--seconds", type=float, default=8, help="of arrivals at each rate")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--processes", type=int, default=4, help="that send and read")
    parser.add_argument("--plot", metavar="FILE")
    options, flags = parser.parse_known_args()
    rows: list[dict[str, Any]] = []

    def sweep(target: str, url: str) -> None:
        measure(pool, url, options, options.streams, None)  # Warms up both sides.
        requests = options.streams * options.rounds
        runs = [measure(pool, url, options, requests, None, 1 + n) for n in range(options.runs)]
        runs.sort(key=lambda row: row["tokens_per_s"])
        spread = {
            "runs": [row["tokens_per_s"] for row in runs],
            "failed": sum(row["failed"] for row in runs),
        }
        report(target, runs[len(runs) // 2] | spread)
        for rate in options.rates:
            report(target, measure(pool, url, options, round(rate * options.seconds), rate))

    def report(target: str, row: dict[str, Any]) -> None:
        rows.append({"target": target} | row)
        print(json.dumps(rows[-1]), flush=True)

    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        if options.model.startswith("http://"):
            sweep("server", options.model)
        else:
            for target in options.targets:
                with serving(options.model, [*TARGETS[target], *flags]) as url:
                    sweep(target, url)
    alone, served = ([row for row in rows if row["target"] == target] for target in TARGETS)
    if alone and served:
        added = {
            one["rate"]: round(other["first_token_p50_ms"] - one["first_token_p50_ms"], 2)
            for one, other in zip(alone[1:], served[1:], strict=True)
        }
        share = round(served[0]["tokens_per_s"] / alone[0]["tokens_per_s"], 3)
        print(json.dumps({"throughput_share": share, "added_first_token_p50_ms": added}))
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
