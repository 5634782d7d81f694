"""Whether time and memory grow faster than the work, at ten times the usual size.

    python -m benchmarks.scaling

The model is nearly free, so what is timed is the server. Flags go to `quire serve`. It fails if ten
times the work takes more than 15 times as long.
"""

import asyncio
import json
import random
import sys
import time
from typing import Any

import httpx

from benchmarks.load import Load, run_load
from benchmarks.server import server_bytes, serving
from benchmarks.shapes import TINY_TOKENIZER

MOST_RATIO = 15


def prompts(url: str, scale: int) -> None:
    """One request of many prompts."""
    many = [random.choices(range(3, 40_000), k=64) for _ in range(400 * scale)]
    _post(url, {"prompt": many, "max_tokens": 2, "logprobs": 1})


def output(url: str, scale: int) -> None:
    """One long stream, with all that looks at its earlier text."""
    watched = {"stop": ["never said"], "guided_regex": "[a-z ]*", "logprobs": 1, "stream": True}
    _post(url, {"prompt": "a", "max_tokens": 800 * scale} | watched)


def streams(url: str, scale: int) -> None:
    """Many connections at once."""
    count = 256 * scale
    timings = run_load(Load(url, count, count, None, 32, 8, time.monotonic(), seed=scale))
    assert all(timing.ok for timing in timings)


def _post(url: str, body: dict[str, Any]) -> None:
    body |= {"ignore_eos": True, "temperature": 0}
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=None)
    assert '"finish_reason":"length"' in response.text, response.text[-200:]


async def _measure(work: Any, url: str, scale: int) -> tuple[float, int]:
    """Seconds, and the most memory that the server held, in MiB."""
    start = time.monotonic()
    peak = 0
    task = asyncio.create_task(asyncio.to_thread(work, url, scale))
    while not (await asyncio.wait([task], timeout=0.2))[0]:
        peak = max(peak, server_bytes())
    task.result()
    return round(time.monotonic() - start, 2), peak >> 20


def main() -> None:
    ratios = []
    for work in (prompts, output, streams):
        with serving("tiny", ["--tokenizer", TINY_TOKENIZER, *sys.argv[1:]]) as url:
            work(url, 1)
            runs = [asyncio.run(_measure(work, url, scale)) for scale in (1, 10)]
        seconds, peak_mib = zip(*runs, strict=True)
        ratios.append(round(seconds[1] / seconds[0], 1))
        figures = {"seconds": seconds, "ratio": ratios[-1], "peak_mib": peak_mib}
        print(json.dumps({"work": work.__name__} | figures), flush=True)
    sys.exit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
