"""Sends streamed completions from one process, and times each. It is light enough to keep up."""

import asyncio
import itertools
import json
import random
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import uvloop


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
    head += b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(data)
    return head + data
