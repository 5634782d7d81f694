"""What the heaviest requests, within the limits and past them, cost the server and a neighbour.

    python -m benchmarks.neighbours

For each it prints the time to answer, the longest pause of a stream that runs meanwhile, and the
growth of the server's memory. Flags that aren't listed here go to `quire serve`.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import httpx

from benchmarks.server import server_bytes, serving
from benchmarks.shapes import TINY_TOKENIZER

MIB = 2**20
NEIGHBOUR = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}


def _chat(count: int, content: Any, **more: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}] * count, **more}


def _nested(depth: int) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "null"}
    for _ in range(depth):
        schema = {"oneOf": [{"type": "null"}, {"type": "object", "properties": {"next": schema}}]}
    return schema


def _tools(count: int) -> list[dict[str, Any]]:
    parameters = {"properties": {"size": {"type": "integer"}}}
    return [{"function": {"name": f"tool{i}", "parameters": parameters}} for i in range(count)]


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "nothing": lambda: {"prompt": "a"},
    "a body of 33 MiB": lambda: {"prompt": "a" * 33 * MIB},
    "a text of 30 MiB": lambda: {"prompt": "word " * 6 * MIB},
    "a text of 30 MiB in one word": lambda: {"prompt": "a" * 30 * MIB},
    "a text of 30 MiB in quotes": lambda: {"prompt": '"' * 15 * MIB},
    "4,096 texts, the last too long": lambda: {"prompt": ["word " * 1000] * 4095 + ["a " * MIB]},
    "1.1 million ids": lambda: {"prompt": [1000] * 1_100_000},
    "3.9 million ids": lambda: {"prompt": [1000] * 3_900_000},
    "3.6 million ids in three prompts": lambda: {"prompt": [[1000] * 1_190_000] * 3},
    "3.9 million ids, the last wrong": lambda: {"prompt": [[1000] * 1000] * 3900 + [["a"]]},
    "15 million ids": lambda: {"prompt": [1] * 15_000_000},
    "3.9 million empty strings": lambda: {"prompt": "a", "stop": [""] * 3_900_000},
    "a million arrays": lambda: {"prompt": [[]] * 1_000_000},
    "16,384 messages": lambda: _chat(16_384, "word " * 300),
    "60,000 parts": lambda: _chat(1, [{"type": "text", "text": "word " * 10}] * 60_000),
    "a schema of 30 MiB": lambda: {"prompt": "a", "guided_json": {"enum": ["word"] * 3_900_000}},
    "a schema 30 deep": lambda: {"prompt": "a", "guided_json": _nested(30)},
    "512 tools": lambda: _chat(1, "a", tools=_tools(512), tool_choice="required"),
    "n of 4,096": lambda: {"prompt": "a", "n": 4096},
    "n of 4,096 under a grammar": lambda: {"prompt": "a", "n": 4096, "guided_regex": "[a-z]+"},
    "256 stops of 4,096 characters": lambda: {
        "prompt": "a",
        "n": 64,
        "stop": [f"{i:4096}" for i in range(256)],
    },
    "400,000 prompt scores": lambda: {"prompt": [[9] * 2000] * 10, "echo": True, "logprobs": 20},
}


class Watcher(threading.Thread):
    """Notes when the neighbour's tokens come."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.times: list[float] = []
        self.finished = False
        self._url = url

    def run(self) -> None:
        while not self.finished:
            with httpx.stream("POST", self._url, json=NEIGHBOUR, timeout=None) as response:
                for _ in response.iter_raw():
                    self.times.append(time.monotonic())
                    if self.finished:
                        return


def measure(url: str, body: dict[str, Any]) -> dict[str, Any]:
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    data = json.dumps({"max_tokens": 1} | body, separators=(",", ":")).encode()
    del body
    (watcher := Watcher(url + "/v1/completions")).start()
    while len(watcher.times) < 20:
        time.sleep(0.01)
    statuses: list[int] = []
    ask = threading.Thread(
        target=lambda: statuses.append(
            httpx.post(url + route, content=data, timeout=None).status_code
        )
    )
    before = peak = server_bytes()
    start = time.monotonic()
    ask.start()
    while ask.is_alive():
        peak = max(peak, server_bytes())
        ask.join(0.02)
    seconds = time.monotonic() - start
    time.sleep(0.2)
    watcher.finished = True
    watcher.join()
    pause = max(later - earlier for earlier, later in pairwise(watcher.times[19:]))
    figures = {"seconds": round(seconds, 2), "pause_s": round(pause, 2)}
    return {"status": statuses[0]} | figures | {"grown_mib": (peak - before) // MIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    options, flags = parser.parse_known_args()
    with serving("tiny", ["--tokenizer", TINY_TOKENIZER, *flags]) as url:
        for name, make in CASES.items():
            if options.only in name:
                print(json.dumps({"request": name} | measure(url, make())), flush=True)


if __name__ == "__main__":
    main()
