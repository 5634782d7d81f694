"""Streams through Ray Serve and through `--standalone`: throughput, and latency under load.

    python -m benchmarks.serving 1b --rates 20 60 100 --plot serving.png

MODEL is a shape from `benchmarks.shapes`, with dummy weights, or a folder. Flags that aren't listed
here go to `quire serve`.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil
import uvloop

from benchmarks.shapes import SHAPES, save_shape

TARGETS = {"standalone": ["--standalone"], "serve": []}
LEAD_TIME_S = 1.0  # For every load process to build its requests before the first is due.


@dataclass(frozen=True)
class Load:
    """One process's share. Without a rate, each stream sends its next request as the last ends."""

    url: str
    requests: int
    streams: int
    rate: float | None
    prompt_tokens: int
    output_tokens: int
    start: float
    seed: int


@dataclass
class Timing:
    due: float  # Latency counts from here, so a late sender can't hide it.
    first: float = 0.0
    last: float = 0.0
    reads: int = 0
    ok: bool = False


class Stream(asyncio.Protocol):
    """One request. It parses only the stream's end, to keep up with the server."""

    def __init__(self, request: bytes, timing: Timing, tokens: int, done: asyncio.Future) -> None:
        self._request = request
        self._timing = timing
        self._tokens = tokens
        self._done = done
        self._tail = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        timing = self._timing
        self._tail = self._tail[-1024:] + data
        if b"data: {" in data:
            timing.last = time.monotonic()
            timing.first = timing.first or timing.last
            timing.reads += 1
        if b"data: [DONE]" in self._tail[-64:]:
            counts = re.findall(rb'"completion_tokens": ?(\d+)', self._tail)
            timing.ok = bool(counts) and int(counts[-1]) == self._tokens
            self._transport.close()

    def connection_lost(self, _: Exception | None) -> None:
        self._done.set_result(None)


def run_load(load: Load) -> list[Timing]:
    return uvloop.run(_send_all(load))


async def _send_all(load: Load) -> list[Timing]:
    loop = asyncio.get_running_loop()
    draw = random.Random(load.seed)
    url = urlsplit(load.url)
    requests = [_request(load, draw) for _ in range(load.requests)]
    timings: list[Timing] = []

    async def send(due: float) -> None:
        request = requests.pop()
        await asyncio.sleep(due - time.monotonic())
        timing = Timing(min(due, time.monotonic()))
        done = loop.create_future()
        timings.append(timing)
        stream = Stream(request, timing, load.output_tokens, done)
        await loop.create_connection(lambda: stream, str(url.hostname), url.port or 80)
        await done

    async def keep_sending() -> None:
        while requests:
            await send(max(load.start, time.monotonic()))

    if load.rate is None:
        await asyncio.gather(*(keep_sending() for _ in range(load.streams)))
    else:
        gaps = [draw.expovariate(load.rate) for _ in requests]
        await asyncio.gather(*(send(load.start + at) for at in itertools.accumulate(gaps)))
    return timings


def _request(load: Load, draw: random.Random) -> bytes:
    body = {
        "prompt": draw.choices(range(3, 256), k=load.prompt_tokens),
        "max_tokens": load.output_tokens,
        "ignore_eos": True,
        "temperature": 0.7,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: quire\r\nConnection: close\r\n"
    return head + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
        len(data),
        data,
    )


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


@contextmanager
def serving(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Run `quire serve` on a free port, and give its URL."""
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        if model in SHAPES:
            model = str(save_shape(model, Path(scratch, model)))
        folder = Path(model)
        if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            flags = ["--load-format", "dummy", *flags]
        if folder.is_dir() and not list(folder.glob("tokenizer*")) and "--tokenizer" not in flags:
            flags = ["--skip-tokenizer-init", *flags]
        command = [sys.executable, "-m", "cluster", "serve", model, "--port", "0"]
        command += ["--batch-dir", scratch, *flags]
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (ready := re.search(r"Serving .* at (\S+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield ready[1]
        finally:
            server.terminate()
            server.wait()


def server_bytes() -> int:
    """The resident memory of all that `serving` started."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total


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
